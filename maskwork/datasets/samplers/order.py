"""The order in which an epoch visits the samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskwork.datasets.draws import Draws


class EpochOrder(NamedTuple):
    """Each sample comes `num_repeats` times in a row. `truncated` cuts the epoch back to the data's length."""

    seed: int
    num_repeats: int = 1
    truncated: bool = False
    shuffle_from: float = 0  # the first epoch that is shuffled

    def length(self, samples: int) -> int:
        return samples if self.truncated else samples * self.num_repeats

    def of(self, samples: int, epoch: int) -> np.ndarray:
        """int64 sample indices."""
        shuffled = epoch >= self.shuffle_from
        order = Draws(self.seed, "order", epoch).permutation(samples)[0] if shuffled else np.arange(samples)
        return order.repeat(self.num_repeats)[: self.length(samples)]


def full_batch(order: np.ndarray, first: int, size: int) -> np.ndarray:
    """A batch that passes the end of the epoch is filled from its start."""
    return order[np.arange(first, first + size) % len(order)]
