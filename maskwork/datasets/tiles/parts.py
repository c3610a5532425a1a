"""A part of an image or a mask, and a mask at a lower resolution. Neither reads more than it is asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from maskwork.datasets.decode.base import Box, Picture
from maskwork.datasets.decode.mask_images import nearest
from maskwork.geometry import Size

_AT_ONCE = 2048  # pixels a side


class Part:
    def __init__(self, whole: Picture, box: Box) -> None:
        self._whole, self._box, self.height, self.width = whole, box, box.height, box.width
        self.is_by_region = getattr(whole, "is_by_region", False)

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return self._whole.crop(box.within(self._box), size, exact)

    def held(self) -> Picture:
        return Part(self._whole.held(), self._box)


@dataclass
class ReducedMask:
    mask: Picture
    height: int
    width: int

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        sizes = (self.height, self.width), (self.mask.height, self.mask.width)
        pieces = box.cut(max(1, _AT_ONCE * self.width // self.mask.width))
        rows = [np.hstack([self.mask.crop(piece.scaled(*sizes), piece[2:]) for piece in row]) for row in pieces]
        return nearest(np.vstack(rows), size)

    def held(self) -> Picture:
        return replace(self, mask=self.mask.held())
