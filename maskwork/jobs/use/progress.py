"""Showing progress while batches pass through a frozen model."""

from __future__ import annotations

import logging
import sys
import time
from typing import Iterable, Iterator

import torch
from rich.console import Console
from rich.progress import Progress

from maskwork.core.backends.base import Backend
from maskwork.core.methods.base import Tensors
from maskwork.datasets.sources.base import Source
from maskwork.tasks import task_of

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def with_progress(batches: Iterable[Tensors], total: int, title: str) -> Iterator[Tensors]:
    """A bar on a terminal, and otherwise a line now and then."""
    console, done, said = Console(stderr=True), 0, time.monotonic()
    hidden = not sys.stderr.isatty()
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=hidden) as progress:
        task = progress.add_task(title, total=total)
        for batch in batches:
            done += len(batch["index"])
            progress.update(task, completed=done)
            if hidden and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                log.info("%s: %s of %s.", title, f"{min(done, total):,}", f"{total:,}")
                said = time.monotonic()
            yield batch


def with_loss_lines(batches: Iterable[Tensors], backend: Backend, source: Source, every: int) -> Iterator[Tensors]:
    """The lines that Graphcore's benchmarks look for: the throughput, and the mean loss of one process's samples."""
    started, number, samples, total = time.perf_counter(), 0, 0, 0.0
    with torch.device("meta"):  # only its loss is used, without smoothing
        method = task_of(backend.method.spec).method(backend.method.spec)

    def show() -> None:
        rate = samples * backend.group.size / (time.perf_counter() - started - backend.compile_seconds)
        print(f"batch {number}  loss {total / max(1, samples):.4f}  throughput {rate:.1f} samples/s", flush=True)

    for number, batch in enumerate(batches, 1):
        index, output = (batch[name].cpu()[batch["valid"].cpu()] for name in ("index", "output"))
        if len(index):
            labels = {name: torch.from_numpy(values) for name, values in source.targets.batch(index.numpy()).items()}
            samples, total = samples + len(index), total + len(index) * float(method.loss(output.float(), labels))
        if number == 1 or number % every == 0:
            show()
        yield batch
    show()
