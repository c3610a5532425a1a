"""The plan of a run: which samples each optimiser step takes, and in what shape, from the seed alone.

Ranks, micro-batches and workers only slice this plan, so none of them changes the result, and any step can be looked
up without replaying the ones before it.
"""

from __future__ import annotations

import bisect
import copy
import itertools
from typing import NamedTuple

import numpy as np

from maskwork.config.schema.tasks import TrainConfig
from maskwork.datasets.draws import Draws
from maskwork.datasets.samplers.multiscale import grown_range, shape_table
from maskwork.datasets.samplers.order import epoch_order
from maskwork.datasets.samplers.views import ratio_probabilities
from maskwork.errors import UserError
from maskwork.geometry import Shape

_MIN_RISING_PATCHES = 3  # on a side: a smaller grid leaves a mask nothing to keep


class Step(NamedTuple):
    epoch: int
    position: int  # of its first sample in the epoch
    shape: Shape
    progress: float  # the share of the run's samples that came before


def _sizes(config: TrainConfig, batch: int, growth: int) -> list[tuple[int, int, int]]:
    """(height, width, global batch) for the sampler to choose from, after the range has grown so many times."""
    assert config.patch_size is not None and config.input_size is not None
    if config.sampler == "views":
        return [(height, width, batch) for height, width in config.resolutions]
    if config.sampler == "rising":
        patch, (height, width) = config.patch_size, config.input_size

        def scaled(side: int, scale: float) -> int:
            return min(side, max(_MIN_RISING_PATCHES, round(side * scale / patch)) * patch)

        return [(scaled(height, scale), scaled(width, scale), batch) for scale in (*config.rising_scales, 1.0)]
    if config.sampler == "multiscale":
        factors = config.min_scale_inc_factor, config.max_scale_inc_factor
        smallest, largest = grown_range(config.min_crop_size, config.max_crop_size, growth, *factors)
        table = shape_table(
            base=config.input_size,
            batch_size=batch,
            min_size=smallest,
            max_size=largest,
            max_n_scales=config.max_n_scales,
            check_scale=config.check_scale,
        )
        return [(h, w, max(1, n // config.batch_multiple) * config.batch_multiple) for h, w, n in table]
    return [(*config.input_size, batch)]


def _growth_epochs(config: TrainConfig) -> list[int]:
    return sorted(set(config.ep_intervals)) if config.sampler == "multiscale" and config.scale_inc else []


def shape_tables(config: TrainConfig) -> list[list[Shape]]:
    """The shapes to choose from: one table, and another for each time that a multi-scale range grows."""
    assert config.global_batch_size is not None
    lengths = config.frames or [0]
    return [
        [Shape(h, w, frames, n) for h, w, n in _sizes(config, config.global_batch_size, growth) for frames in lengths]
        for growth in range(len(_growth_epochs(config)) + 1)
    ]


class StepPlan:
    """With one batch size an epoch drops its remainder. A multi-scale epoch fills its last batch from its start."""

    def __init__(self, config: TrainConfig, samples: int, steps_per_call: int = 1) -> None:
        self._config, self._samples = config, samples
        self._tables = shape_tables(config)
        self._growth_epochs = _growth_epochs(config)
        self._epoch_length = samples * (1 if config.truncated_repeat_aug_sampler else config.num_repeats)
        self._order: tuple[int, np.ndarray] | None = None
        self._walked: np.ndarray | None = None

        largest = max(shape.batch for table in self._tables for shape in table)
        if self._epoch_length < largest:
            more_clips = " Each video can also give several samples, with --num_clips." if config.frames else ""
            raise UserError(
                f"The data has {self._epoch_length} training samples, fewer than one batch of {largest}. "
                f"Add data, or lower the batch, as in --global_batch_size {self._fitting_batch(largest)}.{more_clips}"
            )
        if config.sampler == "multiscale":
            self._walked = self._walk()
            steps = len(self._walked)
        else:
            self._steps_per_epoch = self._epoch_length // largest
            steps = config.epochs * self._steps_per_epoch if config.max_steps is None else config.max_steps
        self.steps = steps - steps % steps_per_call
        if steps and not self.steps:
            raise UserError(f"The run has {steps} steps, fewer than one call takes. Use --device_iterations {steps}.")

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_order": None}

    def shapes(self) -> list[Shape]:
        """Every shape that the run can have. Each is one graph on an IPU."""
        reached = 1 + (int(self._walked[:, 2].max(initial=0)) if self._walked is not None else 0)
        return list(dict.fromkeys(shape for table in self._tables[:reached] for shape in table))

    def holding(self, shape: Shape) -> StepPlan:
        """The same data in one shape only."""
        held = copy.copy(self)
        held._tables, held._walked, held._steps_per_epoch = [[shape]], None, self._epoch_length // shape.batch
        return held

    def step(self, number: int) -> Step:
        """Steps are numbered from 0."""
        if self._walked is not None:
            epoch, position, growth, row, seen = self._walked[number].tolist()
            shape = self._tables[growth][row]
            return Step(epoch, position, shape, (seen - shape.batch) / int(self._walked[self.steps - 1, 4]))
        epoch, place = divmod(number, self._steps_per_epoch)
        shape = self._tables[0][self._row(number // self._config.shape_steps)]
        return Step(epoch, place * shape.batch, shape, number / self.steps)

    def indices(self, step: Step) -> np.ndarray:
        """The step's global batch."""
        if self._order is None or self._order[0] != step.epoch:
            config = self._config
            order = epoch_order(
                self._samples,
                config.seed,
                step.epoch,
                shuffle=step.epoch >= config.start_shuffling_from_epoch,
                num_repeats=config.num_repeats,
                truncated=config.truncated_repeat_aug_sampler,
            )
            self._order = step.epoch, order
        return self._order[1][np.arange(step.position, step.position + step.shape.batch) % self._epoch_length]

    def _fitting_batch(self, largest: int) -> int:
        assert self._config.global_batch_size is not None
        return 2 ** (max(1, self._config.global_batch_size * self._epoch_length // largest).bit_length() - 1)

    def _row(self, hold: int) -> int:
        """The table's row for the `hold`-th stretch of `shape_steps` steps."""
        config, rows = self._config, len(self._tables[0])
        if rows == 1:
            return 0
        lengths = max(1, len(config.frames))
        for_size, for_length = Draws(config.seed, "shape", hold).uniform(2)[0]
        size = 0
        if config.sampler == "rising":  # counted back from the end, so that even the shortest run ends at full size
            sizes, holds = rows // lengths, -(-self.steps // config.shape_steps)
            size = sizes - 1 - (holds - 1 - hold) * sizes // holds
        elif config.sampler == "views":
            odds = ratio_probabilities(len(config.resolutions), config.ratio_weights)
            size = int(np.searchsorted(np.cumsum(odds)[:-1], for_size, side="right"))
        return size * lengths + int(for_length * lengths)

    def _walk(self) -> np.ndarray:
        """Per step: epoch, position, table, row and samples seen after it. With varying batches there is no formula."""
        config = self._config
        chunks = (Draws(config.seed, "shape", chunk).uniform(4096)[0].tolist() for chunk in itertools.count())
        draws = itertools.chain.from_iterable(chunks)
        steps: list[tuple[int, ...]] = []
        epoch = position = seen = growth = row = 0
        while epoch < config.epochs if config.max_steps is None else len(steps) < config.max_steps:
            if len(steps) % config.shape_steps == 0:
                growth = bisect.bisect_right(self._growth_epochs, epoch)
                row = int(next(draws) * len(self._tables[growth]))
            batch = self._tables[growth][row].batch
            seen += batch
            steps.append((epoch, position, growth, row, seen))
            position += batch
            if position >= self._epoch_length:
                epoch, position = epoch + 1, 0
        return np.array(steps, np.int64).reshape(-1, 5)
