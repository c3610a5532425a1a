"""Throughput and data wait, with compilation, checkpoints and evaluation left out."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator, NamedTuple

from maskwork.core.backends.base import Backend


class Lap(NamedTuple):
    samples: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0

    def figures(self) -> dict[str, float]:
        seconds = max(self.seconds, 1e-9)
        return {"samples_per_s": self.samples / seconds, "data_wait": min(1.0, self.waited / seconds)}


class Meter:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._paused = 0.0
        self.samples = 0
        self._last = self._now()
        self.laps = 0
        self._steady = Lap()

    def _now(self) -> Lap:
        seconds = time.perf_counter() - self._paused - self._backend.compile_seconds
        return Lap(self.samples, seconds, self._backend.wait_seconds)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started, compiled = time.perf_counter(), self._backend.compile_seconds
        yield
        self._paused += time.perf_counter() - started - (self._backend.compile_seconds - compiled)

    def lap(self) -> dict[str, float]:
        """The figures since the last lap. Call it when the device has caught up."""
        now, before = self._now(), self._last
        lap = Lap(*(a - b for a, b in zip(now, before)))
        self._last, self.laps = now, self.laps + 1
        self._steady = lap if self.laps <= 2 else Lap(*(a + b for a, b in zip(self._steady, lap)))
        return lap.figures()

    def steady(self) -> dict[str, float]:
        """The figures without the first lap, which warms up, unless there is no other."""
        return self._steady.figures()
