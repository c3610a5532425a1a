"""A run's best validated weights. The file itself says how good they were, so nothing else has to survive a stop."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any, Mapping

from maskwork.core.run import run_folder
from maskwork.core.weights.model_file import Weights, read_model_file, write_model_file
from maskwork.errors import NewerFormat, UserError

log = logging.getLogger(__name__)


class Best:
    """`figures` are those of the best validation so far, with its `step`. Of equals, the first stays."""

    def __init__(self, run: Path, by: str) -> None:
        self.path, self.by = run / run_folder.BEST, by
        self.figures: dict[str, Any] = _read(self.path)[1]

    def is_beaten_by(self, figures: Mapping[str, Any]) -> bool:
        now, before = (-math.inf if found.get(self.by) is None else found[self.by] for found in (figures, self.figures))
        return now > before or not self.figures

    def keep(self, weights: Weights, figures: Mapping[str, Any]) -> None:
        write_model_file(self.path, weights, validation=dict(figures))
        self.figures = dict(figures)

    def take_over(self, other_run: Path, until: int) -> None:
        """For a run that branches off from the other at that step."""
        if not self.figures:
            weights, figures = _read(other_run / run_folder.BEST)
            if weights and figures["step"] <= until:
                self.keep(weights, figures)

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
