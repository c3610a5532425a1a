"""What a back end does for the trainer, and what it is fed with."""

from __future__ import annotations

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterable, Iterator, Protocol, Sequence, TypeVar

import torch
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.config.resolving.limits import machine_cores
from maskwork.core.backends.allocator import keep_freed_memory
from maskwork.core.backends.loading import load_batches
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.optim.schedule import Rates, Schedule
from maskwork.errors import CanGoOn, RunFailed, UserError
from maskwork.geometry import Shape, Step

_T = TypeVar("_T")
_MENDINGS = 3  # for one batch


class FeedsTraining(Protocol):
    """`maskwork.datasets.feeds` has the real one. It is picklable, and `collate` loads any run of tickets."""

    steps: int
    shapes: list[Shape]
    bad_files: Any  # its `indices`, and `add` for more of them

    @property
    def collate(self) -> Callable[[Sequence[Any]], Tensors]: ...
    def step(self, number: int) -> Step: ...
    def tickets(self, steps: Iterable[int], part: int = 0, parts: int = 1) -> Iterator[list[Any]]: ...
    def example(self, shape: Shape) -> Tensors: ...
    def prepare(self, first: int, steps_per_call: int, stop: Callable[[], object] = ...) -> int: ...
    def mend(self) -> bool: ...


class FeedsEvaluation(Protocol):
    def __len__(self) -> int: ...
    def batches(self, size: int, part: int = 0, parts: int = 1, pad: bool = False) -> list[list[int]]: ...
    def collate(self, numbers: Sequence[int]) -> Tensors: ...


@dataclass(frozen=True)
class Steps:
    """Step numbers from `start` up to `stop`, without those that are skipped. Unlike a generator, it can be pickled."""

    start: int
    stop: int
    skipped: frozenset[int] = frozenset()

    def __iter__(self) -> Iterator[int]:
        return (number for number in range(self.start, self.stop) if number not in self.skipped)

    def after(self, count: int) -> Steps:
        return Steps(next(itertools.islice(self, count, None), self.stop), self.stop, self.skipped)


class Group:
    """The processes of a run. This class is the group of one."""

    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    replicas: int | None = None  # over all processes, where the launcher decides it

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def gather(self, value: _T) -> list[_T]:
        """Every process's value, in every process."""
        return [value]

    def on_writer(self, action: Callable[[], _T]) -> _T:
        """Run `action` in the one process that writes. The others get its result, or its error."""
        outcome: Any = None
        try:
            outcome = action() if self.is_writer else None
        except (UserError, RunFailed, OSError) as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Leave the group."""


class Backend(ABC):
    """Runs one method on one kind of hardware. In a group, every process makes the same calls in the same order."""

    skips_bad_steps = True  # if not, a non-finite step has already spoilt the weights when it is reported
    left_out: str | None = None  # of the time that a real run would take
    host_device = "cpu"  # where checks beside training may run

    def __init__(self, method: Method, execution: Execution, group: Group, schedule: Schedule | None) -> None:
        """Without a schedule it only predicts."""
        keep_freed_memory()
        if torch.get_num_threads() > machine_cores():  # torch counts the host's cores, and not a container's quota
            torch.set_num_threads(machine_cores())
        self.method, self.execution, self.group, self.schedule = method, execution, group, schedule
        self.steps_per_call = execution.batch.steps_per_call
        self.compile_seconds = 0.0
        self.wait_seconds = 0.0
        self.bad_files: list[int] = []  # flagged by the loader, until the trainer takes them
        self.gave_up_loading = False

    @abstractmethod
    def begin(self, feed: FeedsTraining, steps: Steps) -> None:
        """Get ready to take these steps, in order."""

    @abstractmethod
    def step(self, rates: Rates) -> Tensor:
        """Take the next `steps_per_call` steps. Their losses over the global batch may still be on the device."""

    @abstractmethod
    def end(self) -> None:
        """Stop loading. Weights and state stay, and `begin` may be called again. Calling it twice is harmless."""

    @abstractmethod
    def weights(self) -> Tensors:
        """A float32 copy on the host of what the method stores."""

    @abstractmethod
    def state(self) -> Tensors:
        """A copy on the host of whatever else a checkpoint needs in order to continue exactly."""

    @abstractmethod
    def restore(self, weights: Tensors, state: Tensors) -> None:
        """Go back to what `weights` and `state` once returned. `begin` follows."""

    @abstractmethod
    def predict(self, feed: FeedsEvaluation) -> Iterator[Tensors]:
        """For each of this process's batches, logits or features as `output`, with `index`, `valid` and `bad`."""

    def compile_all(self, feed: FeedsTraining | None, validation: FeedsEvaluation | None) -> dict[str, Any]:
        """Compile every graph of the run and execute none, where that is a step of its own. Returns a summary."""
        raise UserError("--compile_only is for IPUs. Add --device ipu, or leave it out.")

    def close(self) -> None:
        """Give up the hardware."""
        self.end()

    def _predictions(
        self, feed: FeedsEvaluation, size: int, pad: bool, run: Callable[[Tensors], Tensor]
    ) -> Iterator[Tensors]:
        numbers = feed.batches(size, self.group.rank, self.group.size, pad)
        workers = min(self.execution.workers, max(0, len(numbers) - 1))
        with contextlib.closing(load_batches(numbers, feed.collate, workers, self.host_device == "cuda")) as batches:
            for batch in batches:  # copies, or each would keep a worker's shared memory, or all the tokens
                yield {name: t.clone() for name, t in {**batch, "output": run(batch)}.items() if name != "pixels"}

    def _mending(
        self, feed: FeedsTraining, load: Callable[[int], Generator[Tensors, None, None]]
    ) -> Generator[Tensors, None, None]:
        """`load` skips so many batches. Where it fails for want of what the feed had stored, that is made again."""
        taken, failed_at = 0, []
        while True:
            try:
                with contextlib.closing(load(taken)) as batches:
                    for batch in batches:
                        taken += 1
                        yield batch
                return
            except CanGoOn:
                failed_at.append(taken)
                if failed_at.count(taken) > _MENDINGS or not feed.mend():
                    raise

    def next_batch(self, batches: Iterator[Tensors]) -> Tensors:
        """Take a batch from the loader, noting the wait and any files that it could not read."""
        started = time.perf_counter()
        batch = next(batches)
        self.wait_seconds += time.perf_counter() - started
        self.bad_files += batch["bad"][batch["bad"] >= 0].tolist()
        self.gave_up_loading |= int(batch["index"].min()) < 0
        return batch
