"""The order in which an epoch visits the samples."""

from __future__ import annotations

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.errors import UserError


def epoch_order(
    n: int, seed: int, epoch: int, *, shuffle: bool = True, num_repeats: int = 1, truncated: bool = False
) -> np.ndarray:
    """int64 sample indices, each `num_repeats` times in a row. `truncated` cuts the list back to `n` entries."""
    if num_repeats < 1:
        raise UserError(f"num_repeats must be at least 1, not {num_repeats}.")
    order = Draws(seed, "order", epoch).permutation(n)[0] if shuffle else np.arange(n, dtype=np.int64)
    repeated = np.repeat(order, num_repeats)
    return repeated[:n] if truncated else repeated
