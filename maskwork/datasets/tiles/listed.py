"""The tiles that evaluation sees of each sample: all that cover it, less the empty glass of slides."""

from __future__ import annotations

import contextlib

import numpy as np

from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.base import Source
from maskwork.datasets.tiles.glass import report_glass
from maskwork.datasets.transforms.views import EvaluationViews, View
from maskwork.geometry import Size


class Tiles:
    """A file that cannot be read counts as one pixel."""

    def __init__(self, source: Source, views: EvaluationViews, quiet: bool = False) -> None:
        self._views, self._sizes, self.counts = views, np.ones((len(source), 2), int), np.ones(len(source), int)
        self._tissue, skipped = {}, 0
        for index in range(len(source)):
            with contextlib.suppress(BadFile):
                item = source.open(index)
                self._sizes[index] = size = item.height, item.width
                self.counts[index] = len(grid := views.grid(size))
                if (numbers := source.tissue(index, grid)) is not None:
                    self._tissue[index], self.counts[index] = numbers, len(numbers)
                    skipped += len(grid) - len(numbers)
        if not quiet:
            report_glass(self.counts.sum(), skipped)

    def size_of(self, index: int) -> Size:
        return tuple(self._sizes[index].tolist())

    def number(self, index: int, nth: int) -> int:
        """In the sample's grid."""
        return int(self._tissue[index][nth]) if index in self._tissue else nth

    def view(self, index: int, nth: int) -> View:
        return self._views.for_size(self.size_of(index), self.number(index, nth))
