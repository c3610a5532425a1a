"""RandAugment's shears, translations and rotation: by the C kernel for 8-bit RGB, and by torch for other pixels."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np
import torch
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


def array_operation(name: str, fill: Sequence[float]) -> Callable[..., np.ndarray]:
    """timm's operation for `[H, W, C]` arrays of any type. One that changes colours does nothing."""
    return (
        functools.partial(_warp_array, _MATRICES[name], fill) if name in _MATRICES else lambda pixels, *_, **__: pixels
    )


def _warp_array(matrix: Matrix, fill: Sequence[float], pixels: np.ndarray, amount: float, **_: Any) -> np.ndarray:
    height, width = pixels.shape[:2]
    a, b, c, d, e, f = matrix(amount, width, height)
    y, x = torch.arange(height)[:, None] + 0.5, torch.arange(width) + 0.5
    grid = torch.stack([(a * x + b * y + c) * (2 / width) - 1, (d * x + e * y + f) * (2 / height) - 1], -1)
    outside = torch.tensor(fill)
    planes = (torch.tensor(pixels, dtype=torch.float32) - outside).permute(2, 0, 1)[None]
    warped = torch.nn.functional.grid_sample(planes, grid[None], align_corners=False)[0].permute(1, 2, 0) + outside
    return (warped.round() if pixels.dtype == np.uint8 else warped).numpy().astype(pixels.dtype, order="C")


def _warp(matrix: Matrix, image: Image.Image, amount: float, fillcolor: Sequence[int], **_: Any) -> Image.Image:
    assert native.warp
    result = np.empty((image.height, image.width, 3), np.uint8)
    native.warp(np.asarray(image), result, matrix(amount, *image.size), fillcolor)
    return Image.fromarray(result)
