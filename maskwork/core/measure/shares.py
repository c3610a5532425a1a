"""How much an adapted encoder's features count beside the frozen one's, by a cross-validation in closed form."""

from __future__ import annotations

from typing import Callable

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.ridge import PENALTY

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 0.5  # in standard errors
Errors = Callable[[Tensor, Tensor, Tensor], Tensor]  # each sample's, from the outputs, the aims and what each counts


def squared_length(share: float) -> int:
    """Of the standardised features: one for each encoder that is read."""
    return 2 if 0 < share < 1 else 1


def best_share(
    frozen: Tensor, adapted: Tensor, aims: Tensor, counts: Tensor, folds: np.ndarray, errors_of: Errors
) -> float:
    """`frozen` and `adapted` are features of unit length. `counts` is the weight of each of `aims`, or 0 if unknown.

    A second encoder costs time at every prediction, so a gain that is well within the noise earns no share.
    """
    if not folds.any():
        return 0.0
    aims = ((aims - (aims * counts).sum(0) / counts.sum(0).clamp(min=1e-9)) * (counts > 0)).double()
    first, second = ((features @ features.T).double() for features in (frozen, adapted))
    grams = (squared_length(share) * first.lerp(second, share) + 1 for share in SHARES)
    weights = counts.amax(1).clamp(min=1e-9)
    errors = torch.stack([errors_of(held_out(gram, aims, weights, folds), aims, counts) for gram in grams])
    best = int(errors.sum(1).argmin())
    gains = errors[0] - errors[best]
    return SHARES[best] if gains.mean() > _LEAST_GAIN * gains.std() / len(gains) ** 0.5 else 0.0


def held_out(gram: Tensor, aims: Tensor, weights: Tensor, folds: np.ndarray) -> Tensor:
    """What ridge regression predicts for each fold from the others. One inverse serves all folds."""
    inverse = torch.linalg.inv(gram + torch.diag(PENALTY / weights.to(gram.dtype)))
    duals, predicted = inverse @ aims, aims.clone()
    for fold in np.unique(folds):
        own = torch.from_numpy(np.flatnonzero(folds == fold))
        predicted[own] -= torch.linalg.solve(inverse[own[:, None], own], duals[own])
    return predicted


def squared_errors(outputs: Tensor, aims: Tensor, counts: Tensor) -> Tensor:
    """At the best scale, since a head's outputs are calibrated."""
    scale = ((outputs * aims * counts).sum() / (outputs.square() * counts).sum().clamp(min=1e-30)).clamp(min=0)
    return ((scale * outputs - aims).square() * counts).sum(1)


def cross_entropies(outputs: Tensor, aims: Tensor, counts: Tensor) -> Tensor:
    """At about the best temperature. Unlike squared errors, they hardly count classes that are far behind."""
    classes, scales = aims.argmax(1), [0, *(2 ** (step / 2) for step in range(10))]
    each = [torch.nn.functional.cross_entropy(scale * outputs, classes, reduction="none") for scale in scales]
    return min((errors * counts[:, 0] for errors in each), key=lambda errors: float(errors.sum()))
