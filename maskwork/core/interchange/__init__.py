"""Weights from and for other libraries."""

from __future__ import annotations

from pathlib import Path

from maskwork.core.interchange.runs import read_run
from maskwork.core.weights import Weights, read_model_file
from maskwork.errors import UserError


def open_weights(model: str | Path) -> Weights:
    """Read a run folder or a model file."""
    path = Path(model).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run folder or a weights file.")
    return read_run(path) if path.is_dir() else read_model_file(path)[0]
