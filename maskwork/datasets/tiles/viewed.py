"""Fixed views of samples, as samples of their own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from maskwork.datasets.decode.base import Box, Picture
from maskwork.datasets.decode.resize_floats import resize_levels
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Subset
from maskwork.datasets.tiles.listed import Tiles
from maskwork.datasets.transforms.views import EvaluationViews, View
from maskwork.geometry import Size


@dataclass
class _Seen:
    picture: Picture
    view: View
    height: int
    width: int

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return resize_levels(box.of(self.view.of(self.picture)), size)

    def held(self) -> Picture:
        return replace(self, picture=self.picture.held())


class Viewed(Subset):
    """Those samples of `source`, each in its view."""

    def __init__(self, source: Source, indices: np.ndarray, views: Sequence[View]) -> None:
        super().__init__(source, indices)
        self.views = views

    @classmethod
    def some_tiles(cls, source: Source, views: EvaluationViews, most: int) -> Viewed:
        """A seeded choice among the tiles of all samples."""
        tiles = Tiles(source, views, quiet=True)
        starts = np.append(0, tiles.counts.cumsum())
        chosen = np.sort(Draws("tiles").permutation(int(starts[-1]))[0][:most])
        indices = starts.searchsorted(chosen, "right") - 1
        numbers = (chosen - starts[indices]).tolist()
        return cls(source, indices, list(map(tiles.view, indices.tolist(), numbers)))

    def open(self, index: int) -> Picture:
        view = self.views[index]
        return _Seen(super().open(index), view, *(view.padded or view.size))  # type: ignore[arg-type]

    def identity(self, index: int) -> str | None:
        return (file := super().identity(index)) and f"{file} {self.views[index]}"
