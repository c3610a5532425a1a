"""From regions of any size to index arrays of one size: a random subset where too long, padding where too short."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maskwork.datasets.arguments import whole
from maskwork.datasets.draws import Draws

_OUTSIDE = np.uint32(1 << 31)
_CHUNK_TOKENS = 1 << 16


class Selection(NamedTuple):
    """Token numbers `[B, blocks, K]`. The valid ones come first, ascending; padding repeats the row's first."""

    indices: np.ndarray
    valid: np.ndarray

    def complement(self, tokens: int) -> np.ndarray:
        """bool `[B, blocks, tokens]`: every token that is not selected."""
        rest = np.ones((*self.indices.shape[:-1], tokens), bool)
        np.put_along_axis(rest, self.indices, False, axis=-1)
        return rest


class TokenRanks:
    """A random order of each sample's tokens, which decides those that a region keeps.

    A token's key is 32 bits: whether it is outside the region, a random rank, and its own number. So the K lowest
    keys are a random subset of the region, and the numbers come along without the cost of an argsort.
    """

    def __init__(self, draws: Draws, tokens: int) -> None:
        self._number = np.uint32((1 << tokens.bit_length()) - 1)
        self._keys = np.empty((len(draws), 1, tokens), np.uint32)
        draws = draws.child("lottery")  # a key of the draws: another word would give other masks
        for rows in _chunks(self._keys):
            ranks = draws.rows(rows).bits(1, math.ceil(tokens / 4)).view(np.uint16)[..., :tokens]
            keys = self._keys[rows]
            keys[...] = ranks
            keys <<= 15
            keys &= ~self._number  # past 32,768 tokens, the number takes bits from the rank
            keys |= np.arange(tokens, dtype=np.uint32)

    def select(self, region: np.ndarray, budget: int | None, most: int | None = None) -> Selection:
        """Without a `budget`, rows are cut to the shortest. Either way they keep no more than `most`."""
        budget = min(budget or int(lengths(region).min()), most or region.shape[-1])
        shape = (*region.shape[:-1], budget)
        indices, valid = np.empty(shape, np.int64), np.empty(shape, bool)
        for rows in _chunks(region):
            keys = np.multiply(~region[rows], _OUTSIDE, dtype=np.uint32)
            keys |= self._keys[rows]
            keys.partition(budget - 1, axis=-1)
            keys &= _OUTSIDE | self._number
            kept = keys[..., :budget]
            kept.sort(axis=-1)
            real = valid[rows] = kept < _OUTSIDE
            indices[rows] = kept if real.all() else np.where(real, kept, kept[..., :1])
        return Selection(indices, valid)


def _chunks(array: np.ndarray) -> list[slice]:
    """Groups of rows whose temporaries stay in the processor's cache."""
    rows = max(1, _CHUNK_TOKENS // math.prod(array.shape[1:]))
    return [slice(first, first + rows) for first in range(0, len(array), rows)]


def lengths(region: np.ndarray) -> np.ndarray:
    """Tokens per block, summed in the narrowest type that holds them, which is the fastest."""
    return region.view(np.uint8).sum(axis=-1, dtype=np.min_scalar_type(region.shape[-1]))


def choose_budget(name: str, given: int | None, trial: np.ndarray) -> int:
    """The given budget, up to the size of the grid. By default the median length of the trial's regions.

    The median makes the sum of dropped tokens and padded slots smallest.
    """
    if given is not None:
        return min(whole(name, given), trial.shape[-1])
    return int(np.ceil(np.median(lengths(trial))))


def batch_fields(config: int, context: Selection, target: Selection) -> dict[str, np.ndarray]:
    return {
        f"context_{config}": context.indices,
        f"target_{config}": target.indices,
        f"context_valid_{config}": context.valid,
        f"target_valid_{config}": target.valid,
    }
