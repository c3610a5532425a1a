"""How much an adapted encoder's features count beside the frozen one's, by a cross-validation in closed form."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.ridge import PENALTY

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


def best_share(
    frozen: Tensor, adapted: Tensor, aims: Tensor, known: Tensor, weights: Tensor, folds: np.ndarray
) -> float:
    """`frozen` and `adapted` are the samples' standardised features. `known` is 1 for each of `aims` that is.

    The share is 0 unless the best one lowers the squared error by more than the standard error of that gain.
    """
    if not folds.any():
        return 0.0
    counts = known * weights[:, None]
    aims = ((aims - (aims * counts).sum(0) / counts.sum(0).clamp(min=1e-9)) * known).double()
    first, second = ((features @ features.T).double() + 1 for features in (frozen, adapted))
    errors = torch.stack(
        [
            _errors(held_out((1 - share) * first + share * second, aims, weights, folds), aims, counts)
            for share in SHARES
        ]
    )
    best = int(errors.sum(1).argmin())
    gains = errors[0] - errors[best]
    return SHARES[best] if gains.mean() > gains.std() / len(gains) ** 0.5 else 0.0


def held_out(gram: Tensor, aims: Tensor, weights: Tensor, folds: np.ndarray) -> Tensor:
    """What ridge regression predicts for each fold from the others. One inverse serves all folds."""
    inverse = torch.linalg.inv(gram + torch.diag(PENALTY / weights.to(gram.dtype)))
    duals, predicted = inverse @ aims, aims.clone()
    for fold in np.unique(folds):
        own = torch.from_numpy(np.flatnonzero(folds == fold))
        predicted[own] -= torch.linalg.solve(inverse[own[:, None], own], duals[own])
    return predicted


def _errors(predicted: Tensor, aims: Tensor, counts: Tensor) -> Tensor:
    """Of each sample, at the best scale, since the head's outputs are calibrated."""
    scale = ((predicted * aims * counts).sum() / (predicted.square() * counts).sum().clamp(min=1e-30)).clamp(min=0)
    return ((scale * predicted - aims).square() * counts).sum(1)
