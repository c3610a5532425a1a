"""A run's best validated weights. The file itself says how good they were, so nothing else has to survive a stop."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

from maskwork.core.run import run_folder
from maskwork.core.weights.model_file import Weights, read_model_file, write_model_file
from maskwork.errors import NewerFormat, UserError

log = logging.getLogger(__name__)


class Best:
    """`figures` are the metrics of the best validation so far, with its `step`. Of equals, the first stays.

    `samples` stands for the validation samples and their labels. Metrics from other samples do not count.
    """

    def __init__(self, run: Path, by: str, higher_is_better: bool, samples: str) -> None:
        self.path, self.by, self._samples = run / run_folder.BEST, by, samples
        self._sign = 1 if higher_is_better else -1
        self.figures: dict[str, Any] = _read(self.path)[1]

    def is_beaten_by(self, figures: Mapping[str, Any]) -> bool:
        now, before = figures.get(self.by), self.figures.get(self.by)
        return not self.figures or (now is not None and (before is None or self._sign * (now - before) > 0))

    def keep(self, weights: Weights, figures: Mapping[str, Any]) -> None:
        self.figures = {**figures, "samples": self._samples}
        write_model_file(self.path, weights, validation=self.figures)

    def take_over(self, other_run: Path, until: int) -> None:
        """For a run that branches off from the other at that step."""
        if not self.figures:
            weights, figures = _read(other_run / run_folder.BEST)
            if weights and figures["step"] <= until:
                write_model_file(self.path, weights, validation=figures)
                self.figures = figures

    def if_stale(self) -> Weights | None:
        """The weights, if they were validated on other samples than these, or without this metric."""
        is_current = self.figures.get("samples") == self._samples and self.by in self.figures
        return _read(self.path)[0] if self.figures and not is_current else None

    def summary(self) -> dict[str, Any]:
        if not self.figures:
            return {}
        return {"best_step": self.figures["step"], "best_by": self.by, "best_score": self.figures.get(self.by)}


def _read(path: Path) -> tuple[Weights | None, dict[str, Any]]:
    if path.exists():
        try:
            weights, _, record = read_model_file(path)
            return weights, record.get("validation", {})
        except NewerFormat:
            raise
        except UserError as error:
            log.warning("%s The next validation replaces it.", error)
    return None, {}
