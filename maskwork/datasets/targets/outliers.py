"""Finding the numbers that are no measurements: stand-ins for an unknown value, and slips of the keyboard."""

from __future__ import annotations

import math

import numpy as np

_NINES = [10**digits - part for digits in range(2, 10) for part in (1, 0.1, 0.01)]
_STAND_INS = [-1, -9, -32768, 32767, 65535, *_NINES, *(-nines for nines in _NINES)]
_FEWEST_OTHERS = 8
_MOST_SLIPS = 0.1  # of the values. More are a second group, unless they are all equal
_LEAST_JUMP = math.log(5)
_TAIL_STEPS = 8  # by chance, a jump of so many ends about one long tail in 200


def outliers_in(values: np.ndarray) -> np.ndarray:
    """For each of a column's values, whether it is one. NaN is not."""
    found = _stand_ins(values)
    rest = ~found & ~np.isnan(values)
    if rest.sum() > _FEWEST_OTHERS:
        distances = np.abs(values - np.median(values[rest]))
        found |= rest & (distances >= _first_gross(np.sort(distances[rest & (distances > 0)])))
    return found


def _stand_ins(values: np.ndarray) -> np.ndarray:
    """A usual one counts if it is the only negative value, or lies far from all others; less far if it repeats."""
    is_usual = np.isin(values, _STAND_INS)
    others, found = np.unique(values[~is_usual & ~np.isnan(values)]), []
    for value, count in zip(*np.unique(values[is_usual], return_counts=True)) if len(others) > 2 else ():
        low, high = others[0], others[-1]
        gap = max(low - value, value - high)
        is_next = count == 1 and gap <= 3  # as the coldest of some days may be -1
        if (value < 0 <= low and not is_next) or gap * min(count, 4) > 2 * (high - low):
            found.append(value)
    return np.isin(values, found)


def _first_gross(distances: np.ndarray) -> float:
    """Of sorted distances from the median, the first that follows a jump which the tail below it does not explain.

    In a long tail, the logarithms of the largest values lie far apart anyway. Their mean excess (Hill's estimator)
    says how far.
    """
    logs = np.log(distances)
    for at in (np.flatnonzero(np.diff(logs) > _LEAST_JUMP) + 1).tolist():
        are_few = len(logs) - at <= max(2, _MOST_SLIPS * len(logs)) or (logs[at] == logs[-1] and 2 * at > len(logs))
        if are_few and at >= _FEWEST_OTHERS:
            tail = logs[at - max(_FEWEST_OTHERS, at // 8) : at]
            if logs[at] - tail[-1] > _TAIL_STEPS * (tail[1:].mean() - tail[0]):
                return float(distances[at])
    return math.inf
