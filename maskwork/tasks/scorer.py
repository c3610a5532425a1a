"""Taking in a model's outputs for a labelled source, and measuring them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor

from maskwork.core.measure.intervals import Measure, for_folds, score_interval
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.columns import Column, in_class_order
from maskwork.tasks.display import Metric
from maskwork.wording import abbreviate, pluralise

MISTAKES = 24  # the worst, which a result lists
GROSS = 4  # times the `usual_error`: more than noise gives
_FEW_GROUPS = 10


class Scorer(ABC):
    """Outputs come in any order, and those of an unreadable sample never come."""

    pictured = MISTAKES  # how many of the worst samples a report shows

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        self.source, self.spec, self.read = source, spec, np.zeros(len(source), bool)
        self.is_finite = True
        self.is_cross_validated = False  # whether these are training samples, each predicted by a head that lacked it
        self.listed = MISTAKES
        self.plain: Scorer | None = None  # of the same heads without a threshold, whose errors are no evidence

    def add(self, indices: np.ndarray, outputs: Tensor) -> None:
        self.read[indices] = True
        self.is_finite &= bool(outputs.isfinite().all())
        self.take_in(indices, outputs)

    @property
    def usual(self) -> np.ndarray:
        """The samples that were read, and that by their labels should be like the training samples."""
        return self.read

    @abstractmethod
    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None: ...

    @abstractmethod
    def measure(self, metric: str, indices: np.ndarray) -> Measure:
        """One of the task's `compared_by`, on those samples."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The metrics by their keys, with `mistakes`, `warnings`, and whatever the task's tables show."""

    def suspects(self, details: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The mistakes that are evidence of a wrong label, and not only of a weak model. The surest come first."""
        return []

    def cells(self, index: int) -> dict[str, str | float]:
        """A cross-validated sample's columns in folds.csv, from which the metrics can be computed again."""
        return {}

    def result(self) -> dict[str, Any]:
        result = {
            "target": self.spec.target,
            "count": int(self.read.sum()),
            "mistakes": [],
            "warnings": [],
            **self.details(),
        }
        if self.is_cross_validated:
            judge, details = (self.plain, self.plain.details()) if self.plain else (self, result)
            result["suspects"] = judge.suspects(details) if self.is_finite else []
        if not self.is_finite:
            result["warnings"].insert(0, "Some of the model's outputs are not finite.")
        if self.source.groups is not None:
            result["groups"] = count = len(np.unique(self.source.groups[self.read]))
            if count < _FEW_GROUPS:
                cure = (
                    "Label samples of more"
                    if self.is_cross_validated
                    else "Hold out more, as with --validation_share 0.3"
                )
                result["warnings"].append(f"The score rests on only {count} of the groups. {cure}.")
            if few := [
                f"{name!r} ({own['count']:,} samples from {pluralise(own['groups'], 'group')})"
                for name, own in result.get("per_class", {}).items()
                if own["groups"] < min(_FEW_GROUPS, count, own["count"] / 2)
            ]:
                result["warnings"].append(f"Few groups stand behind the score of {abbreviate(few)}.")
        return result

    def with_interval(self, metric: Metric) -> dict[str, Any]:
        """A metric's entries in the result."""
        return self.entries(metric, self.measure(metric.key, np.flatnonzero(self.read)))

    def by_value(self, cells: Column, metrics: Sequence[Metric]) -> dict[str, dict[str, Any]]:
        """The scores for each value that the samples have in those `cells`."""
        indices = np.flatnonzero(self.read)
        cells = cells.take(indices)
        parts = np.split(indices[np.argsort(cells.codes, kind="stable")], cells.counts().cumsum()[:-1])
        found = {value: self.of_part(part, metrics) for value, part in zip(cells.values, parts)}
        return {value: found[value] for value in [*in_class_order(found), ""] if value in found}

    def of_part(self, indices: np.ndarray, metrics: Sequence[Metric]) -> dict[str, Any]:
        """The intervals of a part that lies in one group are for that group alone, so its samples count singly."""
        found: dict[str, Any] = self.counts(indices)
        for metric in metrics:
            found.update(self.entries(metric, self.measure(metric.key, indices), indices, found.get("groups") == 1))
        return found

    def counts(self, indices: np.ndarray) -> dict[str, int]:
        groups = self.source.groups
        return {"count": len(indices), **({} if groups is None else {"groups": len(np.unique(groups[indices]))})}

    def entries(
        self, metric: Metric, measure: Measure, part: np.ndarray | None = None, singly: bool = False
    ) -> dict[str, Any]:
        """From its `measure` on all the samples that were read, or on a `part` of them."""
        if not np.isfinite(value := measure.value):
            return {metric.key: None}
        groups, rows = None if singly else self.source.groups, self.read if part is None else part
        interval = score_interval(measure, None if groups is None else groups[rows])
        interval = for_folds(value, interval) if self.is_cross_validated else interval
        return {metric.key: value, f"{metric.key}_interval": metric.within_bounds(interval)}

    def groups_of_classes(self, samples: np.ndarray, classes: np.ndarray) -> list[dict[str, int]]:
        """For `per_class`, from a pair of a sample and a class, for each class that each scored sample has."""
        if self.source.groups is None:
            return [{} for _ in self.spec.outputs]
        pairs = np.unique(self.source.groups[samples].astype(np.int64) * len(self.spec.outputs) + classes)
        return [
            {"groups": n} for n in np.bincount(pairs % len(self.spec.outputs), None, len(self.spec.outputs)).tolist()
        ]

    def outlines(self, index: int) -> Sequence[np.ndarray]:
        """Small maps of class numbers to draw over a sample that the result lists."""
        return ()

    def mistake(self, index: int, predicted: str, **more: Any) -> dict[str, Any]:
        label = self.source.targets.text(index)
        return {"index": index, "path": self.source.name(index), "label": label, "predicted": predicted, **more}


def named_cells(title: str, names: Sequence[str], values: np.ndarray) -> dict[str, str | float]:
    """A column for each name. NaN leaves its cell empty."""
    return {f"{title} {name}": "" if math.isnan(value) else value for name, value in zip(names, values.tolist())}


def usual_error(errors: np.ndarray) -> float:
    """One that a tenth of them exceed, so that a few gross ones have no say."""
    return float(np.sort(errors)[(len(errors) - 1) * 9 // 10])


def mean_of_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
