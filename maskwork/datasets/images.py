"""Image files as pictures: upright 8-bit RGB, whatever the format. JPEGs take the fast path of `jpeg.py`."""

from __future__ import annotations

import io

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from maskwork.datasets.resize import resize
from maskwork.datasets.source import BadFile, Box, Picture, Size


class ArrayPicture:
    """A picture that is already decoded: RGB uint8 `[H, W, 3]`."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return resize(self.pixels[box.top : box.top + box.height, box.left : box.left + box.width], size)


def open_picture(path: str) -> Picture:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise BadFile(f"Cannot read {path}: {error.strerror}.") from None
    return decode_picture(data, path)


def decode_picture(data: bytes, name: str) -> Picture:
    try:
        if data[:2] == b"\xff\xd8" and b"Exif" not in data[:4096]:
            return ArrayPicture(simplejpeg.decode_jpeg(data))
        return ArrayPicture(np.array(to_rgb(Image.open(io.BytesIO(data)))))
    except Exception as error:
        raise BadFile(f"Cannot read {name}: {error}.") from None


def to_rgb(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image).convert("RGB")


def load_image(path: str) -> Image.Image:
    return to_rgb(Image.open(path))
