"""Pictures from bare arrays: `.npy` files, arrays in memory, and the deep colour formats that Pillow cuts to 8 bits."""

from __future__ import annotations

import io
import logging
import math
import re
from typing import Sequence

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box, Picture, failing_as
from maskwork.datasets.decode.pillow import opened_image, orientation_of, upright
from maskwork.datasets.decode.raster import Raster, check_size
from maskwork.datasets.decode.resize import resize
from maskwork.geometry import Size

_DEEP_PPM = re.compile(rb"P6(?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}\s")

logging.getLogger("imagecodecs").addHandler(logging.NullHandler())  # or libpng's remarks are printed as bare lines


class ArrayPicture:
    """A picture that is already decoded: RGB uint8 `[H, W, 3]`."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return resize(box.of(self._pixels), size)

    def held(self) -> Picture:
        return ArrayPicture(np.ascontiguousarray(self._pixels))


def band_axis(shape: Sequence[int]) -> int:
    """Of three: the end that differs from a square picture, or else the shorter end."""
    first, middle, last = shape
    if (first == middle) != (middle == last) and min(first, last) > 4:
        return 2 if first == middle else 0
    return 0 if first < last else 2


def from_array(values: np.ndarray, name: str, bands_at: int | None = None) -> Raster:
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3):
        raise BadFile(
            f"Cannot read {name}: an image is real numbers on two or three axes, and this is {values.dtype} "
            f"{list(values.shape)}."
        )
    note = ""
    if values.ndim == 2:
        values = values[:, :, None]
    else:
        axis = band_axis(values.shape) if bands_at is None else bands_at
        note = f"The {'last' if axis else 'first'} axis of an array is taken for its bands." if bands_at is None else ""
        values = np.moveaxis(values, axis, 2)
    check_size(values.shape, values.shape[2], name)
    return Raster(values * np.uint8(255) if values.dtype == bool else values, name, note=note)


def read_npy(data: bytes, name: str) -> Raster:
    """The values stay in `data`, so a header cannot ask for more memory than the file has."""
    file, formats = io.BytesIO(data), np.lib.format
    with failing_as(name):
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(file)[0] == 1 else formats.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        values = np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape, order="F" if fortran else "C")
    return from_array(values, name)


def read_deep_colour(data: bytes, name: str) -> Raster | None:
    """A PNG or PPM file with 16-bit samples in several bands. None for any other."""
    is_png = data.startswith(b"\x89PNG") and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")
    ppm = _DEEP_PPM.match(data[:4096])
    if not (is_png or (ppm and int(ppm[1]) > 255)):
        return None
    with opened_image(io.BytesIO(data), name) as image:
        if ppm:
            shape = image.height, image.width, 3
            values = np.frombuffer(data, ">u2", math.prod(shape), ppm.end()).reshape(shape)
            values = (values * (65535 / int(ppm[1]))).round().astype(np.uint16)  # as Pillow scales a deep PGM
        else:
            import imagecodecs

            bands = {2: 3, 4: 2, 6: 4}[data[25]]
            check_size((image.height, image.width, bands), bands, name, value_bytes=2)
            values = upright(imagecodecs.png_decode(data), orientation_of(image) if b"eXIf" in data else 1)
    return Raster(values, name, alpha=values.shape[2] in (2, 4), encoded=data)
