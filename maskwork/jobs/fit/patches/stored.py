"""The patch tokens of a split, on disk, and their distances to a memory that is drawn from them."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.pooled import level_blocks
from maskwork.core.models.patch_memory import PatchMemory, directions
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.datasets.tiles.listed import Tiles
from maskwork.datasets.tiles.viewed import Viewed
from maskwork.errors import UserError
from maskwork.jobs.familiar import mean_summaries
from maskwork.jobs.models import for_single_tiles, views_of
from maskwork.jobs.use.features import stored_records
from maskwork.jobs.use.inference import Inference


class Drawn(NamedTuple):
    memory: PatchMemory
    samples: np.ndarray  # for each patch, the one that it came from

    def tensors(self) -> dict[str, Tensor]:
        return {"memory.patches": self.memory.patches.half(), "memory.scale": self.memory.scale}


class StoredPatches:
    """Of the views of evaluation. A sample's views follow one another."""

    def __init__(
        self, stack: contextlib.ExitStack, inference: Inference, encoder: Weights, source: Source, split: str
    ) -> None:
        known, tiles = encoder.spec.encoder, Tiles(source, views_of(encoder.spec.encoder))
        self._levels, self._width, self._patches = len(level_blocks(known.depth)), known.width, math.prod(known.grid)
        self.samples = np.arange(len(source)).repeat(tiles.counts)  # of each view
        views = [tiles.view(index, nth) for index, count in enumerate(tiles.counts.tolist()) for nth in range(count)]

        def record_of(number: int, levels: Tensor) -> tuple[np.ndarray, ...]:
            if not levels.half().isfinite().all():
                raise UserError(f"Some features of {encoder.origin} are not finite. Try --precision float32.")
            return (levels[0].numpy(),)

        dtype = np.dtype([("levels", "f2", (self._levels * known.width, self._patches))])
        viewed = {f"Patches of the {split} split": Viewed(source, self.samples, views)}
        method = functools.partial(features_of, is_dense=True)
        stored = stored_records(inference, for_single_tiles(encoder), viewed, method, dtype, record_of, share=0.5)
        (self._records,) = stack.enter_context(stored)
        unreadable = np.unique(self.samples[~self._records.is_read])
        self.rows, self.bad_files = np.setdiff1d(self.samples, unreadable), list(map(source.name, unreadable.tolist()))
        self.computed = self._records.computed

    def views_of(self, rows: np.ndarray) -> list[int]:
        return np.flatnonzero(np.isin(self.samples, rows)).tolist()

    def levels(self, view: int) -> Tensor:
        """`[1, features, patches]`."""
        return self._records.get(view, "levels")[0][None].float()

    @functools.cached_property
    def summaries(self) -> Tensor:
        views = self.views_of(self.rows)
        return mean_summaries(map(self.levels, views), self.samples[views], self.samples[-1] + 1)

    def draw(self, rows: np.ndarray, most: int, seed: int) -> Drawn:
        """At random, which finds defects better than a memory that is spread out to cover the rarest patches."""
        views = np.array(self.views_of(rows))
        count = len(views) * self._patches
        which, places = np.divmod(
            np.sort(np.random.default_rng(seed).choice(count, min(most, count), False)), self._patches
        )
        patches = [self.levels(views[at])[0][:, places[which == at]] for at in np.unique(which)]
        memory = PatchMemory(self._levels, self._width, len(which))
        memory.patches.copy_(directions(torch.cat(patches, 1)[None], self._levels).transpose(1, 2).half())
        return Drawn(memory, self.samples[views[which]])

    def distances(self, drawn: Drawn, sets: np.ndarray) -> Tensor:
        """`[views, levels, patches]`, before the memory's scale. These must be the samples that it was drawn from.

        Each stands for a new one, so it is set only against those of other `sets`.
        """
        found, owners = torch.zeros(len(self.samples), self._levels, self._patches), sets[drawn.samples]
        for view in self.views_of(self.rows):
            cosines = drawn.memory.cosines(self.levels(view))
            cosines[:, :, np.flatnonzero(owners == sets[self.samples[view]])] = -1
            found[view] = 1 - cosines.amax(2)
        return found


def even_scale(distances: Tensor) -> Tensor:
    """That with which all levels count the same, and a usual patch has a distance of 1."""
    return 1 / (distances.mean((0, 2)).clamp(min=1e-5) * distances.shape[1])
