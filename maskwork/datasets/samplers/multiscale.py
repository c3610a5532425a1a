"""Batches that change resolution, each sized to hold about the same number of pixels."""

from __future__ import annotations

import bisect
import math
from itertools import repeat
from typing import Any, Iterable, Iterator, Sequence, Tuple

import numpy as np

from maskwork.datasets.arguments import Sides, rank_in, sides, whole
from maskwork.datasets.draws import Draws
from maskwork.datasets.samplers.order import EpochOrder, full_batch
from maskwork.errors import UserError
from maskwork.geometry import Size

Scale = Tuple[int, int, int]  # height, width, batch size


def shape_table(
    *, base: Sides, batch_size: int, min_size: Sides, max_size: Sides, max_n_scales: int, check_scale: int
) -> list[Scale]:
    """The sorted shapes: `max_n_scales` sizes across the range and the base, in multiples of `check_scale`."""
    base = sides("crop_size", base)
    ranges = list(zip(sides("min_crop_size", min_size), sides("max_crop_size", max_size)))
    whole("batch_size", batch_size)
    whole("max_n_scales", max_n_scales)
    whole("check_scale", check_scale)
    for axis, (low, high) in zip(("height", "width"), ranges):
        if low > high:
            raise UserError(f"min_crop_size_{axis} ({low}) must not exceed max_crop_size_{axis} ({high}).")

    def paired(heights: Sequence[float], widths: Sequence[float]) -> set[Size]:
        return {(_snap(h, check_scale), _snap(w, check_scale)) for h, w in zip(sorted(heights), sorted(widths))}

    points = [np.linspace(low, high, max_n_scales).tolist() for low, high in ranges]
    base_size = paired(base[:1], base[1:])
    sizes = paired(*(values if side in values else [*values, side] for values, side in zip(points, base)))
    if not base_size <= sizes:  # the base's sides fell at different places in the two lists, and put them out of step
        sizes = paired(*points) | base_size
    pixels = math.prod(base) * batch_size
    return [(h, w, max(1, math.floor(round(pixels / (h * w), 2)))) for h, w in sorted(sizes)]


def _grown(size: Size, name: str, factor: float) -> Size:
    if not 0 <= factor < math.inf:
        raise UserError(f"{name} must be 0 or more, not {factor!r}.")
    return size[0] + math.floor(size[0] * factor), size[1] + math.floor(size[1] * factor)


def _snap(side: float, divisor: int) -> int:
    """The nearest multiple, or the next one where the nearest would lose over a tenth."""
    nearest = max(divisor, divisor * math.floor(side / divisor + 0.5))
    return nearest + divisor if nearest < 0.9 * side else nearest


class GrowingScales:
    """A table of scales to start with, and another for each of the `epochs` at which the range grows."""

    def __init__(
        self, low: Size, high: Size, epochs: Iterable[int], min_factor: float, max_factor: float, **table: Any
    ) -> None:
        self._epochs, self.tables = sorted(set(epochs)), []
        for increases in range(len(self._epochs) + 1):
            if increases and (low[0] > high[0] or low[1] > high[1]):
                raise UserError(
                    f"After {increases} increase(s) the smallest size, {low}, passes the largest, {high}. "
                    "Lower min_scale_inc_factor or raise max_scale_inc_factor."
                )
            self.tables.append(shape_table(min_size=low, max_size=high, **table))
            low = _grown(low, "min_scale_inc_factor", min_factor)
            high = _grown(high, "max_scale_inc_factor", max_factor)

    def stage(self, epoch: int) -> int:
        """Which table that epoch takes."""
        return bisect.bisect_right(self._epochs, epoch)


