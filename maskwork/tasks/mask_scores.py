"""IoU and Dice at the masks' own size, from counts of pixels for each image and class."""

from __future__ import annotations

import heapq
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor

from maskwork.core.measure.intervals import Measure
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.base import Source
from maskwork.datasets.tiles.canvas import Canvas
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import IGNORED, Shape
from maskwork.tasks.display import Metric
from maskwork.tasks.scorer import GROSS, Scorer, named_cells, usual_error
from maskwork.wording import abbreviate

MEAN_IOU = Metric("mean_iou", "mean IoU")
MEAN_DICE = Metric("mean_dice", "mean Dice")
PIXEL_ACCURACY = Metric("pixel_accuracy", "pixel accuracy")
_WORST, _BEST = 12, 6
_DRAWN_SIDE = 384
_AT_STAKE = 0.6  # of an image's part in a score. Unlike a class, a mask is seldom all wrong


def canvas_for(spec: ModelSpec, size: tuple[int, int], source: Source, index: int) -> Canvas:
    views = EvaluationViews(Shape(*spec.encoder.input_size, 0, 1), whole=True, zoom=spec.encoder.zoom)
    return Canvas(views, size, source.tissue(index, views.grid(size)))


def _per_class(metric: str, counts: np.ndarray) -> np.ndarray:
    """From `[..., 3, classes]`: the right, true and predicted pixels. NaN for a class that is in neither."""
    right, true, predicted = np.moveaxis(counts, -2, 0)
    with np.errstate(invalid="ignore"):
        return right / (true + predicted - right) if metric == MEAN_IOU.key else 2 * right / (true + predicted)


def _score(metric: str, counts: np.ndarray) -> float:
    if not counts[1].any():
        return float("nan")
    return counts[0].sum() / counts[1].sum() if metric == PIXEL_ACCURACY.key else np.nanmean(_per_class(metric, counts))


