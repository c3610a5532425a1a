"""The lines of loss and throughput that Graphcore's benchmarks look for in an evaluation."""

from __future__ import annotations

import time

import torch

from maskwork.core.backends.base import Backend
from maskwork.core.methods.base import Tensors
from maskwork.datasets.sources.base import Source
from maskwork.tasks import task_of


class LossLines:
    """The mean loss so far and the speed, of one process's samples, after the first batch and every so many."""

    def __init__(self, backend: Backend, source: Source, every: int) -> None:
        self._backend, self._source, self._every, self._started = backend, source, every, time.perf_counter()
        self._batches, self._samples, self._loss = 0, 0, 0.0
        with torch.device("meta"):  # only its loss is used, without smoothing
            self._method = task_of(backend.method.spec).method(backend.method.spec)

    def __call__(self, batch: Tensors) -> None:
        valid = batch["valid"]
        if count := int(valid.sum()):
            fields = self._source.targets.batch(batch["index"][valid].numpy())
            labels = {name: torch.from_numpy(values) for name, values in fields.items()}
            self._loss += count * float(self._method.loss(batch["output"][valid].float(), labels))
        self._batches, self._samples = self._batches + 1, self._samples + count
        if self._batches == 1 or self._batches % self._every == 0:
            self.show()

    def show(self) -> None:
        seconds = time.perf_counter() - self._started - self._backend.compile_seconds
        loss, rate = self._loss / max(1, self._samples), self._samples * self._backend.group.size / seconds
        print(f"batch {self._batches}  loss {loss:.4f}  throughput {rate:.1f} samples/s", flush=True)
