"""Pairs of samples whose features are all but the same, found in time that grows with the number of samples."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

SKETCH = 256  # dimensions that features are projected to, which keeps distances to within about 5%
# A share of the usual distance to the tenth nearest sample. Most copies of photographs that were saved again, resized
# or lightly cropped lay within it on the training splits that it was chosen on, and different photographs did not.
_NEAR, _NEIGHBOURS = 0.42, 10
_AT_ONCE, _TREES = 4096, 4


class Pairs(NamedTuple):
    """The closest come first."""

    first: np.ndarray
    second: np.ndarray  # the later sample

    def clusters(self, count: int) -> np.ndarray:
        """For each of the first `count` samples, the earliest that it is linked to among those."""
        inside, earliest = self.second < count, np.arange(count)
        first, second = self.first[inside], self.second[inside]
        while (earliest[first] != earliest[second]).any():
            roots = np.sort([earliest[first], earliest[second]], axis=0)
            np.minimum.at(earliest, roots[1], roots[0])
            while (earliest != earliest[earliest]).any():
                earliest = earliest[earliest]
        return earliest


def projection(width: int) -> Tensor:
    if width <= SKETCH:
        return torch.eye(width)
    return torch.randn(width, SKETCH, generator=torch.Generator().manual_seed(0))


def near_duplicates(sketches: Tensor) -> Pairs:
    if len(sketches) < 2:
        return Pairs(*np.zeros((2, 0), np.int64))
    found, usual, generator = [], [], torch.Generator().manual_seed(0)
    for _ in range(1 if len(sketches) <= _AT_ONCE else _TREES):
        for rows in _leaves(sketches, torch.arange(len(sketches)), generator):
            distances = torch.cdist(sketches[rows], sketches[rows]).fill_diagonal_(torch.inf)
            nearest, which = distances.topk(min(_NEIGHBOURS, len(rows) - 1), largest=False)
            usual.append(nearest[:, -1])
            found.append((nearest.flatten(), rows.repeat_interleave(which.shape[1]), rows[which].flatten()))
    distance, one, other = (torch.cat(parts).numpy() for parts in zip(*found))
    rounding = 2e-3 * float(sketches.norm(dim=1).median())  # what is left between identical samples
    is_near = distance <= max(_NEAR * float(torch.cat(usual).median()), rounding)
    pairs, first = np.unique(np.sort([one[is_near], other[is_near]], axis=0), axis=1, return_index=True)
    return Pairs(*pairs[:, np.argsort(distance[is_near][first], kind="stable")])


def _leaves(sketches: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Halves along random directions, which seldom part two samples that are close."""
    if len(rows) <= _AT_ONCE:
        yield rows
        return
    order = (sketches[rows] @ torch.randn(sketches.shape[1], generator=generator)).argsort()
    for half in rows[order].chunk(2):
        yield from _leaves(sketches, half, generator)
