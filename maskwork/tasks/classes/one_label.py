"""`--target class`: each sample is of one class."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.calibration import Calibration, temperature
from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.ridge import Aim
from maskwork.core.measure.shares import cross_entropies
from maskwork.core.methods.classifier import Classifier
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.samplers.order import Balance
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.classes import Classes
from maskwork.geometry import Shape
from maskwork.tasks.base import Result
from maskwork.tasks.classes.class_scores import AUC, ClassScores, least_evidence, shifted
from maskwork.tasks.classes.classification import BALANCED_ACCURACY, MACRO_F1, Classification, entropy, with_calibration
from maskwork.tasks.display import Metric, Table
from maskwork.tasks.outputs import PROBABILITIES, PROBABILITY
from maskwork.tasks.scorer import named_cells

TOP1 = Metric("top1", "top-1")
_MOST_IN_A_MATRIX, _CONFUSIONS_LISTED = 20, 20
_HEAVIEST = 50  # that a sample of a rare class counts
_UNEVEN = 3  # the commonest class over the rarest


class OneLabelScores(ClassScores):
    def __init__(self, source: Source, spec: ModelSpec) -> None:
        super().__init__(source, spec)
        self._in_top5, self._likeliest = np.zeros(len(source), bool), np.zeros(len(source), np.int64)
        self._evidence = np.zeros(len(source), np.float32)  # against each label
        self._logs: dict[int, np.ndarray] = {}  # of each cross-validated sample's probabilities

    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None:
        classes = self.targets.numbers[indices]
        rows, chosen = np.arange(len(indices)), outputs.argmax(1).numpy()
        logs = shifted(outputs.double(), self.spec.logit_shift).log_softmax(1).float().numpy()
        self.keep_scores(indices, logs)
        if self.is_cross_validated:
            self._logs.update(zip(indices.tolist(), logs))
        self.confidence[indices], self._likeliest[indices] = np.exp(logs[rows, chosen]), chosen
        # That a class is rare is no evidence against it, and that it is favoured is none for it.
        leads = [own[rows, chosen] - own[rows, classes] for own in (outputs.numpy(), logs)]
        self._evidence[indices] = np.minimum(*leads)
        self.right[indices] = right = self._likeliest[indices] == classes
        self._in_top5[indices] = (outputs.topk(min(5, outputs.shape[1])).indices.numpy() == classes[:, None]).any(1)
        np.add.at(self.said, self._likeliest[indices], 1)
        np.add.at(self.hits, classes[right], 1)

    def measure(self, metric: str, indices: np.ndarray) -> Measure:
        return Measure.mean_of(self.right[indices], None if metric == TOP1.key else self.targets.numbers[indices])

    def cells(self, index: int) -> dict[str, str | float]:
        each = named_cells("probability of", self.names, np.exp(self._logs[index], dtype=float))
        return {"predicted": self.names[self._likeliest[index]], **each}

    def details(self) -> dict[str, Any]:
        totals, count = self.totals(), int(self.read.sum())
        pairs = np.stack([self.targets.numbers, self._likeliest])[:, self.read]
        details = {
            **self.with_interval(TOP1),
            "top5": int(self._in_top5.sum()) / count,
            **self.with_interval(BALANCED_ACCURACY),
            **self.shared_details(),
            "confusion_cells": np.vstack(np.unique(pairs, axis=1, return_counts=True)).T.tolist(),
            "mistakes": self._worst(self.read & ~self.right),
        }
        if np.count_nonzero(totals) > 1 and self.right.sum() <= totals.max() and not self.spec.threshold:
            details["warnings"].insert(
                0,
                f"In top-1 the classifier does no better than always answering the commonest class, "
                f"{self.names[totals.argmax()]!r}, which scores {totals.max() / count:.1%}.",
            )
        return details

    def suspects(self, details: Mapping[str, Any]) -> list[dict[str, Any]]:
        least, chance = details["balanced_accuracy_interval"][0], 1 / len(self.names)
        return self._worst(self._evidence >= least_evidence((least - chance) / max(0.5, 1 - chance)))

    def _worst(self, is_wrong: np.ndarray) -> list[dict[str, Any]]:
        """The most confident of those mistakes. A wrong label shows better by how unlikely it is."""
        wrong, order = np.flatnonzero(is_wrong), self._evidence if self.is_cross_validated else self.confidence
        return [
            self.mistake(index, self.names[self._likeliest[index]], probability=float(self.confidence[index]))
            for index in wrong[np.argsort(-order[wrong], kind="stable")[: self.listed]].tolist()
        ]


class ClassTask(Classification[Classes]):
    name = "class"
    targets = Classes
    method = Classifier
    scorer = OneLabelScores
    metrics = (TOP1, Metric("top5", "top-5"), BALANCED_ACCURACY, MACRO_F1, AUC)
    compared_by = (TOP1.key, BALANCED_ACCURACY.key)
    loss_title = "cross-entropy"
    unused_settings = ("uncertain",)
    favours_rare = True

    def calibrated(
        self, spec: ModelSpec, outputs: Tensor, held: Classes, train: Classes, is_balanced: bool
    ) -> ModelSpec:
        classes, sizes = torch.from_numpy(held.numbers).long(), torch.from_numpy(train.sizes())
        return with_calibration(spec, temperature(outputs, classes, sizes, usual=1.0, is_shifted=is_balanced))

    def example_fields(self, spec: ModelSpec, shape: Shape) -> dict[str, np.ndarray]:
        return {"label": np.zeros(1, np.int64)}

    def chance_loss(self, train: Classes, smoothing: float, is_balanced: bool) -> float | None:
        sizes = np.ones(len(train.names)) if is_balanced else train.sizes()
        return float(entropy(sizes / sizes.sum() * (1 - smoothing) + smoothing / len(sizes)).sum())

    def balance(self, train: Classes, clips: int) -> tuple[Balance, dict[str, np.ndarray]]:
        """Training takes a margin off each logit, so that a class of few samples has to win by more.

        A few samples, drawn often, are soon learned by heart, and new ones then fall just short. The margin fades as a
        class grows. It stays under 2.9, the least lead that a smoothing of 0.1 allows, or a rare class could
        always win.
        """
        margins = np.where(train.sizes(), 2 / (1 + train.sizes() / 100), 0).astype(np.float32)
        return super().balance(train, clips)[0], {"margins": margins}

    def aim(self, targets: Classes, spec: ModelSpec) -> Aim:
        return Aim(lambda rows: (targets.numbers[rows, None] == np.arange(len(spec.outputs))).astype(np.float32))

    def sample_weights(self, targets: Classes, rows: np.ndarray) -> np.ndarray:
        _, classes, sizes = np.unique(targets.numbers[rows], return_inverse=True, return_counts=True)
        return np.minimum(sizes.mean() / sizes, _HEAVIEST)[classes]

    def calibration(self, outputs: Tensor, aim: Aim, targets: Classes, rows: np.ndarray) -> Calibration:
        return temperature(outputs, torch.from_numpy(targets.batch(rows)["label"]), torch.from_numpy(targets.sizes()))

    def fit_errors(self, outputs: Tensor, aims: Tensor, counts: Tensor) -> Tensor:
        return cross_entropies(outputs, aims, counts)

    def fit_metric(self, targets: Classes) -> str:
        return BALANCED_ACCURACY.key

    def usual_metric(self, targets: Classes) -> str:
        """Top-1, unless the classes are so uneven that it would hide the rare ones."""
        sizes = targets.sizes()[targets.sizes() > 0]
        return BALANCED_ACCURACY.key if sizes.max() >= _UNEVEN * sizes.min() else TOP1.key

    def shown_metrics(self, result: Result) -> list[Metric]:
        count = result.get("nb_classes", len(result.get("classes", ())))
        return [metric for metric in super().shown_metrics(result) if metric.key != "top5" or count > 5]

    def tables(self, result: Result) -> list[Table]:
        return [*super().tables(result), _confusions(result)]

    def explained(self, raw: Tensor) -> Tensor:
        """The chosen class, against the others by how likely they are."""
        is_chosen = torch.arange(len(raw)) == raw.argmax()
        return is_chosen.float() - (raw / 2).masked_fill(is_chosen, -1e9).softmax(0)

    def named_outputs(self, raw: Tensor, shift: Sequence[float] = ()) -> dict[str, Tensor]:
        chosen, each = raw.argmax(0), shifted(raw, shift).softmax(0)
        return {"class": chosen, PROBABILITY: each.gather(0, chosen[None])[0], PROBABILITIES: each}


def _confusions(result: Result) -> Table:
    names = result["classes"]
    if len(names) > _MOST_IN_A_MATRIX:
        pairs = sorted(((n, i, j) for i, j, n in result["confusion_cells"] if i != j), reverse=True)
        rows = [[names[i], names[j], f"{n:,}"] for n, i, j in pairs[:_CONFUSIONS_LISTED]]
        return Table("The commonest confusions", ["true class", "taken for", "samples"], rows)
    matrix = [[0] * len(names) for _ in names]
    for label, predicted, samples in result["confusion_cells"]:
        matrix[label][predicted] = samples
    shades = [
        [0, *(n / max(1, sum(row)) * (1 if i == j else -1) for j, n in enumerate(row))] for i, row in enumerate(matrix)
    ]
    rows = [[name, *(f"{n:,}" for n in row)] for name, row in zip(names, matrix)]
    return Table(
        "Confusion", ["true class", *names], rows, "Each column counts the samples taken for that class.", shades
    )
