"""`--target anomaly`: whether a sample has anything that good ones lack."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from maskwork.config.schema.tasks import FinetuneConfig
from maskwork.config.schema.values import Settings
from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.ranking import placements, roc_curve
from maskwork.core.methods.anomalies import AnomalyDetector
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.anomalies import NAMES, GoodOrNot
from maskwork.errors import UserError
from maskwork.tasks.base import Result, Task
from maskwork.tasks.classes.class_scores import AUC
from maskwork.tasks.display import Metric, Plot, Table, breakdown
from maskwork.tasks.scorer import Scorer

RECALL = Metric("recall", "recall")
FALSE_ALARMS = Metric("false_alarms", "false alarms", higher_is_better=False)
_FLAGGED = Metric("flagged", "flagged")
_GOALS = {"false_alarms": "flag about {:.1%} of new good samples", "min_recall": "find {:.1%} of the anomalies"}


class AnomalyScores(Scorer):
    def __init__(self, source: Source, spec: ModelSpec) -> None:
        super().__init__(source, spec)
        assert isinstance(source.targets, GoodOrNot)
        self._is_anomaly, self.scores = source.targets.numbers == 1, np.zeros(len(source), np.float32)
        self.thresholds = np.ones(len(source), np.float32)  # in a cross-validation, each fold has its own

    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None:
        self.scores[indices] = outputs[:, 0].numpy()

    @property
    def usual(self) -> np.ndarray:
        return self.read & ~self._is_anomaly

    @property
    def _is_flagged(self) -> np.ndarray:
        return ~(self.scores <= self.thresholds)

    def measure(self, metric: str, indices: np.ndarray) -> Measure:
        """It is NaN without the kinds of sample that it needs."""
        is_anomaly, scores, is_flagged = self._is_anomaly[indices], self.scores[indices], self._is_flagged[indices]
        sides = {AUC.key: [is_anomaly, ~is_anomaly], RECALL.key: [is_anomaly], FALSE_ALARMS.key: [~is_anomaly]}[metric]

        def of(times: np.ndarray) -> float:
            if not all(times[side].any() for side in sides):
                return math.nan
            if metric == AUC.key:
                return float(placements(*(np.sort(scores[side].repeat(times[side])) for side in sides))[0].mean())
            return float(np.average(is_flagged[sides[0]], weights=times[sides[0]]))

        return Measure(of, len(indices), stakes=np.mean([side / max(1, side.sum()) for side in sides], axis=0))

    def cells(self, index: int) -> dict[str, str | float]:
        score, threshold = float(self.scores[index]), float(self.thresholds[index])
        return {"predicted": NAMES[not score <= threshold], "score": score, "threshold": threshold}

    def details(self) -> dict[str, Any]:
        sides = [self.read & (self._is_anomaly == bool(number)) for number in range(2)]
        rows = np.flatnonzero(self.read)
        groups = self.groups_of_classes(rows, self._is_anomaly[rows].astype(np.int64))
        good, anomalies = (np.sort(self.scores[side]) for side in sides)
        wrong = np.flatnonzero(self.read & (self._is_flagged != self._is_anomaly))
        wrong = wrong[np.argsort(-abs(np.log(self.scores[wrong].clip(min=1e-9))), kind="stable")[: self.listed]]
        return {
            **self.with_interval(AUC),
            **self.with_interval(RECALL),
            **self.with_interval(FALSE_ALARMS),
            "threshold": dict(self.spec.target_facts),
            "per_class": {
                name: {"count": int(side.sum()), **own, "flagged": float(self._is_flagged[side].mean())}
                for name, side, own in zip(NAMES, sides, groups)
                if side.any()
            },
            "roc": {NAMES[1]: roc_curve(anomalies, good)} if len(good) and len(anomalies) else {},
            "mistakes": [
                self.mistake(index, f"{NAMES[int(self._is_flagged[index])]} (score {self.scores[index]:.2f})")
                for index in wrong.tolist()
            ],
        }


class AnomalyTask(Task[GoodOrNot]):
    name = "anomaly"
    noun = "anomaly detector"
    targets = GoodOrNot
    method = AnomalyDetector
    scorer = AnomalyScores
    metrics = (AUC, RECALL, FALSE_ALARMS)
    compared_by = (AUC.key, RECALL.key, FALSE_ALARMS.key)
    summarised = ("threshold",)
    raw_output = "score"
    takes_video = False
    has_threshold = True
    has_heat_maps = True
    heat_range = (0.7, 1.15)

    def check_settings(self, settings: Settings) -> None:
        if isinstance(settings, FinetuneConfig):
            raise UserError("An anomaly detector is not trained by steps. Run `maskwork fit --target anomaly`.")
        for name in ("frames", "unlabelled", "generated_data", "positive"):
            if getattr(settings, name, None):
                raise UserError(f"--target anomaly learns from good images, and takes no --{name}. Leave it out.")

    def usual_metric(self, targets: GoodOrNot) -> str:
        good, anomalies = targets.sizes()
        return AUC.key if good and anomalies else RECALL.key if anomalies else FALSE_ALARMS.key

    def headline(self, result: Result) -> str:
        aim = result.get("threshold", {})
        lines = [f"The threshold is set to {goal.format(aim[key])}." for key, goal in _GOALS.items() if key in aim]
        return "\n".join([super().headline(result), *lines])

    def tables(self, result: Result) -> list[Table]:
        return [breakdown("Labels", ["label", "count"], result["per_class"], [_FLAGGED])]

    def plots(self, result: Result) -> list[Plot]:
        return [Plot("ROC curve", "false alarms", "recall", result["roc"], joined=True)]

    def named_outputs(self, raw: Tensor) -> dict[str, Tensor]:
        return {"class": (~(raw[0] <= 1)).long(), "score": raw[0]}
