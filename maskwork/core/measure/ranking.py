"""How well scores put the samples of a class above the others. All scores come sorted."""

from __future__ import annotations

import numpy as np


def placements(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each positive the share of the negatives below it, and for each negative that of the positives above it.

    A tie counts as a half. The mean of either is the area under the ROC curve.
    """
    places = np.concatenate([negatives.searchsorted(positives, side) for side in ("left", "right")])
    not_above = np.bincount(places, minlength=len(negatives) + 1)[:-1].cumsum()
    return places.reshape(2, -1).mean(0) / len(negatives), 1 - not_above / len(places)


def average_precision(positives: np.ndarray, negatives: np.ndarray, weight: float = 1.0) -> float:
    """The mean precision at each positive's score. Each negative stands for `weight` of them."""
    right = len(positives) - positives.searchsorted(positives, "left")
    wrong = weight * (len(negatives) - negatives.searchsorted(positives, "left"))
    return float((right / (right + wrong)).mean())


def roc_curve(positives: np.ndarray, negatives: np.ndarray, corners: int = 100) -> list[list[float]]:
    """The false and the true positive rate, just above and at each of so many of the positives' scores."""
    thresholds = np.unique(positives[np.linspace(0, len(positives) - 1, corners).round().astype(int)])[::-1]
    rates = [
        np.stack([1 - scores.searchsorted(thresholds, side) / len(scores) for side in ("right", "left")], 1).ravel()
        for scores in (negatives, positives)
    ]
    return [[0.0, 0.0], *np.stack(rates, 1).round(4).tolist(), [1.0, 1.0]]
