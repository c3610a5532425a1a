"""MAE's random mask, as indices and as one-hot matrices."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from maskwork.datasets.draws import Draws
from maskwork.geometry import Grid, kept_tokens


class RandomMasker:
    """With a `matrix_dtype`, it also gives the matrices that select and restore tokens by a product."""

    def __init__(self, grid: Grid, mask_ratio: float, matrix_dtype: DTypeLike | None = None) -> None:
        self.tokens = math.prod(grid)
        self.kept = kept_tokens(self.tokens, mask_ratio)
        self.matrix_dtype = matrix_dtype

    def __call__(self, step_draws: Draws, sample_draws: Draws) -> dict[str, np.ndarray]:
        shuffle = sample_draws.permutation(self.tokens)
        samples, places = np.arange(len(shuffle))[:, None], np.arange(self.tokens)
        restore = np.empty_like(shuffle)
        restore[samples, shuffle] = places
        fields = {"ids_shuffle": shuffle, "ids_restore": restore, "mask": (restore >= self.kept).astype(np.float32)}
        if self.matrix_dtype is not None:
            for name, rows in (("keep_mat", shuffle[:, : self.kept]), ("restore_mat", restore)):
                fields[name] = np.zeros((len(rows), self.tokens, rows.shape[1]), self.matrix_dtype)
                fields[name][samples, rows, places[: rows.shape[1]]] = 1
        return fields
