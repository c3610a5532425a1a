"""Image files as pictures: upright, whatever the format. The content decides, never the suffix."""

from __future__ import annotations

import io
import os
import stat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from maskwork.datasets.decode.arrays import ArrayPicture, from_array, read_deep_colour, read_npy
from maskwork.datasets.decode.base import MAX_FILE_BYTES, BadFile, Picture, failing_as
from maskwork.datasets.decode.dicom import read_dicom
from maskwork.datasets.decode.jpeg.header import JpegHeader, read_jpeg_header
from maskwork.datasets.decode.jpeg.jpeg2000 import is_jpeg2000, read_jpeg2000
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from maskwork.datasets.decode.pillow import (
    MAX_PIXELS,
    TOO_MANY_PIXELS,
    decode_image,
    opened_image,
    orientation_of,
    to_rgb,
    upright,
)
from maskwork.datasets.decode.raster import Raster

if TYPE_CHECKING:
    from maskwork.datasets.decode.tiff.regions import TiffRegions

_LARGE_FILE_BYTES = 2**25  # above this, the header is checked before the rest is read
_TIFF_MARKS, _NPY_MARK, _DICOM_MARK = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x93NUMPY", slice(128, 132)


def open_picture(path: str) -> Picture:
    return decode_picture(read_image_file(path), path)


def tiled_tiff_at(path: str) -> TiffRegions | None:
    """None unless that is a file of its own, and can be read by region."""
    if not os.path.isfile(path):
        return None
    with failing_as(path), open(path, "rb", buffering=0) as file:
        if not is_tiff(file.read(4)):
            return None
    from maskwork.datasets.decode.tiff.regions import open_regions

    return open_regions(path)


def is_tiff(data: bytes) -> bool:
    return data.startswith(_TIFF_MARKS)


def decode_picture(data: bytes, name: str) -> Picture:
    """`name` is what a BadFile error calls the data."""
    header = _checked_header(data, name)
    if header and header.channels in (1, 3):
        return JpegPicture(data, header, name)
    if raster := _beyond_pillow(data, name):
        return raster
    with opened_image(io.BytesIO(data), name) as image:
        return from_pillow(image, name, data)


def as_picture(thing: Any, name: str) -> Picture:
    """A path, encoded bytes, a Pillow image, an array, or a tensor with its channels first."""
    if isinstance(thing, (str, os.PathLike)):
        return open_picture(os.fspath(thing))
    if isinstance(thing, bytes):
        return decode_picture(thing, name)
    if isinstance(thing, Image.Image):
        return from_pillow(thing, name)
    if isinstance(thing, torch.Tensor):
        values = thing.detach().cpu()
        bands_at = 2 if values.ndim == 3 and values.shape[2] <= 4 < len(values) else 0
        return from_array((values.float() if values.is_floating_point() else values).numpy(), name, bands_at)
    return from_array(np.asarray(thing), name)


def _beyond_pillow(data: bytes, name: str) -> Raster | None:
    if data[_DICOM_MARK] == b"DICM":
        return read_dicom(data, name)
    if is_tiff(data):
        from maskwork.datasets.decode.tiff import read_tiff  # tifffile takes a while to import

        return read_tiff(data, name)
    if is_jpeg2000(data):
        return read_jpeg2000(data, name)
    return read_npy(data, name) if data.startswith(_NPY_MARK) else read_deep_colour(data, name)


def from_pillow(image: Image.Image, name: str, encoded: bytes = b"") -> Picture:
    image.load()
    deep, alpha = image.mode.startswith(("I", "F")), image.mode in ("LA", "RGBA")
    if not (deep or alpha):
        return ArrayPicture(np.asarray(to_rgb(image)))
    values = upright(np.atleast_3d(np.asarray(image)), orientation_of(image))
    clear = image.info.get("transparency") if deep else None
    missing = (clear, clear) if isinstance(clear, int) else None
    return Raster(values, name, alpha, missing, encoded=encoded if missing else b"")


def load_image(path: str) -> Image.Image:
    """The whole picture as 8-bit RGB, for code that works on Pillow images."""
    data = read_image_file(path)
    _checked_header(data, path)
    raster = _beyond_pillow(data, path)
    return Image.fromarray(raster.as_rgb()) if raster else decode_image(data, path)


def read_image_file(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would block for ever
        try:
            return _read(descriptor, path)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadFile(f"Cannot read {path}: {error.strerror}.") from None


def _read(descriptor: int, path: str) -> bytes:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise BadFile(f"Cannot read {path}: it is not a regular file.")
    if status.st_size > MAX_FILE_BYTES:
        raise BadFile(f"Cannot read {path}: it is larger than the limit of {MAX_FILE_BYTES // 10**9} GB.")
    start = os.read(descriptor, _DICOM_MARK.stop) if status.st_size > _LARGE_FILE_BYTES else b""
    if is_tiff(start):
        if (regions := tiled_tiff_at(path)) and regions.height * regions.width > MAX_PIXELS:
            raise BadFile(f"Cannot read {path}: {TOO_MANY_PIXELS}.")
    elif start and not (start.startswith(_NPY_MARK) or is_jpeg2000(start) or start[_DICOM_MARK] == b"DICM"):
        with open(descriptor, "rb", closefd=False) as file, opened_image(file, path):
            pass
    return os.pread(descriptor, status.st_size, 0)


def _checked_header(data: bytes, name: str) -> JpegHeader | None:
    """A crop may stop short of the file's end, so truncation is looked for here."""
    if not data:
        raise BadFile(f"Cannot read {name}: the file is empty.")
    header = read_jpeg_header(data)
    if header and header.height * header.width > MAX_PIXELS:
        raise BadFile(f"Cannot read {name}: {TOO_MANY_PIXELS}.")
    if header and not header.complete:
        raise BadFile(f"Cannot read {name}: the file is truncated.")
    return header
