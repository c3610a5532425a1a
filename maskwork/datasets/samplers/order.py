"""The order in which an epoch visits the samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskwork.datasets.draws import Draws


class Balance(NamedTuple):
    """The samples of each class. A sample with several labels is in several, and those with none are one more."""

    members: np.ndarray  # class by class
    sizes: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, classes: np.ndarray, count: int) -> Balance:
        """From a pair of a sample and a class, for each class that each of so many samples has."""
        without = np.setdiff1d(np.arange(count), rows)
        rows, classes = np.concatenate([rows, without]), np.concatenate([classes, np.full(len(without), -1)])
        return cls(rows[classes.argsort(kind="stable")], np.unique(classes, return_counts=True)[1])

    def drawn(self, order: np.ndarray, draws: Draws) -> np.ndarray:
        """For a permutation of the epoch's places. The classes take turns, and each goes round its samples."""
        count, starts = len(self.sizes), self.sizes.cumsum() - self.sizes
        shuffled = self.members[np.lexsort([draws.bits(len(self.members))[0], np.arange(count).repeat(self.sizes)])]
        classes = draws.child("classes").permutation(count)[0][order % count]
        return shuffled[starts[classes] + order // count % self.sizes[classes]]


class EpochOrder(NamedTuple):
    """Each sample comes `num_repeats` times in a row. `truncated` cuts the epoch back to the data's length."""

    seed: int
    num_repeats: int = 1
    truncated: bool = False
    shuffle_from: float = 0  # the first epoch that is shuffled
    balance: Balance | None = None

    def length(self, samples: int) -> int:
        return samples if self.truncated else samples * self.num_repeats

    def of(self, samples: int, epoch: int) -> np.ndarray:
        """int64 sample indices."""
        shuffled = epoch >= self.shuffle_from or self.balance is not None
        order = Draws(self.seed, "order", epoch).permutation(samples)[0] if shuffled else np.arange(samples)
        if self.balance:
            order = self.balance.drawn(order, Draws(self.seed, "balance", epoch))
        return order.repeat(self.num_repeats)[: self.length(samples)]


def full_batch(order: np.ndarray, first: int, size: int) -> np.ndarray:
    """A batch that passes the end of the epoch is filled from its start."""
    return order[np.arange(first, first + size) % len(order)]
