"""`evaluate`: how good a model's predictions are."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.jobs.use.compiling import stops_once_compiled
from maskwork.jobs.use.evaluate import evaluate_model


@stops_once_compiled
def evaluate(
    model: str | Path, data_path: Any = None, *, split: str | None = None, by: str | None = None, **settings: Any
) -> dict[str, Any]:
    """A model's metrics on a `split` of `data_path`.

    By default that is the validation split, or else what the model's own run held out, or else the test split, or else
    all the data. Samples that the run was trained on are left out, unless `split` is "train" or "all".

    With `by`, a column or "group" or "folder", the result's `by` has the scores of each of its `values`.
    """
    return evaluate_model(model, None, {**settings, "data_path": data_path}, split, by=by)
