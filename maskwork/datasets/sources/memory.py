"""Decoded images held in memory, for data sets so small that decoding them every epoch is a waste."""

from __future__ import annotations

import logging
from typing import cast

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box, Picture, Video
from maskwork.datasets.decode.images import ArrayPicture
from maskwork.datasets.sources.base import Source
from maskwork.geometry import Size

log = logging.getLogger(__name__)


class MemoryCached(Source):
    """`source`, with as many of its images as fit in `max_bytes` decoded now, so that forked workers share them.

    Exact crops go to the files. The others equal the uncached ones, with one exception: where a JPEG would be decoded
    at a reduced scale (the box is at least three times the output on both sides), they come from the full-size pixels.
    """

    def __init__(self, source: Source, max_bytes: int = 4 * 2**30) -> None:
        self.classes, self.labels, self.fingerprint = source.classes, source.labels, source.fingerprint
        self._source = source
        self._places = np.zeros((len(source), 3), np.int64)  # offset, height and width; zeros if not held
        self._pixels = bytearray()
        for index in range(len(source)):
            try:
                if not self._add(index, max_bytes):
                    log.warning(
                        "The memory cache is full at %d MiB, with %d of %d images; the rest are read from their files.",
                        max_bytes >> 20,
                        index,
                        len(source),
                    )
                    break
            except BadFile:
                continue  # it is raised again when the sample is used

    def _add(self, index: int, max_bytes: int) -> bool:
        picture = cast(Picture, self._source.open(index))
        size = (picture.height, picture.width)
        if len(self._pixels) + 3 * picture.height * picture.width > max_bytes:
            return False
        pixels = picture.crop(Box(0, 0, *size), size)
        self._places[index] = (len(self._pixels), *size)
        self._pixels += pixels.tobytes()
        return True

    def name(self, index: int) -> str:
        return self._source.name(index)

    def open(self, index: int) -> Picture | Video:
        offset, height, width = self._places[index].tolist()
        if not height:
            return self._source.open(index)
        return _Held(np.ndarray((height, width, 3), np.uint8, self._pixels, offset), self._source, index)


class _Held(ArrayPicture):
    def __init__(self, pixels: np.ndarray, source: Source, index: int) -> None:
        super().__init__(pixels)
        self._source, self._index = source, index

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return cast(Picture, self._source.open(self._index)).crop(box, size, True) if exact else super().crop(box, size)
