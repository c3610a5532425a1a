"""The plan of a run: which samples each optimiser step takes, and in what shape, from the seed alone.

Ranks, micro-batches and workers only slice this plan, so none of them changes the result, and any step can be looked
up without replaying the ones before it.
"""

from __future__ import annotations

import itertools
from typing import Callable

import numpy as np

from maskwork.config.schema.training import ScheduleSettings
from maskwork.datasets.draws import Draws
from maskwork.datasets.samplers.multiscale import GrowingScales
from maskwork.datasets.samplers.order import Balance, EpochOrder, full_batch
from maskwork.datasets.samplers.shapes import ShapeMenu
from maskwork.errors import UserError
from maskwork.geometry import Shape, Step
from maskwork.wording import pluralise

_MAX_EPOCH = 2**29  # its order is held in memory


class StepPlan:
    """With one batch size an epoch drops its remainder. A multi-scale epoch fills its last batch from its start."""

    def __init__(
        self,
        menu: ShapeMenu,
        length: ScheduleSettings,
        samples: int,
        steps_per_call: int = 1,
        flags_for_batch: Callable[[int], str] = "--global_batch_size {}".format,
        balance: Balance | None = None,
    ) -> None:
        sampler, self.seed = menu.settings, length.seed
        self._order = EpochOrder(
            self.seed,
            sampler.num_repeats,
            sampler.truncated_repeat_aug_sampler,
            sampler.start_shuffling_from_epoch,
            balance,
        )
        self.menu, self._samples, self._epoch_length = menu, samples, self._order.length(samples)
        self._last_order: tuple[int, np.ndarray] | None = None
        if samples * sampler.num_repeats > _MAX_EPOCH:
            raise UserError(
                f"An epoch has {samples * sampler.num_repeats:,} samples, and the limit is {_MAX_EPOCH:,}. "
                "Lower --num_repeats or --num_clips, and raise --epochs instead."
            )
        if self._epoch_length < menu.largest_batch:
            fits = 2 ** (max(1, menu.batch * self._epoch_length // menu.largest_batch).bit_length() - 1)
            more_clips = " Each video can also give several samples, with --num_clips." if menu.shapes[0].frames else ""
            raise UserError(
                f"The data has {pluralise(self._epoch_length, 'training sample')}, fewer than one batch of "
                f"{menu.largest_batch}. Add data, or lower the batch, as in {flags_for_batch(fits)}.{more_clips}"
            )
        self._listed = self._list_steps(menu.scales, length) if menu.scales else None
        if self._listed is not None:
            steps = len(self._listed)
        else:
            steps = length.epochs * (self._epoch_length // menu.batch) if length.max_steps is None else length.max_steps
        self.steps = steps - steps % steps_per_call
        if steps and not self.steps:
            raise UserError(
                f"The run has {pluralise(steps, 'step')}, fewer than one call takes. Use --device_iterations {steps}."
            )

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_last_order": None}

    def shapes(self) -> list[Shape]:
        """Every shape that the run can have. Each is one graph on an IPU."""
        reached = 1 + (int(self._listed[:, 2].max(initial=0)) if self._listed is not None else 0)
        return list(dict.fromkeys(shape for table in self.menu.tables[:reached] for shape in table))

    def step(self, number: int) -> Step:
        """Steps are numbered from 0."""
        if self._listed is not None:
            epoch, position, stage, row, seen = self._listed[number].tolist()
            shape = self.menu.tables[stage][row]
            return Step(epoch, position, shape, (seen - shape.batch) / int(self._listed[self.steps - 1, 4]))
        epoch, place = divmod(number, self._epoch_length // self.menu.batch)
        shape = self.menu.choose(self.seed, number, self.steps)
        return Step(epoch, place * shape.batch, shape, number / self.steps)

    def indices(self, step: Step) -> np.ndarray:
        """The step's global batch."""
        if self._last_order is None or self._last_order[0] != step.epoch:
            self._last_order = step.epoch, self._order.of(self._samples, step.epoch)
        return full_batch(self._last_order[1], step.position, step.shape.batch)

    def _list_steps(self, scales: GrowingScales, length: ScheduleSettings) -> np.ndarray:
        """Per step: epoch, position, table, row and samples seen after it. With varying batches there is no formula."""
        chunks = (Draws(self.seed, "shape", chunk).uniform(4096)[0].tolist() for chunk in itertools.count())
        draws, tables = itertools.chain.from_iterable(chunks), self.menu.tables
        steps: list[tuple[int, ...]] = []
        epoch = position = seen = stage = row = 0
        while epoch < length.epochs if length.max_steps is None else len(steps) < length.max_steps:
            if len(steps) % self.menu.settings.shape_steps == 0:
                stage = scales.stage(epoch)
                row = int(next(draws) * len(tables[stage]))
            batch = tables[stage][row].batch
            seen += batch
            steps.append((epoch, position, stage, row, seen))
            position += batch
            if position >= self._epoch_length:
                epoch, position = epoch + 1, 0
        return np.array(steps, np.int64).reshape(-1, 5)
