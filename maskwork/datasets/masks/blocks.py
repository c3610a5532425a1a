"""Rectangular blocks on a token grid: their sizes, the tokens they cover, and layouts that leave a context."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Sequence

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.budgets import lengths
from maskwork.errors import UserError

ATTEMPTS = 32  # random layouts tried for one sample before its blocks are stacked in a corner
TRIAL_SAMPLES = 512  # masks drawn at construction, to judge the settings and choose budgets
MAX_STACKED_SHARE = 0.05  # settings that need the corner more often are refused


def between(bounds: Sequence[float], draws: Draws) -> np.ndarray:
    """One uniform number per row."""
    return bounds[0] + (bounds[1] - bounds[0]) * draws.uniform()


class BlockShape(NamedTuple):
    """The distribution of a block's height and width."""

    grid: Sequence[int]
    scale: tuple[float, float]
    ratio: tuple[float, float] = (1.0, 1.0)

    def draw(self, draws: Draws) -> np.ndarray:
        """int64 `[rows, 2]`."""
        area = np.floor(math.prod(self.grid) * between(self.scale, draws.child("scale")))
        return self._sides(area, between(self.ratio, draws.child("ratio")))

    def possible(self) -> np.ndarray:
        """int64 `[n, 2]`: every size that can be drawn, however rarely."""
        smallest, largest = (math.floor(math.prod(self.grid) * share) for share in self.scale)
        area = np.arange(max(smallest, 1), max(largest, 1) + 1)[:, None]
        # A side changes only where it is rounded from a half, so one ratio between each two such points is enough.
        halves = (np.arange(max(self.grid) + 1) + 0.5) ** 2
        ends = np.broadcast_to(self.ratio, (len(area), 2))
        points = np.sort(np.hstack([halves / area, area / halves, ends]).clip(*self.ratio))
        sizes = self._sides(area, (points[:, 1:] + points[:, :-1]) / 2)
        seen = np.zeros(np.add(self.grid, 1), bool)
        seen[sizes[..., 0], sizes[..., 1]] = True
        seen[1, 1] |= smallest == 0
        return np.argwhere(seen)

    def _sides(self, area: np.ndarray, ratio: np.ndarray) -> np.ndarray:
        exact = np.sqrt(np.stack([area * ratio, area / ratio], axis=-1))
        return np.rint(exact).clip(1, self.grid).astype(np.int64)


def spans(length: int, sizes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """bool `[B, blocks, length]`: runs of `sizes` `[B]`, at `places` `[B, blocks]` from 0 (first) to 1 (last)."""
    room = length - sizes[:, None]
    starts = np.minimum((places * (room + 1)).astype(np.int64), room)
    before = np.tri(length + 1, length, -1, dtype=bool)
    return before.take(starts + sizes[:, None], axis=0) ^ before.take(starts, axis=0)


def rectangles(grid: Sequence[int], sizes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """bool `[B, blocks, H*W]`, from `sizes` `[B, 2]` and `places` `[B, blocks, 2]`."""
    rows, columns = (spans(grid[axis], sizes[:, axis], places[..., axis]) for axis in range(2))
    return (rows[..., :, None] & columns[..., None, :]).reshape(*places.shape[:2], math.prod(grid))


class Regions(NamedTuple):
    """The tokens of each context and target, as bool `[B, blocks, N]`."""

    context: np.ndarray
    target: np.ndarray


class Layout(ABC):
    """Places blocks at random until enough context is left.

    A subclass checks at construction that its `stacked` places work for every block size, so no draw can fail.
    """

    places_shape: tuple[int, int]  # blocks, axes
    min_keep: int  # every context needs more tokens than this

    @abstractmethod
    def sizes(self, draws: Draws) -> np.ndarray:
        """The block sizes that `paint` takes, one set per row."""

    @abstractmethod
    def paint(self, sizes: np.ndarray, places: np.ndarray) -> Regions:
        """The regions that blocks of these sizes make at these places."""

    @abstractmethod
    def stacked(self, corner: np.ndarray) -> np.ndarray:
        """The places that leave the most context: every target in `corner`, which is 0 or 1 `[B, 1, axes]`."""

    def draw(self, step_draws: Draws, sample_draws: Draws) -> Regions:
        return self._search(step_draws, sample_draws)[0]

    def trial(self, cure: str) -> Regions:
        """Masks from many steps, the same in every run. Refuses settings that rarely leave room for a context."""
        draws = Draws("trial", np.arange(TRIAL_SAMPLES))
        regions, stacked = self._search(draws, draws)
        if stacked > MAX_STACKED_SHARE * TRIAL_SAMPLES:
            raise UserError(
                f"The targets leave too little context: {stacked / TRIAL_SAMPLES:.0%} of samples found no room "
                f"in {ATTEMPTS} random layouts. {cure}"
            )
        return regions

    def _search(self, step_draws: Draws, sample_draws: Draws) -> tuple[Regions, int]:
        """The regions, and how many samples had their blocks stacked."""
        sizes = self.sizes(step_draws.child("sizes"))
        sizes = np.broadcast_to(sizes, (len(sample_draws), *sizes.shape[1:]))
        regions = self.paint(sizes, sample_draws.child("places", 0).uniform(*self.places_shape))
        rows = np.flatnonzero(self._starved(regions))
        for attempt in range(1, ATTEMPTS + 1):
            if not len(rows):
                return regions, 0
            places = sample_draws.rows(rows).child("places", attempt).uniform(*self.places_shape)
            if attempt == ATTEMPTS:
                places = self.stacked(places[:, :1].round())
            again = self.paint(sizes[rows], places)
            regions.context[rows], regions.target[rows] = again
            tried, rows = len(rows), rows[self._starved(again)]
        return regions, tried

    def _starved(self, regions: Regions) -> np.ndarray:
        return lengths(regions.context).min(axis=-1) <= self.min_keep