class MultiScaleBatchSampler:
    """Yields lists of `(height, width, index)`. `batch_size` is per rank, at the base size.

    An epoch is a function of the seed and its number, so all ranks agree on every batch's shape.
    """

    def __init__(
        self,
        n_data_samples: int,
        batch_size: int,
        is_training: bool = False,
        *,
        crop_size_height: int = 256,
        crop_size_width: int = 256,
        min_crop_size_height: int = 160,
        min_crop_size_width: int = 160,
        max_crop_size_height: int = 320,
        max_crop_size_width: int = 320,
        max_n_scales: int = 5,
        check_scale: int = 32,
        scale_inc: bool = False,
        ep_intervals: int | Sequence[int] = (40,),
        min_scale_inc_factor: float = 1.0,
        max_scale_inc_factor: float = 1.0,
        num_repeats: int = 1,
        truncated_repeat_aug_sampler: bool = False,
        start_shuffling_from_epoch: int = 0,
        use_shards: bool = False,
        disable_shuffle_sharding: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int = 1,
        ranks_per_node: int | None = None,
    ) -> None:
        self.n_data_samples = whole("n_data_samples", n_data_samples)
        self.is_training = is_training
        self.seed = whole("seed", seed, least=0)
        shuffle_from = whole("start_shuffling_from_epoch", start_shuffling_from_epoch, least=0)
        repeats = whole("num_repeats", num_repeats), truncated_repeat_aug_sampler
        self._order = EpochOrder(self.seed, *repeats, math.inf if disable_shuffle_sharding else shuffle_from)
        self.rank, self.world_size = rank_in(world_size, rank), world_size
        if disable_shuffle_sharding and not use_shards:
            raise UserError("disable_shuffle_sharding applies only with use_shards=True.")
        if use_shards and ranks_per_node is None and world_size > 1:
            raise UserError("use_shards gives each node a part of the data, so pass ranks_per_node too.")
        self.ranks_per_part = whole("ranks_per_node", ranks_per_node) if use_shards and world_size > 1 else world_size

        base = (whole("crop_size_height", crop_size_height), whole("crop_size_width", crop_size_width))
        epochs = [whole("ep_intervals", epoch, least=0) for epoch in np.atleast_1d(ep_intervals).tolist()]
        self._scales = GrowingScales(
            (min_crop_size_height, min_crop_size_width),
            (max_crop_size_height, max_crop_size_width),
            epochs if scale_inc and is_training else [],
            min_scale_inc_factor,
            max_scale_inc_factor,
            base=base,
            batch_size=batch_size,
            max_n_scales=max_n_scales,
            check_scale=check_scale,
        )
        self.tables = self._scales.tables if is_training else [[(*base, batch_size)]]
        self.set_epoch(0)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Select the epoch's order and sizes. To resume within it, `start` passes over that many batches."""
        self.epoch, self.start = whole("epoch", epoch, least=0), whole("start", start, least=0)

    def update_scales(self, epoch: int) -> None:
        """For loops that call it beside `set_epoch`: the sizes always follow from the epoch."""
        if epoch != self.epoch:
            self.set_epoch(epoch)

    @property
    def table(self) -> list[Scale]:
        """The shapes of the current epoch."""
        return self.tables[self._scales.stage(self.epoch)]

    def shapes(self) -> list[Scale]:
        """The shapes of all epochs, growth included."""
        return sorted({shape for table in self.tables for shape in table})

    def __len__(self) -> int:
        return len(self._batches(len(self._indices())))

    def __iter__(self) -> Iterator[list[tuple[int, int, int]]]:
        indices = self._indices()
        for height, width, first, end in self._batches(len(indices)).tolist():
            batch = full_batch(indices, first, end - first) if self.is_training else indices[first:end]
            yield list(zip(repeat(height), repeat(width), batch.tolist()))

    def _batches(self, samples: int) -> np.ndarray:
        """`[batches, 4]`: height, width, first position and end. The last may end past the samples."""
        table = np.array(self.table)
        most = math.ceil(samples / table[:, 2].min())
        shapes = table[(Draws(self.seed, "shapes", self.epoch).uniform(most)[0] * len(table)).astype(np.int64)]
        ends = shapes[:, 2].cumsum()
        firsts = ends - shapes[:, 2]
        return np.column_stack([shapes[:, :2], firsts, ends])[firsts < samples][self.start :]

    def _indices(self) -> np.ndarray:
        """This rank's samples. In training every rank has as many; in evaluation none is repeated."""
        local_rank = self.rank % self.ranks_per_part
        first_rank = self.rank - local_rank
        ranks = min(self.ranks_per_part, self.world_size - first_rank)
        share = math.ceil(self.n_data_samples / self.world_size)
        part = np.arange(first_rank * share, (first_rank + ranks) * share)
        if not self.is_training:
            return part[part < self.n_data_samples][local_rank::ranks]
        if ranks == self.world_size:  # one part for all: pad after the shuffle, so that the repeats vary
            part = part[: self.n_data_samples]
        order = self._order.of(len(part), self.epoch)
        padded = np.resize(order, math.ceil(len(order) / ranks) * ranks)
        return part[padded[local_rank::ranks]] % self.n_data_samples
