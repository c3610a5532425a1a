"""`finetune`: train a model on labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.errors import Problems
from maskwork.jobs.prepare.recipes import load_recipe
from maskwork.jobs.prepare.settings import run_to_resume
from maskwork.jobs.train.training import train


def finetune(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Train a model on labels, and return the run's summary. `settings` are the flags of `maskwork finetune`."""
    problems = Problems()
    return train(load_recipe("finetune", config or run_to_resume(settings), settings, problems), problems, settings)
