"""The one training loop, for every method and back end: schedules, logging, checks, checkpoints and recovery."""

from __future__ import annotations

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import torch

from maskwork.config.schema.execution import RunSettings
from maskwork.core.backends.base import Backend, FeedsTraining, Steps
from maskwork.core.optim.schedule import Schedule
from maskwork.core.run import checkpoints, run_folder
from maskwork.core.run.checkpoints import Checkpoint, Progress, list_checkpoints, newest_checkpoint
from maskwork.core.run.interrupts import Interrupts
from maskwork.core.run.meter import Meter
from maskwork.core.weights.model_file import Weights
from maskwork.errors import RunFailed, UserError

log = logging.getLogger(__name__)

MAX_RECOVERIES = 3
CHECKPOINT_SECONDS = 600
BLANK_INPUT = "The input is nearly constant. Look at it with `maskwork inspect`, and check the files and --pixel_range."
_ADVICE = (
    "Lower --lr or --loss_scale, lengthen --warmup_epochs, or try --clip_grad 1 or --precision float32, in a new run. "
    "The checkpoints hold only finite weights."
)


@dataclass
class Trainer:
    """`path` is the run folder, or None to save nothing.

    `report` gets each logged record, in the process that writes.
    `evaluate` gets the step, in every process, at each multiple of `eval_every`.
    """

    config: RunSettings
    schedule: Schedule
    backend: Backend
    feed: FeedsTraining
    progress: Progress
    path: Path | None
    report: Callable[[dict[str, Any]], None]
    evaluate: Callable[[int], object]
    input_is_blank: bool = False

    def __post_init__(self) -> None:
        self._losses: list[torch.Tensor] = []  # of the latest steps, left on the device until they are needed
        self._saved_at, self._writer = time.monotonic(), ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None  # the last checkpoint, which is written while training goes on
        self.meter, self._advice = Meter(self.backend), BLANK_INPUT if self.input_is_blank else _ADVICE

    def run(self) -> int:
        """Train to the end. Returns 0, or the signal that stopped the run once it was saved."""
        self.feed.bad_files.indices.update(self.progress.bad_files)
        try:
            with Interrupts() as self._interrupts:
                if self._needs_first_checkpoint():
                    self._save()
                stopped_by = self._begin()
                self.meter = Meter(self.backend)
                while self.progress.step < self.feed.steps and not stopped_by:
                    if self.progress.step == self._prepared_until:
                        with self.meter.paused():
                            self.backend.end()
                            stopped_by = self._begin()
                    stopped_by = stopped_by or self._advance(self._interrupts)
                self._finish_writing()
        finally:
            self.backend.end()
            self._writer.shutdown()  # the folder stays locked until then
        return stopped_by

    def _needs_first_checkpoint(self) -> bool:
        """To go back to, or because the run starts from another run's checkpoint, or will take no step at all."""
        wanted = not self.backend.skips_bad_steps or self.progress.step > 0 or not self.feed.steps
        path = self.path
        return wanted and path is not None and self.backend.group.on_writer(lambda: not list_checkpoints(path))

    def _begin(self) -> int:
        """Returns the signal, if one came while the feed was making what the steps need. The run is saved then."""
        first, backend = self.progress.step, self.backend
        self._prepared_until = self.feed.steps
        if first < self.feed.steps:
            if not backend.execution.synthetic:
                self._prepared_until = self.feed.prepare(first, backend.steps_per_call, lambda: self._interrupts.signal)
                if signal := max(backend.group.gather(self._interrupts.signal if self._prepared_until == first else 0)):
                    if not self._losses or self._check_losses():
                        self._save()
                    return signal
            backend.begin(self.feed, Steps(first, self._prepared_until, frozenset(self.progress.skipped_steps)))
        return 0

    def _advance(self, interrupts: Interrupts) -> int:
        """One call of the back end, and whatever falls due after it."""
        config, backend, first = self.config, self.backend, self.progress.step
        planned, done = self.feed.step(first), first + backend.steps_per_call
        rates = self.schedule.at(planned.progress)
        if first in self.progress.skipped_steps:
            self._losses.append(torch.full([backend.steps_per_call], math.nan))
        else:
            self._losses.append(backend.step(rates))
            self.meter.samples += planned.shape.batch * backend.steps_per_call
        self.progress.step = done

        def passed(every: int | None) -> bool:
            return done // every > first // every if every else False

        stop, overdue = self._agree_with_others(interrupts.signal)
        last = done == self.feed.steps
        logs = first == 0 or last or passed(config.print_freq)
        evaluates = passed(config.eval_every) and not (last or backend.execution.synthetic)
        saves = last or stop or overdue or passed(config.checkpoint_steps) or self._ends_saved_epoch(planned.epoch)
        if not (logs or evaluates or saves or not self.meter.laps or not backend.skips_bad_steps):
            return 0
        if not self._check_losses():
            return self._go_back(first)
        if logs or not self.meter.laps:
            figures = self.meter.lap()
            loss = None if first in self.progress.skipped_steps else self.progress.last_loss
            if logs:
                self._log({"step": done, "epoch": planned.epoch, "loss": loss, "lr": rates.lr, **figures})
        with self.meter.paused():
            if evaluates:
                self.evaluate(done)
            if stop:
                backend.end()
            if saves and not self._save():
                return self._go_back(first)
        return 0 if last else stop

    def _agree_with_others(self, signal: int) -> tuple[int, bool]:
        """Agree with the other processes on bad files, on stopping, and on whether a timed checkpoint is due."""
        backend, timed = self.backend, not (self.config.checkpoint_steps or self.config.saveckp_freq)
        overdue = timed and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        failure = self._writing.exception() if self._writing and self._writing.done() else None
        own = signal, overdue, backend.bad_files, backend.gave_up_loading, failure
        signals, overdues, bad, gave_up, failures = zip(*backend.group.gather(own))
        if failures[0]:
            raise failures[0]
        self.feed.bad_files.add(index for part in bad for index in part)
        backend.bad_files = []
        if any(gave_up):
            raise UserError("Almost none of the files can be read. Check that the data is there, and resume the run.")
        return max(signals), any(overdues)

    def _ends_saved_epoch(self, epoch: int) -> bool:
        every = self.config.saveckp_freq
        return bool(every and (epoch + 1) % every == 0 and self.feed.step(self.progress.step).epoch > epoch)

    def _check_losses(self) -> bool:
        """Fetch the waiting losses and account for non-finite ones. False means that the weights are spoilt."""
        progress, losses = self.progress, torch.cat([loss.float() for loss in self._losses]).tolist()
        self._losses = []
        for number, loss in enumerate(losses, progress.step - len(losses)):
            if math.isfinite(loss):
                progress.first_loss = loss if progress.first_loss is None else progress.first_loss
                progress.last_loss = loss
            elif number not in progress.skipped_steps and not self.backend.execution.synthetic:
                if not self.backend.skips_bad_steps:
                    return False
                log.warning("Step %d had a non-finite loss or gradient, and was skipped.", number + 1)
                progress.skipped_steps.append(number)
                streak = min(MAX_RECOVERIES + 1, self.feed.steps)
                if progress.skipped_steps[-streak:] == list(range(number - streak + 1, number + 1)):
                    raise RunFailed(f"{streak} steps in a row were non-finite. {self._advice}")
        return True

    def _go_back(self, first: int) -> int:
        """The update has already happened, so return to the last checkpoint and leave those samples out."""
        spoilt = self.progress
        self._finish_writing()
        if spoilt.rollbacks == MAX_RECOVERIES or not (self.path and (checkpoint := newest_checkpoint(self.path))):
            raise RunFailed(f"Step {first + 1} was non-finite, after {spoilt.rollbacks} recoveries. {self._advice}")
        log.warning("Step %d was non-finite. Going back to step %d, to skip it.", first + 1, checkpoint.progress.step)
        suspects = [*range(first, spoilt.step)]
        if first - 1 in spoilt.skipped_steps:  # skipping did not help: the update before those steps was the bad one
            taken = Steps(checkpoint.progress.step, first, frozenset(spoilt.skipped_steps))
            suspects += list(taken)[-self.backend.steps_per_call :]
        skipped = sorted({*spoilt.skipped_steps, *suspects})
        update = {"settings": spoilt.settings, "skipped_steps": skipped, "rollbacks": spoilt.rollbacks + 1}
        self.progress = checkpoint.progress.model_copy(update=update)
        self.backend.end()
        self.backend.restore(checkpoint.weights.tensors, checkpoint.state)
        if self.backend.group.is_writer:
            run_folder.rewind(self.path, self.progress.step)
        return self._begin()

    def _log(self, record: dict[str, Any]) -> None:
        if not self.backend.group.is_writer:
            return
        if self.path:
            run_folder.append_line(self.path / run_folder.METRICS, record)
        self.report({**record, "loss": None} if self.backend.execution.synthetic else record)

    def _save(self) -> bool:
        """False means that the weights or the optimiser's state are not finite, and nothing was written."""
        if (path := self.path) is None:
            return True
        self._finish_writing()  # so that there is never more than one copy waiting
        weights, state, keep = self.backend.weights(), self.backend.state(), self.config.keep_checkpoints
        self.progress.bad_files = sorted(self.feed.bad_files.indices)
        checkpoint = Checkpoint(Weights(self.backend.method.spec, weights), state, self.progress.model_copy(deep=True))

        def start_writing() -> bool:
            # A finite sum proves it in a fraction of the time.
            if finite := all(t.sum().isfinite() or t.isfinite().all() for t in (*weights.values(), *state.values())):
                self._writing = self._writer.submit(checkpoints.write_checkpoint, path, checkpoint, keep)
            return finite

        self._saved_at = time.monotonic()
        return self.backend.group.on_writer(start_writing)

    def _finish_writing(self) -> None:
        if failure := self.backend.group.gather(self._writing.exception() if self._writing else None)[0]:
            raise failure
