"""Further features for a head: the mean of a sample's oddest patches, which shows a small defect."""

from __future__ import annotations

import contextlib
from typing import Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.core.models.patch_memory import odd_features
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.jobs.fit.patches.stored import Drawn, StoredPatches, even_scale
from maskwork.jobs.use.inference import Inference

_PATCHES = 1024  # few enough that those of defects are seldom among them


class OddOnes(NamedTuple):
    values: Tensor  # for the samples of all splits, one after another; 0 for the test split
    drawn: Drawn


def odd_ones(
    inference: Inference, encoder: Weights, sources: Mapping[str, Source], sets: np.ndarray, seed: int
) -> OddOnes:
    """No label has a say in them. `sets` are those of the training split, which comes first."""
    with contextlib.ExitStack() as stack:
        splits = {
            name: StoredPatches(stack, inference, encoder, own, name) for name, own in sources.items() if name != "test"
        }
        train = splits["train"]
        drawn = train.draw(train.rows, _PATCHES, seed)
        distances = train.distances(drawn, sets)
        drawn.memory.scale = even_scale(distances[train.rows])
        width = drawn.memory.patches.shape[:2].numel()
        values = {name: torch.zeros(len(source), width, dtype=torch.float16) for name, source in sources.items()}
        for name, split in splits.items():
            for row in split.rows.tolist():
                levels = split.levels(row)
                own = drawn.memory.scale @ distances[row : row + 1] if split is train else drawn.memory(levels)
                values[name][row] = odd_features(levels, own)[0]
    return OddOnes(torch.cat(list(values.values())), drawn)
