"""`--target labels`: each sample has any number of the classes."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from maskwork.core.measure.calibration import Calibration, logistic, platt
from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.ridge import Aim
from maskwork.core.methods.classifier import MultiLabelClassifier
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.tasks.base import aimed_at
from maskwork.tasks.classes.class_scores import AUC, ClassScores, least_evidence, shares, shifted
from maskwork.tasks.classes.classification import BALANCED_ACCURACY, MACRO_F1, Classification, entropy, with_calibration
from maskwork.tasks.display import Metric
from maskwork.tasks.outputs import PROBABILITIES, PROBABILITY
from maskwork.tasks.scorer import mean_of_known, named_cells

EXACT_MATCH, MAP = Metric("exact_match", "exact match"), Metric("map", "mAP")


def _all_right(logits: Tensor, shift: Sequence[float]) -> Tensor:
    """The probability that every one of a sample's decisions is right."""
    return F.logsigmoid(shifted(logits, shift) * logits.sign()).sum(-1).exp()


class LabelsScores(ClassScores):
    def __init__(self, source: Source, spec: ModelSpec) -> None:
        super().__init__(source, spec)
        self._known = np.zeros(len(self.names), np.int64)  # samples for which each label is known
        self._said_of_worst: dict[int, list[int]] = {}
        self._evidence = np.zeros(len(source), np.float32)  # against the most doubtful of each sample's labels
        sizes = self.targets.sizes()
        self._usual = np.log((sizes + 1) / (len(source) - sizes + 1))  # each label's logit, with no image
        self._answers: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # of each cross-validated sample

    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None:
        fields, logits = self.targets.batch(indices), outputs.numpy()
        truth, known = fields["label"] > 0, fields.get("label_weight", np.ones_like(logits)) > 0
        said = (logits > 0) & known
        odds = shifted(outputs, self.spec.logit_shift).numpy()  # which are ranked, since folds differ in threshold
        self.keep_scores(indices, np.where(known, odds, np.nan))
        if self.is_cross_validated:
            self._answers.update(zip(indices.tolist(), zip(logits > 0, odds)))
        self._known += known.sum(0)
        self.said += said.sum(0)
        self.hits += (said & truth).sum(0)
        self.right[indices] = (said == truth).all(1)
        self.confidence[indices] = _all_right(outputs, self.spec.logit_shift).numpy()
        against = np.where(truth, -1, 1)  # that a label is rare is no evidence against it
        self._evidence[indices] = (np.minimum(against * logits, against * (logits - self._usual)) * known).max(1)
        wrong = {int(indices[row]): np.flatnonzero(said[row]).tolist() for row in np.flatnonzero(~self.right[indices])}
        found, order = {**self._said_of_worst, **wrong}, self._evidence if self.is_cross_validated else self.confidence
        self._said_of_worst = {i: found[i] for i in sorted(found, key=lambda i: (-order[i], i))[: self.listed]}

    def measure(self, metric: str, indices: np.ndarray) -> Measure:
        if metric == EXACT_MATCH.key:
            return Measure.mean_of(self.right[indices])
        rankings = list(filter(None, self.rankings(indices)))

        def mean_precision(times: np.ndarray) -> float:
            found = mean_of_known([ranking.precision(times) for ranking in rankings])
            return math.nan if found is None else found

        stakes = np.zeros(len(indices))
        for ranking in rankings:
            stakes[ranking.positive_samples] += 1 / len(ranking.positives) / len(rankings)
        return Measure(mean_precision, len(indices), stakes=stakes)

    def of_part(self, indices: np.ndarray, metrics: Sequence[Metric]) -> dict[str, Any]:
        """Where all the samples have the same labels there is nothing to rank, and any model would have a mAP of 1."""
        if (self.targets.numbers[indices] == self.targets.numbers[indices[0]]).all():
            return {**super().of_part(indices, [one for one in metrics if one != MAP]), MAP.key: None}
        return super().of_part(indices, metrics)

    def cells(self, index: int) -> dict[str, str | float]:
        (said, odds), fields = self._answers[index], self.targets.batch(np.array([index]))
        truth = np.where(fields.get("label_weight", 1) > 0, fields["label"], np.nan)[0]
        return {
            "predicted": "|".join(self.names[at] for at in np.flatnonzero(said)),
            **named_cells("true", self.names, truth),
            **named_cells("predicted", self.names, said.astype(int)),
            **named_cells("probability of", self.names, np.exp(-np.logaddexp(0, -odds.astype(float)))),
        }

    def details(self) -> dict[str, Any]:
        totals = self.totals()
        recalls = shares(self.hits, totals)
        specificities = shares(self._known - totals - (self.said - self.hits), self._known - totals)
        balanced = [(a + b) / 2 for a, b in zip(recalls, specificities) if a is not None and b is not None]
        precisions = [ranking and ranking.precision() for ranking in self.rankings(np.flatnonzero(self.read))]
        return {
            # Its interval ranks every label a hundred times, which only the few samples of a fit can afford.
            **(self.with_interval(MAP) if self.is_cross_validated else {MAP.key: mean_of_known(precisions)}),
            **self.with_interval(EXACT_MATCH),
            "balanced_accuracy": mean_of_known(balanced),
            **self.shared_details(average_precision=precisions),
            "mistakes": [
                self.mistake(index, "|".join(self.names[c] for c in said), probability=float(self.confidence[index]))
                for index, said in self._said_of_worst.items()
            ],
        }

    def suspects(self, details: Mapping[str, Any]) -> list[dict[str, Any]]:
        """A sample has a chance to look wrong in each of its labels, so twice the odds are asked for."""
        least = least_evidence(2 * details.get("auc_interval", [0])[0] - 1) + math.log(2)
        return [one for one in details["mistakes"] if self._evidence[one["index"]] >= least]


class LabelsTask(Classification[LabelSets]):
    name = "labels"
    targets = LabelSets
    method = MultiLabelClassifier
    scorer = LabelsScores
    metrics = (EXACT_MATCH, MAP, BALANCED_ACCURACY, MACRO_F1, AUC)
    compared_by = (MAP.key, EXACT_MATCH.key)
    class_metrics = (Metric("average_precision", "average precision"), *Classification.class_metrics)
    unused_settings = ("temperature",)
    loss_title = "binary cross-entropy"

    def calibrated(
        self, spec: ModelSpec, outputs: Tensor, held: LabelSets, train: LabelSets, is_balanced: bool
    ) -> ModelSpec:
        truth, known = aimed_at(self.aim(held, spec), np.arange(len(outputs)))
        return with_calibration(spec, logistic(outputs, truth, known, is_shifted=is_balanced))

    def chance_loss(self, train: LabelSets, smoothing: float, is_balanced: bool) -> float | None:
        shares = train.sizes() / len(train.numbers) * (1 - smoothing) + smoothing / max(2, len(train.names))
        return None if is_balanced else float((entropy(shares) + entropy(1 - shares)).mean())

    def calibration(self, outputs: Tensor, aim: Aim, targets: LabelSets, rows: np.ndarray) -> Calibration:
        return platt(outputs, *aimed_at(aim, rows))

    def explained(self, raw: Tensor) -> Tensor:
        """The chosen labels, or else the likeliest."""
        return ((raw > 0) | (raw == raw.max())).float()

    def named_outputs(self, raw: Tensor, shift: Sequence[float] = ()) -> dict[str, Tensor]:
        return {"labels": raw > 0, PROBABILITY: _all_right(raw, shift), PROBABILITIES: shifted(raw, shift).sigmoid()}
