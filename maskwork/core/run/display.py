"""Showing a run's progress: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from pathlib import Path
from typing import Any, Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


class Display(contextlib.ExitStack):
    def __init__(self, first_step: int, steps: int, unit: str, shown: bool, copy: Path | None) -> None:
        super().__init__()
        self._steps, self._unit, self._copy = steps, unit, copy
        self._origin: tuple[int, float] | None = None  # the first report: what precedes it is start-up
        self._bar: Progress | None = None
        if shown and sys.stdout.isatty():
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(file=sys.stdout), expand=True, refresh_per_second=2)
            self._task = self._bar.add_task("starting", total=steps, completed=first_step)
            self.enter_context(self._bar)

    def show(self, record: Mapping[str, Any]) -> None:
        step, now = record["step"], time.monotonic()
        self._origin = self._origin or (step, now)
        done, seconds = step - self._origin[0], now - self._origin[1]
        left = datetime.timedelta(seconds=round(seconds / done * (self._steps - step))) if done > 0 else "?"
        loss = "" if record["loss"] is None else f"loss {record['loss']:.4f}  "
        speed = f"{record['samples_per_s']:.{0 if record['samples_per_s'] >= 100 else 1}f} {self._unit}/s"
        before, after = f"{loss}lr {record['lr']:.1e}", f"wait {record['data_wait']:.0%}  {left} left"
        # Graphcore's benchmarks look for the figures that follow the words "loss" and "throughput".
        line = f"step {step}/{self._steps}  epoch {record['epoch']}  {before}  throughput {speed}  {after}"
        if self._bar:
            brief = f"{step}/{self._steps}  {before}  {speed}  {after}"
            self._bar.update(self._task, completed=step, description=brief)
        else:
            print(line, flush=True)
        if self._copy:
            with open(self._copy, "a", encoding="utf-8") as file:
                print(line, file=file)
