"""Overlapping tiles of one shape that cover an image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from maskwork.datasets.decode.base import Box
from maskwork.geometry import Size

OVERLAP = 4  # neighbours share a tile's side divided by this, or more


@dataclass(frozen=True)
class Axis:
    """Tiles are evenly spaced from one end to the other."""

    length: int
    side: int  # at most the length
    overlaps: bool = True  # or else there are only as many as cover it

    def __len__(self) -> int:
        shared = self.side // OVERLAP if self.overlaps else 0
        return max(1, -(-(self.length - shared) // (self.side - shared)))

    def start(self, number: int) -> int:
        return number * (self.length - self.side) // max(1, len(self) - 1)

    def weights(self) -> np.ndarray:
        """`[tiles, side]`. Each fades out towards its edges, and at every pixel they add up to 1."""
        ramp = np.minimum(np.arange(self.side) + 0.5, self.side - 0.5 - np.arange(self.side))
        ramp = ramp.clip(max=max(1, self.side // OVERLAP))
        places = np.array([self.start(number) for number in range(len(self))])[:, None] + np.arange(self.side)
        return (ramp / np.bincount(places.ravel(), np.tile(ramp, len(self)))[places]).astype(np.float32)


class TileGrid:
    """Tiles are numbered row by row."""

    def __init__(self, image: Size, tile: Size, overlaps: bool = True) -> None:
        self.rows, self.columns = (Axis(length, min(length, side), overlaps) for length, side in zip(image, tile))

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns)

    def box(self, number: int) -> Box:
        row, column = divmod(number, len(self.columns))
        return Box(self.rows.start(row), self.columns.start(column), self.rows.side, self.columns.side)
