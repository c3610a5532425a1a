"""A random mask that would rather keep patches with detail, so that a small subject on a plain ground stays in view."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.geometry import Grid


class DetailMasker(NamedTuple):
    """Patches are drawn one after another, with odds of (1 + their standard deviation in levels) ** `preference`."""

    grid: Grid
    preference: float

    def __call__(self, draws: Draws, pixels: np.ndarray | None) -> dict[str, np.ndarray]:
        """`pixels` are `[N, H, W, C]`. `ids_shuffle` starts with the patches to keep."""
        waits = -np.log1p(-draws.uniform(math.prod(self.grid)))  # sorting such waits draws without replacement
        if pixels is not None and self.preference:
            waits /= (1 + self._deviations(pixels)) ** self.preference
        return {"ids_shuffle": np.argsort(waits, axis=1, kind="stable")}

    def _deviations(self, pixels: np.ndarray) -> np.ndarray:
        """Of the channels' mean, on every other row and column."""
        (rows, columns), (count, height, width, channels) = self.grid, pixels.shape
        patches = pixels.reshape(count, rows, height // rows, columns, width // columns, channels)[:, :, ::2, :, ::2]
        grey = sum(patches[..., band].swapaxes(2, 3).astype(np.float32, order="C") for band in range(channels))
        return np.reshape(grey, (count, rows * columns, -1)).std(2).astype(np.float64) / channels
