"""Joining a model's outputs for the views of an image, at the image's own size. Only one band of rows is held."""

from __future__ import annotations

from typing import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import IGNORED, Size

_VALUES_AT_ONCE = 2**22


class Canvas:
    """It takes all the views, or the tiles with those ascending `numbers`."""

    def __init__(self, views: EvaluationViews, size: Size, numbers: np.ndarray | None = None) -> None:
        self._views, self._size, self._grid, self._added = views, size, views.grid(size), 0
        self._numbers, self._rows_given = np.arange(len(self._grid)) if numbers is None else numbers, 0
        self._down, self._across = (torch.from_numpy(axis.weights()) for axis in (self._grid.rows, self._grid.columns))
        self._band: Tensor | None = None

    @property
    def is_complete(self) -> bool:
        return self._added == len(self._numbers)

    @property
    def has_gaps(self) -> bool:
        return len(self._numbers) < len(self._grid)

    def add(self, outputs: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Takes `[C, height, width]` for the next view. Gives the rows that are now complete, each with its first.

        Between tiles that were skipped, values are 0 or rows are missing. At their edges, values fade.
        """
        number = int(self._numbers[self._added])
        view, (row, column) = self._views.for_size(self._size, number), divmod(number, len(self._across))
        outputs, (top, left, height, width) = outputs[:, : view.size[0], : view.size[1]], view.box
        self._added += 1
        step = max(1, _VALUES_AT_ONCE // (len(outputs) * self._size[1]))
        if len(self._grid) == 1:
            for first in range(0, height, step):
                yield first, _resized(outputs, self._size, first, min(height, first + step))
            return
        if self._band is None:
            self._band = torch.zeros(len(outputs), height, self._size[1])
        weights = self._down[row][:, None] * self._across[column]
        self._band[:, :, left : left + width].addcmul_(_resized(outputs, (height, width), 0, height), weights)
        below = self._size[0] if self.is_complete else self._grid.box(int(self._numbers[self._added])).top
        if below > top:
            band, done = self._band, min(height, below - top)
            for first in range(0, done, step):
                yield top + first, band[:, first : min(done, first + step)].clone()
            for plane in band:  # in place, since that of a slide is large
                plane[: height - done], plane[height - done :] = plane[done:].clone(), 0

    def classes(self, logits: Tensor) -> Iterator[tuple[int, np.ndarray]]:
        """As `add`, but gives all rows, as uint8: the likeliest class, or IGNORED where no tile lies."""
        for top, band in self.add(logits):
            if not self.has_gaps:
                yield top, _likeliest(band)
                continue
            yield from self._empty_until(top)
            covered = self._covered(top, band.shape[1])
            classes, columns = np.full(covered.shape, IGNORED, np.uint8), np.flatnonzero(covered.any(0))
            classes[:, columns] = np.where(covered[:, columns], _likeliest(band[:, :, columns]), IGNORED)
            self._rows_given += len(classes)
            yield top, classes
        if self.is_complete and self.has_gaps:
            yield from self._empty_until(self._size[0])

    def _empty_until(self, end: int) -> Iterator[tuple[int, np.ndarray]]:
        step = max(1, _VALUES_AT_ONCE // self._size[1])
        for top in range(self._rows_given, end, step):
            yield top, np.full((min(step, end - top), self._size[1]), IGNORED, np.uint8)
        self._rows_given = end

    def _covered(self, top: int, height: int) -> np.ndarray:
        covered = np.zeros((height, self._size[1]), bool)
        for box in map(self._grid.box, map(int, self._numbers[self._added - 1 :: -1])):
            if box.top + box.height <= top:
                break
            covered[max(0, box.top - top) : box.top + box.height - top, box.left : box.left + box.width] = True
        return covered


def _resized(values: Tensor, size: Size, first: int, end: int) -> Tensor:
    """Some rows of what bilinear resizing gives."""
    height = values.shape[1]
    if values.shape[1:] == size:
        return values[:, first:end]
    places = ((torch.arange(first, end, dtype=torch.float64) + 0.5) * height / size[0] - 0.5).clamp(0, height - 1)
    above = places.long()
    rows = values[:, above].lerp(values[:, (above + 1).clamp(max=height - 1)], (places - above).float()[:, None])
    return F.interpolate(rows[None], (end - first, size[1]), mode="bilinear", align_corners=False)[0]


def _likeliest(logits: Tensor) -> np.ndarray:
    """uint8 `[H, W]`. torch's argmax over the first axis is many times slower than its max."""
    return logits.max(0).indices.to(torch.uint8).numpy()
