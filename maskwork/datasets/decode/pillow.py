"""The general path: any ordinary image, through Pillow, as upright 8-bit RGB."""

from __future__ import annotations

import contextlib
import io
import threading
import warnings
from typing import IO, Iterator

import numpy as np
from PIL import Image, ImageFile

from maskwork.datasets.decode.base import BadFile, failing_as
from maskwork.datasets.decode.jpeg.header import FLIP_COLUMNS, FLIP_ROWS, ORIENTATION_TAG, TRANSPOSE

MAX_PIXELS = 2**28
TOO_MANY_PIXELS = (
    f"it has more than the limit of {MAX_PIXELS // 10**6} megapixels; give --tile for a slide or a tiled TIFF, or else "
    "scale it down"
)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF")


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels[:: -1 if orientation in FLIP_ROWS else 1, :: -1 if orientation in FLIP_COLUMNS else 1]
    return pixels.swapaxes(0, 1) if orientation in TRANSPOSE else pixels


def orientation_of(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # broken metadata does not spoil a picture
        return image.getexif().get(ORIENTATION_TAG, 1)
    return 1


def by_type(values: np.ndarray) -> np.ndarray:
    """As uint8: the high byte of 16 bits, and floats from 0 to 1, or to 255 if any is above 1."""
    if values.dtype.kind != "f":
        return (values.astype(np.int64).clip(0, 65535) >> 8).astype(np.uint8)
    values = np.nan_to_num(values)
    return np.round(values.clip(0, 255) * (255 if values.max() <= 1 else 1)).astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB without metadata. Transparency is laid over white; 16-bit samples keep their high byte."""
    image.load()  # first, since loading a TIFF turns it upright and drops the tag
    orientation = orientation_of(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image if orientation == 1 else Image.fromarray(upright(np.asarray(image), orientation))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """For deep grey images, which Pillow's own conversion clips at 255."""
    values = np.asarray(image)
    grey = by_type(values)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def decode_image(data: bytes, name: str) -> Image.Image:
    with opened_image(io.BytesIO(data), name) as image:
        return to_rgb(image)


@contextlib.contextmanager
def opened_image(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """An image within the pixel limit, of which only the header is read. Errors in the block become BadFile."""
    Image.init()
    with failing_as(name), _LIMITS:
        try:
            yield Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])
        except Image.DecompressionBombError:
            raise BadFile(f"Cannot read {name}: {TOO_MANY_PIXELS}.") from None
        except Image.UnidentifiedImageError:
            raise BadFile(f"Cannot read {name}: it is damaged, or is not an image in a known format.") from None


class _PillowLimits:
    """Pillow's limits are global. This sets ours while any thread decodes, and then puts the user's back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
                self._set(Image, "MAX_IMAGE_PIXELS", MAX_PIXELS // 2)  # Pillow refuses at twice this
                self._set(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _set(self, module: object, name: str, value: object) -> None:
        self._undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)


_LIMITS = _PillowLimits()
