"""95% intervals for a metric, and for the difference between two models on the same samples.

A unit is a group of samples, or a sample that has no group. Units are taken to be independent, and may be few.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, NamedTuple, Sequence, Tuple

import numpy as np

Interval = Tuple[float, float]
_Z = 1.959964
_STUDENT = (12.706, 4.303, 3.182, 2.776)  # the same quantile, for 1 to 4 degrees of freedom
_MOST_PARTS = 100  # that are left out in turn. More units than that are dealt into so many
_FLIPS = 4000
_LEVEL = 0.036  # under 5%, since the test is exact only for a metric that is a mean. Six units can reach 1 in 32


class Measure(NamedTuple):
    """A metric on some samples. `of` takes how many times each sample counts."""

    of: Callable[[np.ndarray], float]
    count: int  # type: ignore[assignment]
    values: np.ndarray | None = None  # each sample's, if the metric is their mean; booleans for an accuracy
    strata: np.ndarray | None = None  # each of which counts the same in that mean
    stakes: np.ndarray | None = None  # of a metric from 0 to 1: how much of it rests on each sample
    best: float | None = None  # of a metric that has no worst value: that of a perfect model

    @classmethod
    def mean_of(cls, values: np.ndarray, strata: np.ndarray | None = None) -> Measure:
        """With the classes as `strata`, accuracy becomes balanced accuracy. Numbers of one sign are taken as errors."""
        own = np.zeros(len(values), int) if strata is None else np.unique(strata, return_inverse=True)[1]

        def mean(times: np.ndarray) -> float:
            sums, counts = np.bincount(own, values * times), np.bincount(own, times)
            return float((sums[counts > 0] / counts[counts > 0]).mean())

        if values.dtype != bool:
            return cls(mean, len(values), values, own, best=0.0 if (values >= 0).all() else None)
        sizes = np.bincount(own)
        return cls(mean, len(values), values, own, stakes=1 / sizes[own] / len(sizes))

    @property
    def value(self) -> float:
        return self.of(np.ones(self.count, int))

    @property
    def is_accuracy(self) -> bool:
        return self.values is not None and self.values.dtype == bool


def score_interval(measure: Measure, groups: np.ndarray | None = None) -> Interval | None:
    """None where the units are too few to give one."""
    units, value = _units(measure, groups), measure.value
    plain = _of_accuracy(measure) if measure.is_accuracy else (value, value)
    if measure.is_accuracy and units.max() + 1 == measure.count:
        return plain
    half = _half_width(_influences(measure.of, units))
    if measure.stakes is not None:
        # A kind of unit that is rare enough to have been missed may be all wrong, or all right.
        stakes = np.bincount(units, measure.stakes)
        missed = stakes.sum() * (1 - 0.025 ** ((stakes**2).sum() / stakes.sum() ** 2)) if stakes.any() else 0.0
        low, high = value - max(half, missed * value), value + max(half, missed * (1 - value))
        return _around(plain, (max(0.0, low), min(1.0, high)))
    if math.isinf(half):
        return None
    if measure.best is None or measure.best == value:
        return value - half, value + half
    # Errors have a long tail, so the interval reaches further on the side of the large ones, as on a log scale.
    further = half**2 / (value - measure.best)
    return value - half + min(0.0, further), value + half + max(0.0, further)


def for_folds(value: float, interval: Interval | None) -> Interval | None:
    """In a cross-validation each of two samples teaches the other's head, which can double the score's variance."""
    return interval and (value - 2**0.5 * (value - interval[0]), value + 2**0.5 * (interval[1] - value))


def difference_interval(measure: Measure, first: Measure, groups: np.ndarray | None = None) -> Interval | None:
    """Of `measure` less `first`. Only the samples on which they differ widen it.

    It includes 0 unless the difference also passes a test that holds on any number of units. Five or fewer never do.
    """
    units, value = _units(measure, groups), measure.value - first.value
    if not units.any():
        return None
    if measure.is_accuracy:
        assert measure.values is not None and measure.strata is not None and measure.stakes is not None
        each, count = measure.values.astype(float) - first.values, units.max() + 1
        low, high = _adjusted_wald(each, measure.strata, low=-1, added=1)
        differences = np.bincount(_parts(units), each * measure.stakes)
        if count < measure.count:  # adjusted likewise, by a group at each end
            influences = _influences(lambda times: measure.of(times) - first.of(times), units)
            centre, variance = value * count / (count + 2), influences.var(ddof=1) / len(influences)
            spread = (count * (variance * count + value**2) + 2) / (count + 2) - centre**2
            half = _Z * math.sqrt(spread / (count + 2))
            low, high = _around((low, high), (max(-1.0, centre - half), min(1.0, centre + half)))
    else:
        influences = _influences(lambda times: measure.of(times) - first.of(times), units)
        if math.isinf(half := _half_width(influences)):
            return None
        low, high, differences = value - half, value + half, value + influences
    return (low, high) if low <= 0 <= high or _is_more_than_chance(differences) else (min(low, 0.0), max(high, 0.0))


def _of_accuracy(measure: Measure) -> Interval:
    assert measure.values is not None and measure.strata is not None
    if measure.strata.any():
        return _adjusted_wald(measure.values.astype(float), measure.strata, low=0, added=2)
    return wilson(int(measure.values.sum()), measure.count)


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


def _units(measure: Measure, groups: np.ndarray | None) -> np.ndarray:
    return np.arange(measure.count) if groups is None else np.unique(groups, return_inverse=True)[1]


def _parts(units: np.ndarray) -> np.ndarray:
    count = units.max() + 1
    return units if count <= _MOST_PARTS else np.random.default_rng(0).permutation(count)[units] % _MOST_PARTS


def _influences(of: Callable[[np.ndarray], float], units: np.ndarray) -> np.ndarray:
    """The jackknife's pseudo-values, less their mean: the metric varies as a mean of such values would."""
    parts = _parts(units)
    if (count := parts.max() + 1) < 2:
        return np.full(1, np.nan)
    without = np.array([of((parts != part).astype(int)) for part in range(count)])
    return (count - 1) * (without.mean() - without)


def _half_width(influences: np.ndarray) -> float:
    """Student's. Where a few units bring most of the spread, as those of a rare class do, it is known only as well as
    so few can tell, and has fewer degrees of freedom (Satterthwaite's).
    """
    count, squares = len(influences), influences**2
    if not np.isfinite(squares).all():
        return math.inf
    if not squares.any():
        return 0.0
    kurtosis = ((squares / squares.mean()) ** 2).mean()
    freedom = min(count - 1, int(2 * count / (kurtosis - (count - 3) / (count - 1))))
    return _student(freedom) * math.sqrt(squares.sum() / (count - 1) / count)


def _is_more_than_chance(differences: np.ndarray) -> bool:
    """Fisher's test: between equally good models, each unit's difference could as well have had the other sign."""
    totals = np.abs(_signs()[:, : len(differences)] @ differences)
    return bool((totals >= abs(differences.sum()) * (1 - 1e-9)).mean() <= _LEVEL)


@functools.lru_cache(maxsize=None)
def _signs() -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], (_FLIPS, _MOST_PARTS))


def _student(freedom: int) -> float:
    if freedom <= len(_STUDENT):
        return _STUDENT[max(freedom, 1) - 1]
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def _around(*intervals: Sequence[float]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)
