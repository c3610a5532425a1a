"""The folds of a cross-validation."""

from __future__ import annotations

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.splitting.hold_out import rarest_strata


def folds_of(strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """For each sample, one of `count` folds, or of as many as there are groups. A group lies in one fold.

    Stratum by stratum, and the largest first, each group goes to the fold that has the least of that stratum.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    count, own = min(count, len(sizes)), rarest_strata(strata, group_of)
    order = np.lexsort([Draws(seed, "folds").permutation(len(sizes))[0], -sizes, own])
    fold_of, totals, of_stratum, stratum = np.zeros(len(sizes), np.int64), [0] * count, [0] * count, -1
    for group, size, now in zip(order.tolist(), sizes[order].tolist(), own[order].tolist()):
        if now != stratum:
            of_stratum, stratum = [0] * count, now
        fold_of[group] = fold = min(zip(of_stratum, totals, range(count)))[2]
        of_stratum[fold] += size
        totals[fold] += size
    return fold_of[group_of]
