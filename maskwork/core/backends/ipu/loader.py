"""poptorch.DataLoader over tickets. The tickets decide everything, so its three modes give the same batches."""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any, Callable, Generator, Iterator, Sequence

import poptorch
import torch

from maskwork.config.resolving.execution import Execution
from maskwork.config.schema.execution import IpuSettings
from maskwork.core.backends.base import FeedsTraining, Group, Steps
from maskwork.core.backends.loading import KeysAsItems, outlive_interrupts
from maskwork.core.methods.base import Tensors
from maskwork.errors import CanGoOn
from maskwork.geometry import Shape


def _only(fields: Sequence[str], collate: Callable[[Sequence[Any]], Tensors], tickets: Sequence[Any]) -> Tensors:
    """The fields are made contiguous while still in the worker."""
    batch = collate(tickets)
    return {name: batch[name].contiguous() for name in fields}


class _Share(KeysAsItems):
    """One instance's tickets, as both data set and sampler. It knows its place, since no message could reach it."""

    def __init__(self, feed: FeedsTraining, steps: Steps, per_call: int, group: Group) -> None:
        self._feed, self._steps, self._per_call = feed, steps, per_call
        self._part, self._parts, self._trainer = group.rank, group.size, os.getpid()

    def __len__(self) -> int:
        """PopTorch only looks for a remainder in it, so the samples of one call stand for those of any number."""
        return self._per_call

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() != self._trainer:  # the asynchronous process, for which the trainer would wait for ever
            outlive_interrupts(0)
        return itertools.chain.from_iterable(self._feed.tickets(self._steps, self._part, self._parts))


def stretches(feed: FeedsTraining, steps: Steps) -> Iterator[tuple[Shape, Steps]]:
    """The steps, cut wherever the shape changes."""
    if len(feed.shapes) == 1:
        yield feed.shapes[0], steps
        return
    for shape, group in itertools.groupby(steps, lambda number: feed.step(number).shape):
        numbers = list(group)
        yield shape, Steps(numbers[0], numbers[-1] + 1, steps.skipped)


def micro_batches_per_call(execution: Execution, group: Group) -> int:
    return execution.batch.steps_per_call * execution.batch.micro_batches // group.size


def load_calls(
    feed: FeedsTraining,
    steps: Steps,
    shape: Shape,
    inputs: Sequence[str],
    execution: Execution,
    group: Group,
    skipped: int = 0,
) -> Generator[Tensors, None, None]:
    """A batch for each call of the device, valid until the next is taken. All of `steps` have this one shape."""
    micro, count = shape.batch // execution.batch.micro_batches, micro_batches_per_call(execution, group)
    share = _Share(feed, steps.after(skipped * execution.batch.steps_per_call), micro * count, group)
    options = poptorch.Options()  # not the model's: they would be pickled, which those that name stages cannot be
    options.deviceIterations(count)
    options.Distributed.disable()  # the tickets are this instance's already
    loader = None
    try:
        with torch.random.fork_rng(devices=[]):  # torch draws a seed for the workers
            loader = poptorch.DataLoader(
                options,
                share,
                batch_size=micro,
                sampler=share,
                collate_fn=functools.partial(_only, [*inputs, "index", "bad"], feed.collate),
                num_workers=execution.workers,
                persistent_workers=False,
                worker_init_fn=outlive_interrupts,
                multiprocessing_context="fork" if execution.workers else None,  # so that they share the file index
                **_mode(execution.ipu, len(share)),
            )
            batches = iter(loader)
        yield from batches
    except (AssertionError, poptorch.Error) as error:
        if execution.ipu.async_type == "normal":
            raise
        raise CanGoOn(
            f"The loader's process died ({error}). If memory or /dev/shm ran out, lower --num_workers or "
            "--rebatched_worker_size. A Python script that trains needs an `if __name__ == '__main__':` guard."
        ) from None
    finally:
        if loader is not None:
            loader.terminate()


def _mode(config: IpuSettings, samples: int) -> dict[str, Any]:
    modes = poptorch.DataLoaderMode
    if config.async_type == "normal":
        return {"mode": modes.Sync}
    # A spawned process, unlike a fork server, outlives the SIGTERM that a scheduler sends to the whole job.
    own_process = {"sharing_strategy": poptorch.SharingStrategy.SharedMemory, "load_indefinitely": False}
    return {
        "mode": modes.AsyncRebatched if config.async_type == "rebatch" and samples > 1 else modes.Async,
        "async_options": own_process,
        "rebatched_worker_size": min(config.rebatched_worker_size, samples),
        "drop_last": False,  # nothing is left over, but without this plain Async has each worker load whole batches
    }
