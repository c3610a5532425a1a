"""95% intervals for accuracies, and for the difference of two on the same samples."""

from __future__ import annotations

import math
from typing import Callable, Sequence, Tuple

import numpy as np

Interval = Tuple[float, float]
_Z = 1.959964
_RESAMPLES = 500


def wilson(right: int, count: int) -> Interval:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def mean_over_groups(values: np.ndarray, groups: np.ndarray) -> float:
    """Every group counts the same. With one group that is accuracy, and with the classes balanced accuracy."""
    groups = np.unique(groups, return_inverse=True)[1]
    return float((np.bincount(groups, values) / np.bincount(groups)).mean())


def score_interval(right: np.ndarray, groups: np.ndarray) -> Interval:
    if len(np.unique(groups)) == 1:
        return wilson(int(right.sum()), len(right))
    return _adjusted_wald(right.astype(float), groups, low=0, added=2)


def difference_interval(right: np.ndarray, other: np.ndarray, groups: np.ndarray) -> Interval:
    """Of the first less the other. Only the samples on which they differ widen it."""
    return _adjusted_wald(right.astype(float) - other, groups, low=-1, added=1)


def _adjusted_wald(values: np.ndarray, groups: np.ndarray, low: float, added: float) -> Interval:
    """Price and Bonett's: so many samples are `added` at `low` and at 1, so that a few samples that all agree do not
    look certain. Small groups bring most of the doubt, and get most of them. A group of one has no spread of its own,
    and is given that of all.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(groups)
    extra = added / sizes / (1 / sizes).sum()
    counts = sizes + 2 * extra
    means = (np.bincount(groups, values) + extra * (low + 1)) / counts
    spreads = (np.bincount(groups, values**2) + extra * (low**2 + 1)) / counts - means**2
    spreads = np.where(sizes > 1, spreads, np.maximum(spreads, values.var()))
    half = _Z * math.sqrt((spreads / np.maximum(counts - (len(sizes) > 1), 1)).sum()) / len(sizes)
    estimate = mean_over_groups(values, groups)
    return max(low, min(estimate, float(means.mean()) - half)), min(1.0, max(estimate, float(means.mean()) + half))


def resampled(measures: Sequence[Callable[[np.ndarray], float]], count: int) -> np.ndarray:
    """`[measures, resamples]`. Each is given how often each sample was drawn, and all get the same draws."""
    generator = np.random.default_rng(0)
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.array([[measure(times) for measure in measures] for times in draws]).T


def percentile_interval(values: np.ndarray) -> Interval:
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)
