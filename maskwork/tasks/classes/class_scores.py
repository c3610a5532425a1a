"""What the scorers of one label and of several share. Memory follows samples plus classes, and not their product."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
from torch import Tensor

from maskwork.core.measure.intervals import Measure
from maskwork.core.measure.ranking import average_precision, placements, roc_curve
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.tasks.classes.thresholds import ThresholdScores
from maskwork.tasks.display import Metric
from maskwork.tasks.scorer import Scorer, mean_of_known
from maskwork.wording import abbreviate

AUC = Metric("auc", "AUC", is_share=False)
_KEPT_SCORES = 2**24
_CURVES = 8  # of the commonest classes; of two, the rarer one's says all


def shifted(logits: Tensor, shift: Sequence[float]) -> Tensor:
    """From those that decide to those of the probabilities."""
    return logits + logits.new_tensor(shift) if shift else logits


def least_evidence(skill: float) -> float:
    """The log of how many times likelier than its label another answer must be, before the label is in doubt.

    `skill` is the least that the model may have, from 0 for chance to 1. A weak model is often wrong by itself.
    """
    return max(math.log(2), -2 * math.log(skill)) if skill > 0 else math.inf


class ClassScores(Scorer):
    """Each sample's scores for its own classes are kept. Those for all other classes, which AUC and mAP need, are
    kept for as many samples as fit, drawn at random.
    """

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        super().__init__(source, spec)
        assert isinstance(source.targets, (Classes, LabelSets))
        self.targets, self.names, count = source.targets, source.targets.names, len(source)
        self.right, self.confidence = np.zeros(count, bool), np.zeros(count, np.float32)
        self.said, self.hits = np.zeros(len(self.names), np.int64), np.zeros(len(self.names), np.int64)
        self._samples, self._classes = self.targets.pairs(np.arange(count))
        self.own_scores = np.zeros(len(self._samples), np.float32)
        kept = np.sort(Draws("kept scores").permutation(count)[0][: max(1, _KEPT_SCORES // len(self.names))])
        self._kept_scores = np.zeros((len(kept), len(self.names)), np.float32)
        self._kept_at = np.full(count, -1)
        self._kept_at[kept] = np.arange(len(kept))
        self._at_threshold = spec.threshold and ThresholdScores(self, self.targets, spec.threshold)

    def add(self, indices: np.ndarray, outputs: Tensor) -> None:
        super().add(indices, outputs)
        if self._at_threshold:
            self._at_threshold.take_in(indices, outputs.numpy())

    def of_part(self, indices: np.ndarray, metrics: Sequence[Metric]) -> dict[str, Any]:
        found = super().of_part(indices, metrics)
        if self._at_threshold and len(self._at_threshold.titles) == 1:
            found.update(self._at_threshold.rates(0, indices, singly=found.get("groups") == 1))
        return found

    def keep_scores(self, indices: np.ndarray, scores: np.ndarray) -> None:
        """NaN stands for a label that is not known, and so is not ranked."""
        rows, classes, places = self._pairs(indices)
        self.own_scores[places] = scores[rows, classes]
        at = self._kept_at[indices]
        self._kept_scores[at[at >= 0]] = scores[at >= 0]

    def _pairs(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of the targets, with each one's place in `own_scores`."""
        rows, classes = self.targets.pairs(indices)
        return rows, classes, self._samples.searchsorted(indices)[rows] + np.arange(len(rows)) - rows.searchsorted(rows)

    def totals(self) -> np.ndarray:
        return np.bincount(self._classes[self.read[self._samples]], minlength=len(self.names))

    def rankings(self, indices: np.ndarray) -> Iterator[Ranking | None]:
        """For each class, of those samples, which it numbers from 0. None for a class that has none of them."""
        samples, classes, places = self._pairs(indices)
        own, count, at = self.own_scores[places], len(indices), self._kept_at[indices]
        order, totals = np.lexsort([own, classes]), np.bincount(classes, minlength=len(self.names))
        for number, (total, end) in enumerate(zip(totals.tolist(), totals.cumsum().tolist())):
            members = order[end - total : end]
            if not (total and self.is_finite):
                yield None
                continue
            others = at >= 0
            others[samples[members]] = False
            rows = np.flatnonzero(others)
            scores, weight = self._kept_scores[at[rows], number], (count - total) / max(1, len(rows))
            ranked = np.argsort(scores)[: np.count_nonzero(~np.isnan(scores))]
            yield Ranking(own[members], samples[members], scores[ranked], rows[ranked], weight)

    def shared_details(self, **more: list[Any]) -> dict[str, Any]:
        """`more` has further values for each class."""
        totals, curves, is_read = self.totals(), {}, self.read[self._samples]
        groups = self.groups_of_classes(self._samples[is_read], self._classes[is_read])
        area = _MeanArea(int(self.read.sum()))
        columns = {"recall": shares(self.hits, totals), "precision": shares(self.hits, self.said), **more}
        plotted = set(
            np.argsort(-totals, kind="stable")[:_CURVES].tolist()
            if len(totals) != 2 or isinstance(self.targets, LabelSets)
            else [int(totals.argmin())]
        )
        for number, ranking in enumerate(self.rankings(np.flatnonzero(self.read))):
            if ranking and len(ranking.negatives):
                area.add(ranking)
                if number in plotted:
                    curves[self.names[number]] = roc_curve(ranking.positives, ranking.negatives)
        cure = "Label more of their samples." if self.is_cross_validated else "For rare classes, train with --balance."
        never = [repr(self.names[c]) for c in np.flatnonzero((totals > 0) & (self.said == 0))]
        details: dict[str, Any] = {
            "macro_f1": mean_of_known(shares(2 * self.hits, totals + self.said)),
            **self.entries(AUC, area.measure()),
            "roc": curves,
            "classes": list(self.names),
            "per_class": {
                name: {"count": int(totals[c]), **groups[c], **{title: values[c] for title, values in columns.items()}}
                for c, name in enumerate(self.names)
            },
            "warnings": [f"The classifier never predicts {abbreviate(never)}. {cure}"] * bool(never),
        }
        if self._at_threshold:
            details["min_recall"], warnings = self._at_threshold.details()
            details["warnings"] += warnings
        return details


