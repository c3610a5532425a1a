"""The fast path: decode no more of a JPEG than a crop needs."""

from __future__ import annotations

import contextlib
from typing import Sequence

import numpy as np
import simplejpeg

from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import Box, Picture
from maskwork.datasets.decode.jpeg.cut import MIN_WIDTH, cut_jpeg
from maskwork.datasets.decode.jpeg.header import FLIP_COLUMNS, FLIP_ROWS, TRANSPOSE, JpegHeader
from maskwork.datasets.decode.pillow import decode_image, upright
from maskwork.datasets.decode.resize import resize
from maskwork.geometry import Size

# The decoder offers every eighth, but only these have vectorised code: 7/8 takes longer than the full size.
_REDUCTIONS = (8, 4, 2)
# Reduced pixels kept per output pixel. With fewer, the decoder's blur and the rounding of the box to whole pixels show.
_HEADROOM = 1.5


class JpegPicture:
    """Unless a crop is exact, it uses a reduced scale where one is enough."""

    def __init__(self, data: bytes, header: JpegHeader, name: str) -> None:
        self._data = data
        self._header = header
        self._name = name
        self._prepared: tuple[Box, int, np.ndarray] | None = None  # a stored region, its reduction and its pixels
        self.height, self.width = header.height, header.width
        if header.orientation in TRANSPOSE:
            self.height, self.width = self.width, self.height

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        try:
            pixels = upright(
                self._region(self._stored(box), self._reduction(box, size, exact)), self._header.orientation
            )
        except ValueError:  # Pillow reads some files that simplejpeg refuses, and says what is wrong with the rest
            pixels = box.of(np.asarray(decode_image(self._data, self._name)))
        return resize(pixels, size)

    def prepare(self, crops: Sequence[tuple[Box, Size]]) -> None:
        """Decode once what all these crops need, at the scale of the finest. No other crops may follow."""
        reduction, boxes = min(self._reduction(*crop) for crop in crops), [self._stored(box) for box, _ in crops]
        top, left = (min(box[axis] for box in boxes) // reduction * reduction for axis in (0, 1))
        bottom, right = (max(box[axis] + box[axis + 2] for box in boxes) for axis in (0, 1))
        region = Box(top, left, bottom - top, right - left)
        with contextlib.suppress(ValueError):  # each crop then goes through Pillow
            self._prepared = region, reduction, self._decode(region, reduction)

    def _reduction(self, box: Box, size: Size, exact: bool = False) -> int:
        spare = 1 if exact or self._header.width < MIN_WIDTH else min(box.height / size[0], box.width / size[1])
        return next((factor for factor in _REDUCTIONS if factor * _HEADROOM <= spare), 1)

    def _region(self, region: Box, reduction: int) -> np.ndarray:
        return _part(region, *self._prepared) if self._prepared else self._decode(region, reduction)

    def held(self) -> Picture:
        whole = Box(0, 0, self._header.height, self._header.width)
        try:
            return _HeldJpeg(self._header, {factor: self._decode(whole, factor).copy() for factor in (*_REDUCTIONS, 1)})
        except ValueError:
            return ArrayPicture(np.asarray(decode_image(self._data, self._name)))

    def _decode(self, region: Box, reduction: int) -> np.ndarray:
        margin = 0 if self._header.unit_size == (8, 8) else 2 * reduction  # only subsampled colour is interpolated
        data, held, has_surplus = cut_jpeg(self._data, self._header, region, margin)
        height, width = (-(-held.height // reduction), -(-held.width // reduction)) if reduction > 1 else (0, 0)
        pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width, strict=not has_surplus)
        return _part(region, held, reduction, pixels)

    def _stored(self, box: Box) -> Box:
        """Where an upright box lies among the stored pixels."""
        header = self._header
        top, left, height, width = map(int, box)
        if header.orientation in TRANSPOSE:
            top, left, height, width = left, top, width, height
        if header.orientation in FLIP_ROWS:
            top = header.height - top - height
        if header.orientation in FLIP_COLUMNS:
            left = header.width - left - width
        return Box(top, left, height, width)


class _HeldJpeg(JpegPicture):
    """Decoded at every scale, which takes a third more memory than the full size."""

    def __init__(self, header: JpegHeader, scales: dict[int, np.ndarray]) -> None:
        super().__init__(b"", header, "")
        self._scales = scales

    def _decode(self, region: Box, reduction: int) -> np.ndarray:
        return _part(region, Box(0, 0, self._header.height, self._header.width), reduction, self._scales[reduction])


def _part(region: Box, held: Box, reduction: int, pixels: np.ndarray) -> np.ndarray:
    """Of the `pixels` that `held` was decoded to."""
    rows = _span(region.top - held.top, region.height, reduction)
    return pixels[rows, _span(region.left - held.left, region.width, reduction)]


def _span(start: int, length: int, reduction: int) -> slice:
    """The nearest whole pixels at the reduced scale."""
    return slice((start + reduction // 2) // reduction, (start + length + reduction // 2) // reduction)
