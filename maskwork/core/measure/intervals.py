"""95% intervals for a metric, and for the difference between two models on the same samples."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence, Tuple

import numpy as np

Interval = Tuple[float, float]
_Z = 1.959964
_STUDENT = (12.706, 4.303, 3.182, 2.776)  # the same quantile, for 1 to 4 degrees of freedom
_RESAMPLES = 500


class Measure(NamedTuple):
    """A metric on some samples. `of` takes how many times each sample counts."""

    of: Callable[[np.ndarray], float]
    count: int  # type: ignore[assignment]
    values: np.ndarray | None = None  # each sample's, if the metric is their mean; booleans for an accuracy
    strata: np.ndarray | None = None  # each of which counts the same in that mean

    @classmethod
    def mean_of(cls, values: np.ndarray, strata: np.ndarray | None = None) -> Measure:
        """With the classes as `strata`, accuracy becomes balanced accuracy."""
        own = np.zeros(len(values), int) if strata is None else np.unique(strata, return_inverse=True)[1]

        def mean(times: np.ndarray) -> float:
            sums, counts = np.bincount(own, values * times), np.bincount(own, times)
            return float((sums[counts > 0] / counts[counts > 0]).mean())

        return cls(mean, len(values), values, own)

    @property
    def value(self) -> float:
        return self.of(np.ones(self.count, int))

    @property
    def is_accuracy(self) -> bool:
        return self.values is not None and self.values.dtype == bool


def score_interval(measure: Measure, groups: np.ndarray | None = None) -> Interval:
    """With `groups`, whole groups are resampled, since the samples of one are not independent."""
    if not measure.is_accuracy:
        return _by_resampling(measure.of, measure.count, groups)
    assert measure.values is not None and measure.strata is not None
    value = measure.value
    if measure.strata.any():
        plain = _adjusted_wald(measure.values.astype(float), measure.strata, low=0, added=2)
    else:
        plain = wilson(int(measure.values.sum()), measure.count)
    if groups is None:
        return plain
    # Korn and Graubard's: that of as many independent samples as would vary so much. If none varies, one a group.
    count, variance = _spread_over_groups(measure.of, groups)
    samples = min(measure.count, value * (1 - value) / variance if variance > 1e-12 else count)
    samples *= (_Z / _student(count - 1)) ** 2 if variance > 1e-12 else 1
    return _around(plain, wilson(value * samples, samples))


def difference_interval(measure: Measure, first: Measure, groups: np.ndarray | None = None) -> Interval:
    """Of `measure` less `first`. Only the samples on which they differ widen it."""

    def difference(times: np.ndarray) -> float:
        return measure.of(times) - first.of(times)

    if not measure.is_accuracy:
        return _by_resampling(difference, measure.count, groups)
    assert measure.values is not None and measure.strata is not None
    plain = _adjusted_wald(measure.values.astype(float) - first.values, measure.strata, low=-1, added=1)
    if groups is None:
        return plain
    # Adjusted likewise, by a group at each end, so that a few groups that all agree do not look certain.
    (count, variance), value = _spread_over_groups(difference, groups), measure.value - first.value
    centre = value * count / (count + 2)
    spread = (count * (variance * count + value**2) + 2) / (count + 2) - centre**2
    half = _Z * math.sqrt(spread / (count + 2))
    return _around(plain, (max(-1.0, centre - half), min(1.0, centre + half)))


def wilson(right: float, count: float) -> Interval:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * max(0, count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def _adjusted_wald(values: np.ndarray, strata: np.ndarray, low: float, added: float) -> Interval:
    """Price and Bonett's: so many samples are `added` at `low` and at 1, so that a few samples that all agree do not
    look certain. Small strata bring most of the doubt, and get most of them. A stratum of one has no spread of its own,
    and is given that of all.
    """
    sizes = np.bincount(strata)
    extra = added / sizes / (1 / sizes).sum()
    counts = sizes + 2 * extra
    means = (np.bincount(strata, values) + extra * (low + 1)) / counts
    spreads = (np.bincount(strata, values**2) + extra * (low**2 + 1)) / counts - means**2
    spreads = np.where(sizes > 1, spreads, np.maximum(spreads, values.var()))
    half = _Z * math.sqrt((spreads / np.maximum(counts - (len(sizes) > 1), 1)).sum()) / len(sizes)
    estimate = Measure.mean_of(values, strata).value
    return max(low, min(estimate, float(means.mean()) - half)), min(1.0, max(estimate, float(means.mean()) + half))


def _resampled(of: Callable[[np.ndarray], float], units: np.ndarray) -> np.ndarray:
    """`units` numbers the samples that are drawn together. The draws are the same at every call."""
    generator, count = np.random.default_rng(0), units.max() + 1
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.array([of(times[units]) for times in draws])


def _spread_over_groups(of: Callable[[np.ndarray], float], groups: np.ndarray) -> tuple[int, float]:
    """How many there are, and the variance of the metric."""
    names, units = np.unique(groups, return_inverse=True)
    return len(names), float(np.nanvar(_resampled(of, units))) * len(names) / max(1, len(names) - 1)


def _by_resampling(of: Callable[[np.ndarray], float], count: int, groups: np.ndarray | None) -> Interval:
    low, high = np.nanpercentile(_resampled(of, np.arange(count)), [2.5, 97.5]).tolist()
    if groups is None:
        return low, high
    (number, variance), value = _spread_over_groups(of, groups), of(np.ones(count, int))
    half = _student(number - 1) * math.sqrt(variance)
    return _around((low, high), (value - half, value + half))


def _student(freedom: int) -> float:
    if freedom <= len(_STUDENT):
        return _STUDENT[max(freedom, 1) - 1]
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def _around(*intervals: Sequence[float]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)
