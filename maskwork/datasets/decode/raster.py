"""Pictures that are more than 8-bit RGB: deeper samples, other numbers of bands, or an alpha channel."""

from __future__ import annotations

import contextlib
import logging
import math
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np
from PIL import Image

from maskwork.datasets.decode.base import MAX_FILE_BYTES, BadFile, Box
from maskwork.datasets.decode.pillow import MAX_PIXELS, TOO_MANY_PIXELS, by_type, decode_image, to_rgb
from maskwork.datasets.decode.resize import resize
from maskwork.geometry import Size
from maskwork.pixels import MAX_BANDS, Range

log = logging.getLogger(__name__)

MAX_VALUES = 2**30
FEW_LEVELS = 20  # of 255: twelve bits in sixteen leave 16
_OPAQUE = 0.98  # of an alpha band's scale
_MOST_NAMED = 5
_named: set[str] = set()


@dataclass
class Raster:
    """By itself it is a Picture of 8-bit RGB. A pixel profile gets more out of `values`."""

    values: np.ndarray  # upright, `[H, W, bands]`
    name: str
    alpha: bool = False  # whether the last band is one
    missing: Range | None = None  # the values that stand for no data
    note: str = ""  # what was assumed or left out in reading it
    encoded: bytes = b""  # the file, where Pillow can read it
    quiet: bool = False  # whether to keep from warning of it
    pillow_misreads: bool = False  # whether Pillow would miss channels of `encoded`, or one of its tags
    colours: str = ""  # if the file says so: for each band r, g, b, or - for another

    def __post_init__(self) -> None:
        self.height, self.width = self.values.shape[:2]

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def held(self) -> Raster:
        return replace(self, values=np.ascontiguousarray(self.values), encoded=b"")

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return resize(box.of(self.as_rgb()), size)

    def as_rgb(self, by_pillow: bool | None = None) -> np.ndarray:
        """Pillow may drop bands and ignore tags, but some models were trained on its reading."""
        with contextlib.suppress(BadFile):
            if self.encoded and (not self.pillow_misreads if by_pillow is None else by_pillow):
                return self._noticed(np.asarray(decode_image(self.encoded, self.name)))
        if self.values.shape[2] == 3 and not (self.is_deep or self.missing or self.alpha):
            return self.values
        if self.values.shape[2] - self.alpha not in (1, 3):
            raise BadFile(f"Cannot read {self.name} as a colour image: it has {self.values.shape[2]} bands.")
        levels = self.in_8_bits().values
        return np.asarray(to_rgb(Image.fromarray(levels[:, :, 0] if levels.shape[2] == 1 else levels)))

    def in_8_bits(self) -> Raster:
        """What has no data becomes black."""
        if not (self.is_deep or self.missing):
            return self
        values = self._without_missing(*self.missing) if self.missing else self.values
        return Raster(self._noticed(by_type(values)) if self.is_deep else values, self.name, self.alpha)

    def _without_missing(self, low: float, high: float) -> np.ndarray:
        values = self.values.copy()
        colours = values[:, :, : values.shape[2] - self.alpha]
        is_missing = (low <= colours) & (colours <= high)
        if colours.shape[2] == 3 and not self.is_deep:  # or pure red would have no data, where white stands for none
            is_missing = is_missing[:, :, :1] & is_missing[:, :, 1:2] & is_missing[:, :, 2:]
        np.copyto(colours, np.zeros((), values.dtype), where=is_missing)
        return values

    def _noticed(self, levels: np.ndarray) -> np.ndarray:
        if self.is_deep and not self.quiet and len(_named) < _MOST_NAMED and self.name not in _named:
            colours = levels[:, :, : levels.shape[2] - self.alpha]
            if int(colours.max()) - int(colours.min()) < FEW_LEVELS and self.values.max() != self.values.min():
                _named.add(self.name)
                log.warning(
                    f"{self.name} is {self.values.dtype.name}, and scaling it by its type's range leaves almost "
                    f"nothing: levels {colours.min()} to {colours.max()} of 255."
                )
        return levels


def is_transparency(rasters: Sequence[Raster]) -> bool:
    """Of their last bands. A cut-out is mostly clear or opaque, and a veil is the same everywhere. Data that is only
    marked as alpha may often be 0, but is seldom full.
    """
    bands = [np.nan_to_num(raster.values[:, :, -1].ravel()) for raster in rasters]
    tops = [max(1, band.max()) if band.dtype.kind == "f" else np.iinfo(band.dtype).max for band in bands]
    cover = np.concatenate([band.astype(np.float32) / top for band, top in zip(bands, tops)])
    opaque, partly = (cover >= _OPAQUE).mean(), ((cover > 0) & (cover < _OPAQUE)).mean()
    return bool(cover.min() == cover.max() > 0.1 or (partly < 0.5 and 10 * opaque > partly))


def check_size(shape: Sequence[int], bands: int, name: str, value_bytes: int = 1) -> None:
    """From a header, before anything is decoded. `shape` has all the axes."""
    values = math.prod(shape)
    if not values:
        raise BadFile(f"Cannot read {name}: it has no pixels.")
    if bands > MAX_BANDS:
        raise BadFile(f"Cannot read {name}: it has {bands:,} bands, and the limit is {MAX_BANDS}.")
    if values // bands > MAX_PIXELS:
        raise BadFile(f"Cannot read {name}: {TOO_MANY_PIXELS}.")
    if values > MAX_VALUES:
        raise BadFile(f"Cannot read {name}: it has more than the limit of {MAX_VALUES:,} values; cut it into tiles.")
    if values * value_bytes > MAX_FILE_BYTES:
        raise BadFile(f"Cannot read {name}: it holds more than the limit of {MAX_FILE_BYTES // 10**9} GB of pixels.")