class Ranking(NamedTuple):
    """The sorted scores of a class's own samples and of the others, each with its sample."""

    positives: np.ndarray
    positive_samples: np.ndarray
    negatives: np.ndarray
    negative_samples: np.ndarray
    weight: float  # how many others each negative stands for

    def precision(self, times: np.ndarray | None = None) -> float | None:
        """`times` says how often each sample counts."""
        if times is None:
            return average_precision(self.positives, self.negatives, self.weight)
        positives = self.positives.repeat(times[self.positive_samples])
        negatives = self.negatives.repeat(times[self.negative_samples])
        return average_precision(positives, negatives, self.weight) if len(positives) else None


class _MeanArea:
    """The classes' mean AUC, and how each sample bears on it, as DeLong has it. No class is ranked twice."""

    def __init__(self, samples: int) -> None:
        self._areas: list[float] = []
        self._influences, self._stakes = np.zeros((2, samples))

    def add(self, ranking: Ranking) -> None:
        sides = placements(ranking.positives, ranking.negatives)
        self._areas.append(area := float(sides[0].mean()))
        for samples, own in zip((ranking.positive_samples, ranking.negative_samples), sides):
            self._influences[samples] += (own - area) / max(1, len(own) - 1)
            self._stakes[samples] += 0.5 / len(own)

    def measure(self) -> Measure:
        value = float(np.mean(self._areas)) if self._areas else math.nan
        influences, stakes = (own / max(1, len(self._areas)) for own in (self._influences, self._stakes))
        return Measure(lambda times: value + float(influences @ (times - 1)), len(stakes), stakes=stakes)


def shares(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
    return [part / whole if whole else None for part, whole in zip(parts.tolist(), wholes.tolist())]
