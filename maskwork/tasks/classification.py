"""What the tasks of one label and of several share: balancing, tables of classes, predictions and exports."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Mapping

import numpy as np
from torch import Tensor

from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.samplers.order import Balance
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.tasks.base import Result, Task
from maskwork.tasks.display import Metric, Plot, Table, percent

BALANCED_ACCURACY = Metric("balanced_accuracy", "balanced accuracy")
MACRO_F1, AUC = Metric("macro_f1", "macro F1"), Metric("auc", "AUC", is_share=False)
_COLUMNS = ("path", "label", "probability")
_MOST_LISTED, _WORST = 100, 30  # classes


def entropy(shares: np.ndarray) -> np.ndarray:
    """Each share's term of it."""
    return -shares * np.log(shares.clip(min=1e-30))


class Classification(Task):
    noun = "classifier"
    output = "logits"
    agreement_meaning = "the share with the same answer"

    @abstractmethod
    def answer(self, logits: Tensor) -> tuple[list[int], float, Tensor]:
        """The classes that are predicted, the probability that that is right, and each class's probability."""

    def balance(self, train: Targets, clips: int) -> tuple[Balance, dict[str, np.ndarray]]:
        assert isinstance(train, (Classes, LabelSets))
        count = len(train.numbers) * clips
        return Balance.of(*train.pairs(np.arange(count) // clips), count), {}

    def summary(self, result: Result) -> dict[str, Any]:
        return {**super().summary(result), "nb_classes": len(result["classes"])}

    def class_table(self, result: Result, columns: Mapping[str, str]) -> Table:
        """`columns` has their titles by their keys. Of many classes, it has the worst by the first."""
        classes, note, first = result["per_class"], "", next(iter(columns))
        listed = list(classes)
        if len(listed) > _MOST_LISTED:
            listed = sorted((name for name in listed if classes[name]["count"]), key=lambda n: classes[n][first] or 0)
            listed, note = (
                listed[:_WORST],
                f"The {len(listed[:_WORST])} worst of {len(classes):,} classes; --json has all.",
            )
        rows = [
            [name, f"{classes[name]['count']:,}", *(percent(classes[name].get(c)) for c in columns)] for name in listed
        ]
        return Table("Classes", ["class", "count", *columns.values()], rows, note)

    def plots(self, result: Result) -> list[Plot]:
        return [Plot("ROC curve", "false positive rate", "true positive rate", result.get("roc", {}), joined=True)]

    def caption(self, mistake: Result) -> str:
        return f"taken for {mistake['predicted']} ({mistake['probability']:.0%})"

    def csv_header(self, spec: ModelSpec, all_classes: bool) -> list[str]:
        each = (f"{name} (class)" if name in _COLUMNS else name for name in spec.outputs if all_classes)
        return [*_COLUMNS[1:], *each]

    def csv_cells(self, spec: ModelSpec, output: Tensor, all_classes: bool) -> list[str | float]:
        chosen, probability, each = self.answer(output)
        numbers = [probability, *(each.tolist() if all_classes else ())]
        return ["|".join(spec.outputs[c] for c in chosen), *(round(number, 6) for number in numbers)]

    def likeliest(self, spec: ModelSpec, output: Tensor, top: int) -> tuple[list[str], dict[str, float]]:
        chosen, _, each = self.answer(output)
        best = each.topk(min(max(top, len(chosen)), len(spec.outputs)))
        probabilities = {spec.outputs[c]: p for c, p in zip(best.indices.tolist(), best.values.tolist())}
        return [spec.outputs[c] for c in chosen], probabilities

    def line(self, record: Result) -> str:
        return ", ".join(f"{name} {p:.1%}" for name, p in record["probabilities"].items())

    def onnx_facts(self, spec: ModelSpec) -> dict[str, Any]:
        return {"classes": spec.outputs, "multi_label": self.targets is LabelSets}

    def agreement(self, outputs: Tensor, others: Tensor) -> float:
        return float(np.mean([self.answer(one)[0] == self.answer(other)[0] for one, other in zip(outputs, others)]))

    def for_libraries(self, weights: Weights) -> Weights:
        return weights
