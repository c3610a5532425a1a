"""Sets of linked samples. Each sample is given the number of the first one in its set."""

from __future__ import annotations

import numpy as np

NO_PAIRS = np.zeros((2, 0), np.int64)


def pairs_of(codes: np.ndarray) -> np.ndarray:
    """`[2, pairs]`, which link each sample to the first with its code. A negative code links nothing."""
    _, first, which = np.unique(codes, return_index=True, return_inverse=True)
    later = np.flatnonzero((first[which] != np.arange(len(codes))) & (codes >= 0))
    return np.stack([first[which[later]], later])


def joined(sets: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    sets = sets.copy()
    while ((roots := np.sort(sets[pairs], axis=0))[0] != roots[1]).any():
        np.minimum.at(sets, roots[1], roots[0])
        while (sets != sets[sets]).any():
            sets = sets[sets]
    return sets


def sets_of(groups: np.ndarray | None, count: int) -> np.ndarray:
    """From any numbers for them."""
    return np.arange(count) if groups is None else joined(np.arange(count), pairs_of(groups))


def linked_to(chosen: np.ndarray, sets: np.ndarray | None) -> np.ndarray:
    return chosen if sets is None else np.isin(sets, sets[chosen])
