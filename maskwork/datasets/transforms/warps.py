"""RandAugment's shears, translations and rotation by the C kernel, which gives Pillow's pixels in less time."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np
from PIL import Image

from maskwork.datasets.decode import native

Matrix = Callable[[float, int, int], Sequence[float]]  # from an amount, a width and a height


def _rotation(degrees: float, width: int, height: int) -> Sequence[float]:
    """About the centre, and rounded as Pillow rounds it."""
    angle, x, y = -math.radians(degrees % 360), width / 2, height / 2
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    return cos, sin, x - (cos * x + sin * y), -sin, cos, y - (cos * y - sin * x)


# By timm's name for the operation. A matrix leads from a place in the result to the place that it shows.
_MATRICES: dict[str, Matrix] = {
    "ShearX": lambda factor, width, height: (1, factor, 0, 0, 1, 0),
    "ShearY": lambda factor, width, height: (1, 0, 0, factor, 1, 0),
    "TranslateXRel": lambda share, width, height: (1, 0, share * width, 0, 1, 0),
    "TranslateYRel": lambda share, width, height: (1, 0, 0, 0, 1, share * height),
    "Rotate": _rotation,
}


def fast_operations() -> dict[str, Callable[..., Image.Image]]:
    """Replacements for timm's operations, with its names and arguments. Without the kernel there are none."""
    return {name: functools.partial(_warp, matrix) for name, matrix in _MATRICES.items() if native.warp}


def _warp(matrix: Matrix, image: Image.Image, amount: float, fillcolor: Sequence[int], **_: Any) -> Image.Image:
    assert native.warp
    result = np.empty((image.height, image.width, 3), np.uint8)
    native.warp(np.asarray(image), result, matrix(amount, *image.size), fillcolor)
    return Image.fromarray(result)
