"""`evaluate`: a classifier's accuracy."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.jobs.evaluation import evaluate_model
from maskwork.jobs.scoring import with_dense_confusion


def evaluate(model: str | Path, data_path: Any = None, **settings: Any) -> dict[str, Any]:
    """A classifier's figures on a `split` of `data_path`.

    By default that is the validation split, or else what the model's own run held out, or else the test split. Data
    without splits is used whole.
    """
    return with_dense_confusion(for_terminal(model, data_path, **settings))


def for_terminal(model: str | Path, data_path: Any = None, split: str | None = None, **settings: Any) -> dict[str, Any]:
    return evaluate_model(model, None, {**settings, "data_path": data_path}, split)
