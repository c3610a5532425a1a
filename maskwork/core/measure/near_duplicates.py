"""Pairs of samples whose features are all but the same, found in time that grows with the number of samples."""

from __future__ import annotations

import functools
from typing import Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

SKETCH = 256  # dimensions that features are projected to, which keeps distances to within about 5%
# A share of the usual distance to the tenth nearest sample. Most copies of photographs that were saved again, resized
# or lightly cropped lay within it on the training splits that it was chosen on, and different photographs did not.
_NEAR, _NEIGHBOURS = 0.42, 10
# For thumbnails: a share of that distance; a share of their contrast; and the levels within which they are equal.
_COPY, _SURELY, _SAME = 0.25, 0.07, 0.25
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


def copies_of(originals: Tensor, others: Tensor) -> np.ndarray:
    """For each of `others`, whether it is one of `originals`, perhaps mirrored, turned, resized or saved again.

    Both are square thumbnails `[N, 3, side, side]` of levels from 0 to 255, and NaN where there is none. Images of one
    kind may all look alike, so a copy must be far closer to its original than that original's neighbours are.
    """
    originals, others = _faded(originals), _faded(others)
    is_copy, is_read = np.zeros(len(others), bool), others.flatten(1).isfinite().all(1)
    candidates = others[is_read].flatten(1)
    originals = originals[originals.flatten(1).isfinite().all(1)]
    if not (len(candidates) and len(originals)):
        return is_copy
    centre, level = candidates.mean(0), candidates.shape[1] ** 0.5
    candidates, found = candidates - centre, torch.zeros(len(candidates), dtype=torch.bool)
    for part in originals.split(256):
        poses = [one.rot90(turns, (2, 3)).flatten(1) - centre for one in (part, part.flip(3)) for turns in range(4)]
        distances = functools.reduce(torch.minimum, (torch.cdist(pose, candidates) for pose in poses)) / level
        usual = distances.kthvalue(min(_NEIGHBOURS, len(candidates) // 2 + 1), dim=1, keepdim=True).values
        contrast = part.flatten(2).std(2).mean(1, keepdim=True)
        # Its neighbours may be copies too.
        limit = torch.maximum(_COPY * torch.minimum(usual, contrast), _SURELY * contrast)
        found |= (distances <= limit.clamp(min=_SAME)).any(0)
    is_copy[is_read.numpy()] = found.numpy()
    return is_copy


def _faded(thumbnails: Tensor) -> Tensor:
    """JPEG keeps brightness far more exactly than colour."""
    grey = (thumbnails * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True)
    return grey + 0.2 * (thumbnails - grey)


def _leaves(sketches: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Halves along random directions, which seldom part two samples that are close."""
    if len(rows) <= _AT_ONCE:
        yield rows
        return
    order = (sketches[rows] @ torch.randn(sketches.shape[1], generator=generator)).argsort()
    for half in rows[order].chunk(2):
        yield from _leaves(sketches, half, generator)
