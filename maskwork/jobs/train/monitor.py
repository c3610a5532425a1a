"""Looking at a model while it trains. Monitors work on copies, and draw from no shared generator."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from maskwork.core.backends.base import Backend
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import Checkpoint
from maskwork.jobs.prepare.job import Job

log = logging.getLogger(__name__)


@dataclass
class Monitor(ABC):
    """Every process makes the same calls; only the one that writes has a `folder`."""

    job: Job
    backend: Backend
    folder: Path | None
    track: Callable[[dict[str, Any]], None]

    @abstractmethod
    def during(self, step: int) -> object: ...

    @abstractmethod
    def at_end(self, step: int) -> dict[str, Any]:
        """For the summary."""

    def on_resuming(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Before the back end gets the checkpoint's weights."""

    def so_far(self) -> dict[str, Any]:
        """For the summary of a run, finished or not."""
        return {}

    def record(self, step: int, figures: dict[str, Any], shown: list[str]) -> None:
        log.info("Step %d: %s.", step, ", ".join(f"{name} {figures[name]:.4g}" for name in shown))
        if self.folder:
            run_folder.append_line(self.folder / run_folder.EVALUATIONS, {"step": step, **figures})
            self.track({"step": step, **figures})
