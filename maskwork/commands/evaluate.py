"""`evaluate`: a classifier's accuracy."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.jobs.evaluation import evaluate_model


def evaluate(model: str | Path, data_path: Any = None, **settings: Any) -> dict[str, Any]:
    """A classifier's accuracy on the validation split of `data_path`, or on all of it if it has no splits.

    For the data that a run was fine-tuned on, that run's own held-out samples are used.
    """
    return evaluate_model(model, None, {**settings, "data_path": data_path})
