"""Taking in a model's outputs for a labelled source, and measuring them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Sequence

import numpy as np
from torch import Tensor

from maskwork.core.measure.intervals import Measure, score_interval
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.sources.base import Source
from maskwork.tasks.display import Metric

MISTAKES = 24  # the worst, which a result lists
_FEW_GROUPS = 10


class Scorer(ABC):
    """Outputs come in any order, and those of an unreadable sample never come."""

    pictured = MISTAKES  # how many of the worst samples a report shows

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        self.source, self.spec, self.read = source, spec, np.zeros(len(source), bool)
        self.is_finite = True
        self.is_cross_validated = False  # whether these are training samples, each predicted by a head that lacked it
        self.listed = MISTAKES

    def add(self, indices: np.ndarray, outputs: Tensor) -> None:
        self.read[indices] = True
        self.is_finite &= bool(outputs.isfinite().all())
        self.take_in(indices, outputs)

    @abstractmethod
    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None: ...

    @abstractmethod
    def measure(self, metric: str, indices: np.ndarray) -> Measure:
        """One of the task's `compared_by`, on those samples."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The metrics by their keys, with `mistakes`, `warnings`, and whatever the task's tables show."""

    def result(self) -> dict[str, Any]:
        result = {
            "target": self.spec.target,
            "count": int(self.read.sum()),
            "mistakes": [],
            "warnings": [],
            **self.details(),
        }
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
        return result

    def with_interval(self, metric: Metric) -> dict[str, Any]:
        """A metric's entries in the result."""
        indices, groups = np.flatnonzero(self.read), self.source.groups
        measure = self.measure(metric.key, indices)
        if not np.isfinite(measure.value):
            return {metric.key: None}
        interval = score_interval(measure, None if groups is None else groups[indices])
        return {metric.key: measure.value, f"{metric.key}_interval": metric.within_bounds(interval)}

    def outlines(self, index: int) -> Sequence[np.ndarray]:
        """Small maps of class numbers to draw over a sample that the result lists."""
        return ()

    def mistake(self, index: int, predicted: str, **more: Any) -> dict[str, Any]:
        label = self.source.targets.text(index)
        return {"index": index, "path": self.source.name(index), "label": label, "predicted": predicted, **more}


def mean_of_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
