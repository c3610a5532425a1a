"""RandAugment's shears and translations, several times faster than Pillow's general affine transform.

Each moves whole rows or whole columns, so the four bicubic weights are shared by a line, and no pixel needs its own
coordinates. The pixels are Pillow's, to one level in 255.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image


def _shift_rows(image: Image.Image, slope: float, offset: float, fill: Sequence[int]) -> Image.Image:
    """The pixel at (x, y) comes from x + `offset` + `slope` * y, measured between pixel centres."""
    width, height = image.size
    shifts = offset + slope * (np.arange(height) + 0.5)
    whole = np.floor(shifts).clip(-width - 1, width).astype(int)
    d = (shifts - np.floor(shifts)).astype(np.float32)[:, None]
    weights = torch.from_numpy(np.stack([-d * (1 - d) ** 2, 1 + d * d * (d - 2), d * (1 + d - d * d), d * d * (d - 1)]))

    pixels, margin = np.asarray(image), 2
    padded = np.empty((height, width + 2 * (reach := abs(whole).max() + margin), 3), np.uint8)
    padded[:, reach:-reach] = pixels
    padded[:, reach - margin : reach], padded[:, -reach:][:, :margin] = (
        pixels[:, :1],
        pixels[:, -1:],
    )  # the rest is never shown
    windows = sliding_window_view(padded.reshape(height, -1), 3 * (width + 3), axis=1)
    lines = torch.from_numpy(windows[np.arange(height), 3 * (reach + whole - 1)]).float()
    moved = lines[:, : 3 * width] * weights[0]
    for tap in (1, 2, 3):
        moved.addcmul_(lines[:, 3 * tap : 3 * (tap + width)], weights[tap])
    result = Image.fromarray(moved.clamp_(0, 255).short().numpy().astype(np.uint8).reshape(height, width, 3))

    first, stop = (np.ceil(edge - 0.5 - shifts).clip(0, width).astype(np.int16)[:, None] for edge in (0, width))
    columns = np.arange(width, dtype=np.int16)
    result.paste(tuple(fill), mask=Image.fromarray((columns < first) | (columns >= stop)))
    return result


def _shift_columns(image: Image.Image, slope: float, offset: float, fill: Sequence[int]) -> Image.Image:
    turn = Image.Transpose.TRANSPOSE
    return _shift_rows(image.transpose(turn), slope, offset, fill).transpose(turn)


# By timm's name for the operation, and with its arguments.
SHIFTS: dict[str, Callable[..., Any]] = {
    "ShearX": lambda image, factor, fillcolor, **_: _shift_rows(image, factor, 0, fillcolor),
    "ShearY": lambda image, factor, fillcolor, **_: _shift_columns(image, factor, 0, fillcolor),
    "TranslateXRel": lambda image, share, fillcolor, **_: _shift_rows(image, 0, share * image.width, fillcolor),
    "TranslateYRel": lambda image, share, fillcolor, **_: _shift_columns(image, 0, share * image.height, fillcolor),
}
