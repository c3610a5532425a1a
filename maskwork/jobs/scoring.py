"""How good a classifier is. Its outputs are taken in as they come, so memory follows samples plus classes."""

from __future__ import annotations

import logging
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.core.measure.intervals import wilson
from maskwork.core.measure.ranking import area_under_roc, average_precision
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source
from maskwork.errors import some
from maskwork.figures import FIGURE_NAMES
from maskwork.jobs.inference import Part

log = logging.getLogger(__name__)

FIGURES = (*FIGURE_NAMES, "count")
MAX_DENSE_CLASSES = 19_999
_MISTAKES = 24
_KEPT_SCORES = 2**24
_UNEVEN = 3  # the commonest class over the rarest


class Scores:
    """Each sample's scores for its own classes are kept. Those for all other classes, which AUC and mAP need, are
    kept for as many samples as fit, drawn at random.
    """

    def __init__(self, source: Source, parts: Iterable[Part]) -> None:
        self.source, count, classes = source, len(source), len(source.classes)
        self.read, self.right, self._in_top5 = (np.zeros(count, bool) for _ in range(3))
        self._likeliest, self._confidence = np.zeros(count, np.int64), np.zeros(count, np.float32)
        self._said, self._hits = np.zeros(classes, np.int64), np.zeros(classes, np.int64)
        self._samples, self._classes = source.class_pairs(np.arange(count))
        self._own = np.zeros(len(self._samples), np.float32)
        self.kept = np.sort(Draws("kept scores").permutation(count)[0][: max(1, _KEPT_SCORES // classes)])
        self.kept_scores = np.zeros((len(self.kept), classes), np.float32)
        self._mistaken: dict[int, list[int]] = {}  # with several labels: what was said of the worst mistakes
        for part in parts:
            indices, logits = part.means()
            self._add(indices.numpy(), logits)

    def _add(self, indices: np.ndarray, logits: Tensor) -> None:
        rows, classes = self.source.class_pairs(indices)
        scores = (logits if self.source.tags else logits.double().log_softmax(1).float()).numpy()
        within_sample = np.arange(len(rows)) - rows.searchsorted(rows)
        self._own[self._samples.searchsorted(indices)[rows] + within_sample] = scores[rows, classes]
        is_kept = np.isin(indices, self.kept)
        self.kept_scores[self.kept.searchsorted(indices[is_kept])] = scores[is_kept]
        self.read[indices] = True
        if self.source.tags:
            said, truth = scores > 0, self.source.targets(indices) > 0
            self._said += said.sum(0)
            self._hits += (said & truth).sum(0)
            self.right[indices] = (said == truth).all(1)
            self._confidence[indices] = set_probability(logits).numpy()
            self._mistaken.update(
                {int(indices[row]): np.flatnonzero(said[row]).tolist() for row in np.flatnonzero(~self.right[indices])}
            )
            worst = sorted(self._mistaken, key=lambda index: (-self._confidence[index], index))[:_MISTAKES]
            self._mistaken = {index: self._mistaken[index] for index in worst}
        else:
            self._confidence[indices], self._likeliest[indices] = (found.numpy() for found in logits.softmax(1).max(1))
            self.right[indices] = right = self._likeliest[indices] == classes
            self._in_top5[indices] = (logits.topk(min(5, logits.shape[1])).indices.numpy() == classes[:, None]).any(1)
            np.add.at(self._said, self._likeliest[indices], 1)
            np.add.at(self._hits, classes[right], 1)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._confidence).all())

    def result(self) -> dict[str, Any]:
        names, count, right = self.source.classes, int(self.read.sum()), int(self.right.sum())
        totals = np.bincount(self._classes[self.read[self._samples]], minlength=len(names))
        recalls, precisions = _shares(self._hits, totals), _shares(self._hits, self._said)
        areas, average_precisions = zip(*self._rankings(totals, count))
        if self.source.tags:
            specificities = _shares(count - totals - (self._said - self._hits), count - totals)
            balanced = [(a + b) / 2 for a, b in zip(recalls, specificities) if a is not None and b is not None]
            first = {
                "map": _mean(average_precisions),
                "exact_match": right / count,
                "exact_match_interval": list(wilson(right, count)),
            }
            columns = {"recall": recalls, "precision": precisions, "average_precision": average_precisions}
            last = {}
        else:
            first = {
                "top1": right / count,
                "top1_interval": list(wilson(right, count)),
                "top5": int(self._in_top5.sum()) / count,
            }
            columns = {"top1": recalls, "precision": precisions}
            pairs, sizes = np.unique(
                np.stack([self._classes, self._likeliest])[:, self.read], axis=1, return_counts=True
            )
            last = {"confusion_cells": np.vstack([pairs, sizes]).T.tolist()}
        result = {
            **first,
            "balanced_accuracy": _mean(balanced if self.source.tags else recalls),
            "macro_f1": _mean(_shares(2 * self._hits, totals + self._said)),
            "auc": _mean(areas),
            "count": count,
            "classes": list(names),
            "per_class": {
                name: {"count": int(totals[c]), **{title: values[c] for title, values in columns.items()}}
                for c, name in enumerate(names)
            },
            **last,
            "mistakes": self._mistakes(),
        }
        return {**result, "warnings": self._warnings(result, totals)}

    def _rankings(self, totals: np.ndarray, count: int) -> Iterator[tuple[float | None, float | None]]:
        """Each class's area under the ROC curve, and its average precision."""
        is_read = self.read[self._samples]
        samples, classes, own = self._samples[is_read], self._classes[is_read], self._own[is_read]
        order, ends = np.lexsort([own, classes]), totals.cumsum()
        others = self.read.copy()
        for number, (total, end) in enumerate(zip(totals.tolist(), ends.tolist())):
            members = order[end - total : end]
            if not (total and self.is_finite):
                yield None, None
                continue
            others[samples[members]] = False
            negatives = np.sort(self.kept_scores[others[self.kept], number])
            others[samples[members]] = True
            precision = average_precision(own[members], negatives, (count - total) / max(1, len(negatives)))
            yield area_under_roc(own[members], negatives) if len(negatives) else None, precision

    def _mistakes(self) -> list[dict[str, Any]]:
        """The most confident ones."""
        wrong, names = np.flatnonzero(self.read & ~self.right), self.source.classes
        return [
            {
                "index": index,
                "path": self.source.name(index),
                "label": "|".join(names[c] for c in self._classes[self._samples == index]),
                "predicted": "|".join(names[c] for c in self._mistaken.get(index, [self._likeliest[index]])),
                "probability": float(self._confidence[index]),
            }
            for index in wrong[np.argsort(-self._confidence[wrong], kind="stable")[:_MISTAKES]].tolist()
        ]

    def _warnings(self, result: dict[str, Any], totals: np.ndarray) -> list[str]:
        names, warnings = self.source.classes, []
        if not self.is_finite:
            warnings.append("Some of the classifier's outputs are not finite.")
        if not self.source.tags and np.count_nonzero(totals) > 1 and self.right.sum() <= totals.max():
            warnings.append(
                f"In top-1 the classifier does no better than always answering the commonest class, "
                f"{names[totals.argmax()]!r}, which scores {totals.max() / result['count']:.1%}."
            )
        if never := [repr(names[c]) for c in np.flatnonzero((totals > 0) & (self._said == 0))]:
            warnings.append(f"The classifier never predicts {some(never)}. For rare classes, train with --balance.")
        return warnings


def set_probability(logits: Tensor) -> Tensor:
    """With several labels: that every one of a sample's decisions is right."""
    return torch.exp(F.logsigmoid(logits.abs()).sum(1))


def _shares(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
    return [part / whole if whole else None for part, whole in zip(parts.tolist(), wholes.tolist())]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def usual_figure(labels: np.ndarray) -> str:
    """Top-1, unless the classes are so uneven that it would hide the rare ones."""
    sizes = np.unique(labels, return_counts=True)[1]
    return "balanced_accuracy" if sizes.max() >= _UNEVEN * sizes.min() else "top1"


def with_dense_confusion(result: dict[str, Any]) -> dict[str, Any]:
    """`confusion[i][j]` counts the samples of class i that were taken for class j."""
    if "confusion_cells" not in result:
        return result
    count = len(result["classes"])
    if count > MAX_DENSE_CLASSES:
        log.info("With %d classes `confusion` is null. `confusion_cells` has its cells that are not zero.", count)
        return {**result, "confusion": None}
    matrix = [[0] * count for _ in range(count)]
    for label, predicted, samples in result["confusion_cells"]:
        matrix[label][predicted] = samples
    return {**result, "confusion": matrix}
