"""Joining a model's outputs for the views of an image, at the image's own size. Only one band of rows is held."""

from __future__ import annotations

from typing import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import Size

_VALUES_AT_ONCE = 2**22


class Canvas:
    def __init__(self, views: EvaluationViews, size: Size) -> None:
        self._views, self._size, self._grid, self._added = views, size, views.grid(size), 0
        self._down, self._across = (torch.from_numpy(axis.weights()) for axis in (self._grid.rows, self._grid.columns))
        self._band: Tensor | None = None

    @property
    def is_complete(self) -> bool:
        return self._added == len(self._grid)

    def add(self, outputs: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Takes `[C, height, width]` for the next view. Gives the rows that are now complete, each with its first."""
        view, (row, column) = self._views.for_size(self._size, self._added), divmod(self._added, len(self._across))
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
        if column == len(self._across) - 1:
            band, done = self._band, height if self.is_complete else self._grid.rows.start(row + 1) - top
            self._band = F.pad(band[:, done:], (0, 0, 0, done))
            for first in range(0, done, step):
                yield top + first, band[:, first : min(done, first + step)]


def _resized(values: Tensor, size: Size, first: int, end: int) -> Tensor:
    """Some rows of what bilinear resizing gives."""
    height = values.shape[1]
    if values.shape[1:] == size:
        return values[:, first:end]
    places = ((torch.arange(first, end, dtype=torch.float64) + 0.5) * height / size[0] - 0.5).clamp(0, height - 1)
    above = places.long()
    rows = values[:, above].lerp(values[:, (above + 1).clamp(max=height - 1)], (places - above).float()[:, None])
    return F.interpolate(rows[None], (end - first, size[1]), mode="bilinear", align_corners=False)[0]


def likeliest(logits: Tensor) -> Tensor:
    """uint8 `[H, W]`. torch's argmax over the first axis is many times slower than its max."""
    return logits.max(0).indices.to(torch.uint8)
