"""Image files as pictures: upright 8-bit RGB, whatever the format. The content decides, never the suffix."""

from __future__ import annotations

import os
import stat

import numpy as np
from PIL import Image

from maskwork.datasets.decode.base import BadFile, Box, Picture
from maskwork.datasets.decode.jpeg import JpegPicture
from maskwork.datasets.decode.jpeg_header import JpegHeader, read_jpeg_header
from maskwork.datasets.decode.pillow import MAX_PIXELS, TOO_MANY_PIXELS, decode_image, opened_image
from maskwork.datasets.decode.resize import resize
from maskwork.geometry import Size

MAX_FILE_BYTES = 2 * 10**9
_LARGE_FILE_BYTES = 2**25  # above this, the header is checked before the rest is read


class ArrayPicture:
    """A picture that is already decoded: RGB uint8 `[H, W, 3]`."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return resize(self._pixels[box.top : box.top + box.height, box.left : box.left + box.width], size)


def open_picture(path: str) -> Picture:
    return decode_picture(read_image_file(path), path)


def decode_picture(data: bytes, name: str) -> Picture:
    """`name` is what a BadFile error calls the data."""
    header = _checked_header(data, name)
    if header and header.channels in (1, 3):
        return JpegPicture(data, header, name)
    return ArrayPicture(np.asarray(decode_image(data, name)))


def load_image(path: str) -> Image.Image:
    """The whole picture, for code that works on Pillow images."""
    data = read_image_file(path)
    _checked_header(data, path)
    return decode_image(data, path)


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
    if status.st_size > _LARGE_FILE_BYTES:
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
