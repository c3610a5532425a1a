"""A scale and a shift for each output, from predictions for samples that a head has not seen."""

from __future__ import annotations

from typing import Callable, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

Calibration = Tuple[Tensor, Tensor]
_USUAL_SCALE, _LEAST_SCALE = 8.0, 0.1  # of least-squares scores to logits
_STEEPEST = 2.0


def temperature(
    scores: Tensor, classes: Tensor, sizes: Tensor | None = None, usual: float = _USUAL_SCALE, is_shifted: bool = True
) -> Calibration:
    """One scale for all classes, and a shift that takes back what a head gives to the rare ones.

    The probabilities are for data whose classes have those `sizes`. Labels are smoothed by one sample's share, as Platt
    does, or a head that makes no mistake would be certain of everything.
    """
    own = torch.bincount(classes, minlength=scores.shape[1])
    sizes = (own if sizes is None else sizes).clamp(min=0.5).float()
    weights, rarity = (sizes / own.clamp(min=1))[classes], (sizes / sizes.max()).log() * is_shifted
    changes, smoothing = torch.zeros(2), 1 / (len(classes) + 2)

    def curve() -> Calibration:
        return (_LEAST_SCALE + usual * changes[0].exp()).expand(len(sizes)), (1 + changes[1]) * rarity

    def loss() -> Tensor:
        scale, shift = curve()
        each = F.cross_entropy(scores * scale + shift, classes, label_smoothing=smoothing, reduction="none")
        return each @ weights / weights.sum() + (changes / torch.tensor([3.0, 1.0])).square().sum() / 2 / len(each)

    _minimise(loss, [changes])
    scale, shift = curve()
    return scale.detach(), shift.detach()


def logistic(logits: Tensor, truth: Tensor, known: Tensor, is_shifted: bool) -> Calibration:
    """For the logits of several labels: one scale for all, and a shift for each."""
    shared, own = torch.zeros(2), torch.zeros(logits.shape[1])
    smoothing = 1 / (known.sum(0) + 2)
    targets = truth * (1 - smoothing) + smoothing / 2

    def curve() -> Calibration:
        return (_LEAST_SCALE + shared[0].exp()).expand(len(own)), (shared[1] + own) * is_shifted

    def loss() -> Tensor:
        scale, shift = curve()
        total = F.binary_cross_entropy_with_logits(logits * scale + shift, targets, known, reduction="sum")
        return (total + (own.square().sum() + shared.square().sum() / 9) / 2) / len(logits)

    _minimise(loss, [shared, own])
    scale, shift = curve()
    return scale.detach(), shift.detach()


def platt(scores: Tensor, truth: Tensor, known: Tensor) -> Calibration:
    """A logistic curve for each label. One of few samples stays close to the curve that all share."""
    shared, own = torch.zeros(2, 1), torch.zeros(2, scores.shape[1])
    smoothing = 1 / (known.sum(0) + 2)
    targets = truth * (1 - smoothing) + smoothing / 2

    def curve() -> Calibration:
        change, shift = shared + own
        scale = _LEAST_SCALE + _USUAL_SCALE * change.exp()
        return scale, shift - scale / 2

    def loss() -> Tensor:
        scale, shift = curve()
        total = F.binary_cross_entropy_with_logits(scores * scale + shift, targets, known, reduction="sum")
        return (total + own.square().sum() / 2) / len(scores)

    _minimise(loss, [shared, own])
    scale, shift = curve()
    return scale.detach(), shift.detach()


def slope(predicted: Tensor, truth: Tensor, known: Tensor) -> Calibration:
    """A straight line for each column. Where predictions say nothing of the truth it is flat, and gives the mean."""

    def mean(values: Tensor) -> Tensor:
        return (values * known).sum(0) / known.sum(0).clamp(min=1)

    spread = predicted - mean(predicted)
    scale = (mean(spread * truth) / mean(spread**2)).nan_to_num(1.0, 1.0, 1.0).clamp(0, _STEEPEST)
    return scale, mean(truth) - scale * mean(predicted)


def _minimise(loss: Callable[[], Tensor], values: Sequence[Tensor]) -> None:
    optimiser = torch.optim.LBFGS([one.requires_grad_() for one in values], max_iter=50, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        found = loss()
        found.backward()
        return found

    optimiser.step(evaluate)
