"""Predicting numbers. The head works in standard deviations, and all that leaves the model is in the labels' units."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from maskwork.core.methods.base import Tensors, smooth_l1
from maskwork.core.methods.supervised import Supervised, partner
from maskwork.core.models.constants import constant
from maskwork.core.models.spec import ModelSpec

_KNEE = 0.1  # standard deviations: smaller errors count by their square, and larger ones by their size


@constant
def _row(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values)


def scale_of(spec: ModelSpec) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The training labels' means and standard deviations. A head from elsewhere gives the labels' units itself."""
    count = len(spec.outputs)
    return tuple(spec.target_facts.get("mean", [0.0] * count)), tuple(spec.target_facts.get("std", [1.0] * count))


class Regressor(Supervised):
    def prediction(self, outputs: Tensor) -> Tensor:
        mean, std = scale_of(self.spec)
        return outputs * _row(outputs, std) + _row(outputs, mean)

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
        learned = (weight * smooth_l1(errors / (_KNEE * _row(errors, scale_of(self.spec)[1])))).mean() * _KNEE
        return learned + ((weight * errors).mean() - learned).detach()
