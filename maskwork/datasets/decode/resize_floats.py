"""Antialiased bicubic resizing of floats with any number of bands, as products with banded matrices."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.resize import resize
from maskwork.geometry import Size

_BLOCK = 32  # outputs in one product, which reads only the inputs near them


def resize_floats(pixels: Tensor, size: Size) -> Tensor:
    """float32 `[H, W, C]` as `[*size, C]`, with any strides."""
    if pixels.shape[:2] == tuple(size):
        return pixels
    return _along_rows(_along_rows(pixels, size[0]).transpose(0, 1), size[1]).transpose(0, 1)


def resize_levels(levels: np.ndarray, size: Size) -> np.ndarray:
    """`[H, W, C]` from 0 to 255, as a pixel profile gives them. The result is a new array of the same type."""
    if levels.dtype == np.uint8 and levels.shape[2] == 3:
        return resize(levels, size)
    floats = resize_floats(torch.from_numpy(levels.astype(np.float32)), size).clamp(0, 255)
    return np.ascontiguousarray((floats.round() if levels.dtype == np.uint8 else floats).numpy(), levels.dtype)


def _along_rows(pixels: Tensor, length: int) -> Tensor:
    rows = pixels.flatten(1)
    result = torch.empty(length, rows.shape[1], dtype=torch.float32)
    for start, first, weights in _blocks(len(rows), length):
        torch.mm(weights, rows[first : first + weights.shape[1]], out=result[start : start + _BLOCK])
    return result.view(length, *pixels.shape[1:])


@functools.lru_cache(maxsize=512)
def _blocks(old: int, new: int) -> list[tuple[int, int, Tensor]]:
    """Each block's first output, first input and weights. The filter is Pillow's, as for 8-bit pictures."""
    stretch, blocks = max(old / new, 1), []
    for start in range(0, new, _BLOCK):
        centres = (np.arange(start, min(new, start + _BLOCK)) + 0.5) * old / new - 0.5
        first, last = max(0, int(centres[0] - 2 * stretch)), min(old - 1, int(centres[-1] + 2 * stretch))
        d = np.minimum(np.abs(np.arange(first, last + 1) - centres[:, None]) / stretch, 2).astype(np.float32)
        weights = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (((d - 5) * d + 8) * d - 4))
        blocks.append((start, first, torch.from_numpy(weights / weights.sum(1, keepdims=True))))
    return blocks


class Levels:
    """A picture that has been through a pixel profile already."""

    def __init__(self, levels: np.ndarray) -> None:
        self._levels, self.height, self.width = levels, levels.shape[0], levels.shape[1]

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return resize_levels(box.of(self._levels), size)

    def held(self) -> Levels:
        return self
