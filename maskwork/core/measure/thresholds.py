"""Thresholds at which a given share of new samples is flagged."""

from __future__ import annotations

import math

import numpy as np

_ROUNDING = 1e-9


def threshold_for_recall(scores_of_positives: np.ndarray, recall: float) -> float:
    """A sample is flagged if its score is at least this. There must be a score, from a model that had not seen it.

    A new positive falls below the k-th lowest of n with a chance of k / (n + 1), and k need not be whole. With fewer
    than `positives_needed`, the lowest score is the best there is. It also gives that recall on the scores themselves.
    """
    scores = np.sort(scores_of_positives)
    place = min((len(scores) + 1) * (1 - recall) - 1, math.floor(len(scores) * (1 - recall) + _ROUNDING))
    return float(np.interp(round(place, 9), np.arange(len(scores)), scores))


def positives_needed(recall: float) -> int:
    """With fewer, even the lowest of their scores is expected to give less than that recall."""
    return math.ceil(recall / (1 - recall) - _ROUNDING)


def exceeded_by(share: float, scores: np.ndarray) -> float:
    """A value that a new score of the same kind exceeds with at most that chance. Of too few scores, the largest."""
    return float(np.sort(scores)[min(len(scores), math.ceil((len(scores) + 1) * (1 - share) - _ROUNDING)) - 1])
