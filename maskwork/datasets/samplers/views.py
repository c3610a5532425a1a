"""Batches whose samples share one aspect ratio and one number of views, so that they stack."""

from __future__ import annotations

from itertools import product, repeat
from typing import Iterator, Sequence, Sized

import numpy as np

from maskwork.datasets.arguments import rank_in, whole
from maskwork.datasets.draws import Draws
from maskwork.datasets.samplers.order import EpochOrder
from maskwork.errors import UserError


def ratio_probabilities(pool_size: int, weights: Sequence[float] | None = None) -> np.ndarray:
    """How often each aspect ratio is drawn. By default the first half are twice as likely as the rest."""
    favoured = np.arange(whole("pool_size", pool_size)) < pool_size // 2
    shares = favoured + 1.0 if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (pool_size,) or not (shares >= 0).all() or not 0 < shares.sum() < np.inf:
        raise UserError(f"ratio_weights must be {pool_size} numbers, none negative and not all 0, not {weights!r}.")
    return shares / shares.sum()


def draw_ratios(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    edges = probabilities.cumsum()
    return np.searchsorted(edges / edges[-1], uniform, side="right")


def round_to_multiple(total: int, multiple: int, up: bool = False) -> int:
    """`total` rounded down, or up, to a multiple."""
    whole("multiple", multiple)
    return total + -total % multiple if up else total - total % multiple


class AspectViewBatchSampler:
    """Yields lists of `(sample index, ratio index, view count)`. `batch_size` is per rank.

    View counts are drawn from `min_view_size` to `max_view_size` inclusive, or from the list `view_counts`.
    At each step all ranks have the same ratio and count, and different samples.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        pool_size: int,
        min_view_size: int | None = None,
        max_view_size: int | None = None,
        world_size: int = 1,
        *,
        drop_last: bool = True,
        rank: int | None = None,
        seed: int = 788,
        ratio_weights: Sequence[float] | None = None,
        view_counts: Sequence[int] | None = None,
    ) -> None:
        self.samples = len(dataset)
        self.rank, self.world_size = rank_in(world_size, rank), world_size
        self.step_size = whole("batch_size", batch_size) * world_size
        self.probabilities = ratio_probabilities(pool_size, ratio_weights)
        self.view_counts = _view_counts(min_view_size, max_view_size, view_counts)
        self.seed = whole("seed", seed, least=0)
        self.steps, rest = divmod(self.samples, self.step_size)
        if not drop_last and rest >= world_size:  # a last step needs a sample for every rank
            self.steps += 1
        if not self.steps:
            raise UserError(
                f"The dataset has {self.samples} samples, too few for batch_size {batch_size} on {world_size} rank(s). "
                "Lower batch_size, pass drop_last=False, or add samples."
            )
        self.epoch: int | None = None
        self.start = 0

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Select the epoch's order and shapes. To resume within it, `start` passes over that many batches."""
        self.epoch, self.start = whole("epoch", epoch, least=0), whole("start", start, least=0)

    def shapes(self) -> list[tuple[int, int]]:
        """Every `(ratio index, view count)` that can occur."""
        return list(product(np.flatnonzero(self.probabilities).tolist(), sorted(set(self.view_counts))))

    def __len__(self) -> int:
        return max(0, self.steps - self.start)

    def __iter__(self) -> Iterator[list[tuple[int, int, int]]]:
        if self.epoch is None:
            raise UserError("Call set_epoch(epoch) before each epoch, so that epochs differ.")
        order = EpochOrder(self.seed).of(self.samples, self.epoch)
        for_ratio, for_views = Draws(self.seed, "shapes", self.epoch).uniform(2, self.steps)[0]
        ratios = draw_ratios(self.probabilities, for_ratio).tolist()
        views = np.take(self.view_counts, (for_views * len(self.view_counts)).astype(np.int64)).tolist()
        for step in range(self.start, self.steps):
            batch = order[step * self.step_size : (step + 1) * self.step_size][self.rank :: self.world_size]
            yield list(zip(batch.tolist(), repeat(ratios[step]), repeat(views[step])))


def _view_counts(least: int | None, most: int | None, listed: Sequence[int] | None) -> list[int]:
    if listed is None:
        least = whole("min_view_size", least)
        return list(range(least, whole("max_view_size", most, least) + 1))
    if least is not None or most is not None or not len(listed):
        raise UserError("Give either min_view_size and max_view_size, or one or more view_counts.")
    return [whole("view_counts", count) for count in listed]
