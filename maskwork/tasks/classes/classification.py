"""What the tasks of one label and of several share: balancing, the table of classes, and exports."""

from __future__ import annotations

from typing import Any, ClassVar, Sequence, TypeVar

import numpy as np
from torch import Tensor

from maskwork.core.measure.calibration import Calibration
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.samplers.order import Balance
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.tasks.base import Result, Task
from maskwork.tasks.classes.thresholds import RECALL, SPECIFICITY, in_words
from maskwork.tasks.display import Metric, Plot, Table, breakdown, only_the_worst

T = TypeVar("T", Classes, LabelSets)

BALANCED_ACCURACY = Metric("balanced_accuracy", "balanced accuracy")
MACRO_F1 = Metric("macro_f1", "macro F1")
PRECISION = Metric("precision", "precision")


def entropy(shares: np.ndarray) -> np.ndarray:
    """Each share's term of it."""
    return -shares * np.log(shares.clip(min=1e-30))


def with_calibration(spec: ModelSpec, calibration: Calibration) -> ModelSpec:
    scale, shift = calibration
    return spec.replace(logit_scale=float(scale[0]), logit_shift=shift.tolist() if shift.any() else ())


class Classification(Task[T]):
    noun = "classifier"
    raw_output = "logits"
    has_threshold = True
    has_heat_maps = True
    summarised = ("min_recall",)
    class_metrics: ClassVar[Sequence[Metric]] = (RECALL, PRECISION)  # of many classes, the worst by the first are shown

    def balance(self, train: T, clips: int) -> tuple[Balance, dict[str, np.ndarray]]:
        count = len(train.numbers) * clips
        return Balance.of(*train.pairs(np.arange(count) // clips), count), {}

    def headline(self, result: Result) -> str:
        lines: list[str] = in_words(result["min_recall"]) if "min_recall" in result else []
        return "\n".join([super().headline(result), *lines])

    def summary(self, result: Result) -> dict[str, Any]:
        return {**super().summary(result), "nb_classes": len(result["classes"])}

    def tables(self, result: Result) -> list[Table]:
        classes, note = only_the_worst(result["per_class"], self.class_metrics[0], "classes")
        return [breakdown("Classes", ["class", "count"], classes, self.class_metrics)._replace(note=note)]

    def table_by(self, by: Result, more: Sequence[Metric] = ()) -> Table:
        has_rates = any(RECALL.key in own for own in by["values"].values())
        return super().table_by(by, [RECALL, SPECIFICITY] * has_rates)

    def plots(self, result: Result) -> list[Plot]:
        return [Plot("ROC curve", "false positive rate", "true positive rate", result.get("roc", {}), joined=True)]

    def answer(self, spec: ModelSpec, raw: Tensor) -> dict[str, Tensor]:
        return self.named_outputs(raw, spec.logit_shift)

    def named_outputs(self, raw: Tensor, shift: Sequence[float] = ()) -> dict[str, Tensor]:
        raise NotImplementedError

    def for_libraries(self, weights: Weights) -> Weights:
        """They have one set of logits, and get those that decide."""
        head = {name: weights.tensors[name] * weights.spec.logit_scale for name in ("head.weight", "head.bias")}
        spec = weights.spec.replace(logit_scale=1.0, logit_shift=(), threshold=None)
        return weights._replace(spec=spec, tensors={**weights.tensors, **head})
