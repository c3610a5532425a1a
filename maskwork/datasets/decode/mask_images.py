"""Mask files and arrays, upright and with their values as they are stored."""

from __future__ import annotations

import io
import os
from typing import Any, Callable, NamedTuple

import numpy as np
from PIL import Image

from maskwork.datasets.decode.arrays import from_array, read_deep_colour, read_npy
from maskwork.datasets.decode.base import BadFile, Box, failing_as
from maskwork.datasets.decode.images import is_tiff, read_image_file, tiled_tiff_at
from maskwork.datasets.decode.jpeg.jpeg2000 import is_jpeg2000, read_jpeg2000
from maskwork.datasets.decode.pillow import opened_image, orientation_of, upright
from maskwork.geometry import Size


class MaskImage(NamedTuple):
    height: int
    width: int
    stored: Callable[[Box], np.ndarray]  # `[H, W, bands]`: a number or an index, or a colour, perhaps with alpha
    palette: np.ndarray | None = None  # uint8 `[indices, 3]`
    is_lossy: bool = False
    is_by_region: bool = False

    @classmethod
    def of(cls, values: np.ndarray, palette: np.ndarray | None = None, is_lossy: bool = False) -> MaskImage:
        return cls(values.shape[0], values.shape[1], lambda box: box.of(values), palette, is_lossy)

    def in_colours(self) -> MaskImage:
        if (palette := self.palette) is None:
            return self
        return self._replace(stored=lambda box: palette.take(self.stored(box)[:, :, 0], 0, mode="clip"), palette=None)


def nearest(values: np.ndarray, size: Size) -> np.ndarray:
    """Resizing that never blends: each new pixel has the value under its centre."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(values.shape, size))
    return values.copy() if values.shape[:2] == tuple(size) else values.take(rows, 0).take(columns, 1)


def as_mask(thing: Any, name: str) -> MaskImage:
    """A path, encoded bytes, a Pillow image, an array or a tensor."""
    if isinstance(thing, (str, os.PathLike)):
        if regions := tiled_tiff_at(path := os.fspath(thing)):
            return MaskImage(regions.height, regions.width, regions.stored, _tiff_palette(regions.page), False, True)
        thing = read_image_file(path)
    if isinstance(thing, bytes):
        return _decoded(thing, name)
    with failing_as(name):
        if isinstance(thing, Image.Image):
            return _from_pillow(thing)
        values = np.asarray(thing)
        return MaskImage.of(from_array(values, name, 2 if values.shape[-1] <= 4 else 0).values)


def _decoded(data: bytes, name: str) -> MaskImage:
    if is_tiff(data):
        from maskwork.datasets.decode.tiff import read_stored  # tifffile takes a while to import

        values, page = read_stored(data, name)
        return MaskImage.of(values, _tiff_palette(page))
    if data.startswith(b"\x93NUMPY"):
        return MaskImage.of(read_npy(data, name).values)
    if is_jpeg2000(data):
        return MaskImage.of(read_jpeg2000(data, name, as_stored=True).values)
    if raster := read_deep_colour(data, name):
        return MaskImage.of(raster.values)
    with opened_image(io.BytesIO(data), name) as image:
        return _from_pillow(image)


def _from_pillow(image: Image.Image) -> MaskImage:
    image.load()
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        raise BadFile(f"A mask cannot have the colour mode {image.mode}. Save masks as grey, palette or RGB images.")
    palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3) if image.mode == "P" else None
    values = upright(np.atleast_3d(np.asarray(image)), orientation_of(image))
    return MaskImage.of(values, palette, image.format in ("JPEG", "MPO"))


def _tiff_palette(page: Any) -> np.ndarray | None:
    return (page.colormap.T >> 8).astype(np.uint8) if page.photometric == 3 and page.colormap is not None else None
