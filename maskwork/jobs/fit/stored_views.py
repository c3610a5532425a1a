"""The patch tokens of fixed views, on disk, for a head that learns masks from them."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.pooled import level_blocks
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.decode.base import Box
from maskwork.datasets.feature_store import FeatureStore, key_of, room_for
from maskwork.datasets.tiles.viewed import Viewed
from maskwork.errors import RunFailed, UserError
from maskwork.files import scratch_folder
from maskwork.jobs.models import build, for_single_tiles
from maskwork.jobs.use.features import feed_of, keys_of, make_room
from maskwork.jobs.use.inference import Inference


class StoredViews(NamedTuple):
    viewed: Viewed
    store: FeatureStore
    keys: list[str]
    record: np.dtype
    is_read: np.ndarray  # for each view
    computed: int  # views that the store did not have

    def get(self, number: int) -> tuple[Tensor, Tensor]:
        """The tokens `[rows, columns, features]`, and the pixels `[H, W, C]`."""
        if (data := self.store.get(self.keys[number], mark_as_used=False)) is None:
            raise RunFailed(f"Features in {self.store.folder} are damaged or gone. Run the same command again.")
        record = np.frombuffer(bytearray(data), self.record)
        return torch.from_numpy(record["tokens"][0]), torch.from_numpy(record["pixels"][0])


@contextlib.contextmanager
def stored_views(inference: Inference, encoder: Weights, viewed: Viewed, title: str) -> Iterator[StoredViews]:
    """Where the store cannot keep them, they are there only until the block ends."""
    encoder, store = for_single_tiles(encoder), inference.store()
    known, size = encoder.spec.encoder, encoder.spec.encoder.input_size
    tokens = (*known.grid, len(level_blocks(known.depth)) * known.width)
    record = np.dtype([("tokens", "f2", tokens), ("pixels", known.profile.dtype, (*size, known.channels))], align=True)
    found = keys_of(inference, encoder, viewed, "views")
    with contextlib.ExitStack() as stack:
        if 2 * room_for(len(found), record.itemsize) > store.limit or not any(found):
            store = FeatureStore(stack.enter_context(scratch_folder(store.folder.parent)) / "features", 2**62)
        keys = [key or key_of(title, str(number)) for number, key in enumerate(found)]
        is_missing = [not own or store.get(own) is None for own in found]
        missing, is_read = np.flatnonzero(np.any(inference.group.gather(is_missing), axis=0)), np.ones(len(keys), bool)
        make_room(store, room_for(len(missing), record.itemsize), "Fitting masks")
        if len(missing):
            feed = feed_of(inference, encoder, viewed, missing)
            is_read[missing] = False
            for part in inference.chunks(build(encoder, functools.partial(features_of, is_dense=True)), feed, title):
                indices, outputs = part.means()
                for number, levels in zip(missing[indices.numpy()].tolist(), outputs):
                    if not math.isfinite(levels.half().float().sum()):
                        raise UserError(f"Some features of {encoder.origin} are not finite. Try --precision float32.")
                    one = np.zeros(1, record)
                    one["tokens"] = levels.T.half().reshape(tokens).numpy()
                    one["pixels"] = viewed.open(number).crop(Box(0, 0, *size), size)
                    store.put(keys[number], one.tobytes())
                    is_read[number] = True
        yield StoredViews(viewed, store, keys, record, is_read, len(missing))
