"""From regions of any size to index arrays of one size: a random subset where too long, padding where too short."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskwork.datasets.arguments import whole
from maskwork.datasets.draws import Draws

_OUTSIDE = np.uint32(1 << 31)


class Selection(NamedTuple):
    """Token numbers `[B, blocks, K]`. The valid ones come first, ascending; padding repeats the row's first."""

    indices: np.ndarray
    valid: np.ndarray

    def complement(self, tokens: int) -> np.ndarray:
        """bool `[B, blocks, tokens]`: every token that is not selected."""
        rest = np.ones((*self.indices.shape[:-1], tokens), bool)
        np.put_along_axis(rest, self.indices, False, axis=-1)
        return rest


class Lottery:
    """A random order of each sample's tokens, which decides those that a region keeps.

    A token's ticket is 32 bits: whether it is outside the region, a random rank, and its own number. So the K lowest
    tickets are a random subset of the region, and the numbers come along without the cost of an argsort.
    """

    def __init__(self, draws: Draws, tokens: int) -> None:
        self._number = np.uint32((1 << tokens.bit_length()) - 1)
        ranks = draws.child("lottery").bits(1, (tokens + 1) // 2).view(np.uint32)[..., :tokens]
        self._tickets = ranks & ~(_OUTSIDE | self._number)
        self._tickets |= np.arange(tokens, dtype=np.uint32)

    def select(self, region: np.ndarray, budget: int) -> Selection:
        tickets = np.multiply(~region, _OUTSIDE, dtype=np.uint32)
        tickets |= self._tickets
        tickets.partition(budget - 1, axis=-1)
        kept = tickets[..., :budget] & (_OUTSIDE | self._number)
        kept.sort(axis=-1)
        valid = kept < _OUTSIDE
        if not valid.all():
            kept = np.where(valid, kept, kept[..., :1])
        return Selection(kept.astype(np.int64), valid)


def shortest(region: np.ndarray) -> int:
    return int(region.sum(axis=-1, dtype=np.int32).min())


def choose_budget(name: str, given: int | None, trial: np.ndarray) -> int:
    """The given budget, up to the size of the grid. By default the median length of the trial's regions.

    The median makes the sum of dropped tokens and padded slots smallest.
    """
    if given is not None:
        return min(whole(name, given), trial.shape[-1])
    return int(np.ceil(np.median(trial.sum(axis=-1))))


def batch_fields(config: int, context: Selection, target: Selection) -> dict[str, np.ndarray]:
    return {
        f"context_{config}": context.indices,
        f"target_{config}": target.indices,
        f"context_valid_{config}": context.valid,
        f"target_valid_{config}": target.valid,
    }