class _Image:
    """One whose views are coming in."""

    def __init__(self, index: int, source: Source, spec: ModelSpec) -> None:
        self.index, self._mask, self._classes = index, source.open_mask(index), len(spec.outputs)
        size = self._mask.height, self._mask.width
        self.canvas, self.counts = canvas_for(spec, size, source, index), np.zeros((3, self._classes), np.int64)
        self.on_glass = np.zeros(self._classes, np.int64)  # the pixels of each class that no tile covers
        small = [max(1, side * _DRAWN_SIDE // max(size)) for side in size]
        self._rows, self._columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(size, small))
        self.drawn = np.zeros((2, *small), np.uint8)  # the true and the predicted classes

    def add(self, outputs: Tensor) -> None:
        for top, predicted in self.canvas.classes(outputs):
            truth = self._mask.crop(Box(top, 0, *predicted.shape), predicted.shape)[:, :, 0]
            if (is_glass := predicted == IGNORED).any():
                self.on_glass += np.bincount(truth[is_glass], None, self._classes)[: self._classes]
                truth = np.where(is_glass, IGNORED, truth)
            cells = np.bincount((truth.astype(np.int32) * self._classes + predicted).ravel(), None, self._classes**2)
            cells = cells[: self._classes**2].reshape(self._classes, -1)  # without the ignored pixels
            self.counts += np.stack([cells.diagonal(), cells.sum(1), cells.sum(0)])
            is_here = (top <= self._rows) & (self._rows < top + len(truth))
            places = np.ix_(self._rows[is_here] - top, self._columns)
            self.drawn[:, is_here] = truth[places], predicted[places]


class MaskScores(Scorer):
    """The views of an image come one after another. A class's pixels are summed over all images, as in scikit-learn."""

    pictured = _WORST

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        super().__init__(source, spec)
        assert len(spec.outputs) <= IGNORED
        self._counts = np.zeros((len(source), 3, len(spec.outputs)))
        self._on_glass = np.zeros(len(spec.outputs), np.int64)
        self._own = np.full(len(source), np.nan)  # each image's mean IoU
        self._image: _Image | None = None
        self._drawn: dict[int, np.ndarray] = {}

    def add(self, indices: np.ndarray, outputs: Tensor) -> None:
        self.is_finite &= bool(outputs.isfinite().all())
        self.take_in(indices, outputs)

    def take_in(self, indices: np.ndarray, outputs: Tensor) -> None:
        """An image is scored only once all its views have come."""
        for index, output in zip(indices.tolist(), outputs):
            if self._image is None or self._image.index != index:
                self._image = _Image(index, self.source, self.spec)
            self._image.add(output)
            if self._image.canvas.is_complete:
                self.read[index], self._counts[index] = True, self._image.counts
                self._on_glass += self._image.on_glass
                self._own[index] = _score(MEAN_IOU.key, self._image.counts)
                self._drawn[index], self._image = self._image.drawn, None
                worst = heapq.nsmallest(_WORST, self._drawn, self._rank)
                self._drawn = {at: self._drawn[at] for at in worst + heapq.nlargest(_BEST, self._drawn, self._rank)}

    def _rank(self, index: int) -> tuple[float, int]:
        return self._own[index], index

    def outlines(self, index: int) -> Sequence[np.ndarray]:
        return list(self._drawn.get(index, ()))

    def measure(self, metric: str, indices: np.ndarray, classes: slice = slice(None)) -> Measure:
        counts = self._counts[indices][:, :, classes]
        either = counts[:, 1] + counts[:, 2] - counts[:, 0]
        either = either[:, either.any(0)]
        shares = _AT_STAKE * either / either.sum(0) / either.shape[1]
        if either.shape[1] > 1:  # even an image that is all wrong leaves most of the background right
            shares[:, either.sum(0).argmax()] = 0
        return Measure(
            lambda times: float(_score(metric, np.tensordot(times, counts, 1))), len(indices), stakes=shares.sum(1)
        )

    def cells(self, index: int) -> dict[str, str | float]:
        found: dict[str, str | float] = {}
        for metric in (MEAN_IOU, MEAN_DICE, PIXEL_ACCURACY):
            found[metric.key] = "" if np.isnan(score := _score(metric.key, self._counts[index])) else float(score)
        for kind, pixels in zip(("right", "true", "predicted"), self._counts[index].astype(np.int64)):
            found.update(named_cells(f"{kind} pixels of", self.spec.outputs, pixels))
        return found

    def details(self) -> dict[str, Any]:
        indices, total = np.flatnonzero(self.read), self._counts.sum(0)
        order = sorted(indices.tolist(), key=self._rank)
        best = order[max((len(order) + 1) // 2, len(order) - _BEST) :][::-1]
        groups = self.groups_of_classes(*self._counts[:, 1].nonzero())
        commonest = int(total[1].argmax())
        share = float(total[1, commonest] / total[1].sum().clip(1))
        missed = [name for name, true, found in zip(self.spec.outputs, total[1], total[2]) if true and not found]
        return {
            **self.with_interval(MEAN_IOU),
            **self.with_interval(MEAN_DICE),
            PIXEL_ACCURACY.key: self.measure(PIXEL_ACCURACY.key, indices).value,
            "per_class": {name: self._of_class(at, groups[at]) for at, name in enumerate(self.spec.outputs)},
            "baseline": {
                "class": self.spec.outputs[commonest],
                MEAN_IOU.key: share / max(1, int(np.count_nonzero(total[1]))),
                PIXEL_ACCURACY.key: share,
            },
            "mistakes": list(map(self._listed, order[: min(_WORST, (len(order) + 1) // 2)])),
            "best": list(map(self._listed, best)),
            "warnings": [f"The model never predicts {abbreviate(missed)}."] * bool(missed) + self._lost_on_glass(),
        }

    def _lost_on_glass(self) -> list[str]:
        """The commonest class may be that of the glass itself. Any other was marked on what the model never saw."""
        marked = self._on_glass + self._counts[:, 1].sum(0)
        if not np.delete(self._on_glass, marked.argmax()).any():
            return []
        lost = [
            f"{n / total:.2%} of {name!r}" for name, n, total in zip(self.spec.outputs, self._on_glass, marked) if n
        ]
        return [f"Not scored, since they were skipped as empty glass: {abbreviate(lost)}. --glass keep scores them."]

    def suspects(self, details: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Images with far more wrong pixels than the others, and at least half as many as a usual mask marks.

        Only a model that finds most of what is marked can speak against a mask.
        """
        indices, total = np.flatnonzero(self.read), self._counts.sum(0)
        is_marked = np.arange(total.shape[1]) != total[1].argmax()
        right, true, predicted = total[:, is_marked].sum(1)
        if right <= (true + predicted - right) / 2:
            return []
        counts = self._counts[indices]
        pixels = counts[:, 1].sum(1).clip(1)
        wrong, marked = (counts[:, 1] - counts[:, 0]).sum(1) / pixels, counts[:, 1, is_marked].sum(1) / pixels
        is_gross = wrong > max(GROSS * usual_error(wrong), np.median(marked[marked > 0]) / 2)
        return list(map(self._listed, sorted(indices[is_gross].tolist(), key=self._rank)))

    def _listed(self, index: int) -> dict[str, Any]:
        return self.mistake(index, f"mean IoU {self._own[index]:.1%}", mean_iou=float(self._own[index]))

    def _of_class(self, at: int, groups: Mapping[str, int]) -> dict[str, Any]:
        true, indices = self._counts[:, 1], np.flatnonzero(self.read)
        found: dict[str, Any] = {"count": int((true[:, at] > 0).sum()), **groups}
        found["share"] = float(true[:, at].sum() / true.sum())
        for key, metric in (("iou", MEAN_IOU), ("dice", MEAN_DICE)):
            value = float(_per_class(metric.key, self._counts.sum(0))[at])
            found[key], found[f"{key}_interval"] = None if np.isnan(value) else value, None
            if found["count"]:
                found.update(
                    self.entries(metric._replace(key=key), self.measure(metric.key, indices, slice(at, at + 1)))
                )
        return found
