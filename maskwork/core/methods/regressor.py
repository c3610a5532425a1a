"""Predicting numbers. The head works in standard deviations, and all that leaves the model is in the labels' units."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from maskwork.core.methods.base import Tensors, smooth_l1
from maskwork.core.methods.supervised import Supervised, partner
from maskwork.core.models.constants import constant
from maskwork.core.models.spec import ModelSpec

_KNEE = 0.1  # standard deviations: smaller errors count by their square, and larger ones by their size
_UNBOUNDED = 3e38
_FURTHEST = 3  # times the largest training label. On a log scale, a small error far out would be a huge one


@constant
def _row(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values)


def scale_of(spec: ModelSpec) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The training labels' means and standard deviations. A head from elsewhere gives the labels' units itself."""
    count = len(spec.outputs)
    return tuple(spec.target_facts.get("mean", [0.0] * count)), tuple(spec.target_facts.get("std", [1.0] * count))


def head_units(spec: ModelSpec) -> tuple[tuple[float, ...], ...]:
    """For each column an offset, a mean and a standard deviation. If the offset is not 0, they are those of the
    logarithm of label plus offset.
    """
    if "log_scale" not in spec.target_facts:
        return (0.0,) * len(spec.outputs), *scale_of(spec)
    return tuple(zip(*spec.target_facts["log_scale"]))


def bounds_of(spec: ModelSpec) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Of each column's predictions. One whose training labels are never negative has no negative prediction."""
    facts, offsets = spec.target_facts, head_units(spec)[0]
    return (
        tuple(0.0 if least >= 0 else -_UNBOUNDED for least in facts.get("min", [-1] * len(offsets))),
        tuple(_FURTHEST * facts["max"][at] if offset else _UNBOUNDED for at, offset in enumerate(offsets)),
    )


def _is_log(like: Tensor, spec: ModelSpec) -> Tensor:
    return _row(like, tuple(float(offset > 0) for offset in head_units(spec)[0]))


def in_head_units(values: Tensor, spec: ModelSpec) -> Tensor:
    offset, mean, std = (_row(values, own) for own in head_units(spec))
    if "log_scale" in spec.target_facts:
        is_log = _is_log(values, spec)
        values = values * (1 - is_log) + ((values + offset) * is_log + (1 - is_log)).log()
    return (values - mean) / std


class Regressor(Supervised):
    def prediction(self, outputs: Tensor) -> Tensor:
        offset, mean, std = head_units(self.spec)
        values = outputs * _row(outputs, std) + _row(outputs, mean)
        if any(offset):
            is_log = _is_log(outputs, self.spec)
            values = values * (1 - is_log) + ((values * is_log).exp() - _row(outputs, offset)) * is_log
        if self.training or "min" not in self.spec.target_facts:  # past a bound there would be no gradient
            return values
        least, most = (_row(values, own) for own in bounds_of(self.spec))
        return torch.min(torch.max(values, least), most)

    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        """Its value is the mean absolute error. Its gradient is that of a smooth L1 loss in standard deviations, so
        that a column's unit changes neither what is learned nor the size of a step.
        """
        label, weight = batch["label"], batch["label_weight"]
        if "mix_weight" in batch:  # a blend is known only where both are
            own = batch["mix_weight"][:, None]
            label = own * label + (1 - own) * partner(batch, "label")
            weight = weight * partner(batch, "label_weight").clamp(0.0, 1.0)  # PopTorch needs both bounds here
        errors = (predicted - label).abs()
        if "log_scale" in self.spec.target_facts:
            scaled = (in_head_units(predicted, self.spec) - in_head_units(label, self.spec)).abs() / _KNEE
        else:
            scaled = errors / (_KNEE * _row(errors, scale_of(self.spec)[1]))
        learned = (weight * smooth_l1(scaled)).mean() * _KNEE
        return learned + ((weight * errors).mean() - learned).detach()
