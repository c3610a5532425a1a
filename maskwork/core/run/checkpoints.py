"""Checkpoints: model files that also hold all that a run needs in order to continue exactly."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

import pydantic

from maskwork.core.methods.base import Tensors
from maskwork.core.weights.model_file import Weights, read_model_file, write_model_file
from maskwork.errors import CanGoOn, NewerFormat, UserError

log = logging.getLogger(__name__)

FOLDER = "checkpoints"


class Progress(pydantic.BaseModel):
    """Where a run stands. `step` counts the steps that the trainer has consumed, whatever a loader has prefetched."""

    settings: Dict[str, Any]
    fingerprint: str  # of the training data
    samples: int
    step: pydantic.NonNegativeInt = 0
    first_loss: Optional[float] = None
    last_loss: Optional[float] = None
    skipped_steps: List[int] = []  # numbered from 0
    rollbacks: int = 0
    bad_files: List[int] = []
    notice: str = pydantic.Field(default="", exclude=True)  # for whoever resumes it


class Checkpoint(NamedTuple):
    weights: Weights
    state: Tensors
    progress: Progress


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in (run / FOLDER).glob("step-*") if re.fullmatch(r"step-\d+\.safetensors", path.name))
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def write_checkpoint(run: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints are pruned only once the new one is whole on disk."""
    step = checkpoint.progress.step
    path = run / FOLDER / f"step-{step:08}.safetensors"
    try:
        write_model_file(path, checkpoint.weights, checkpoint.state, progress=checkpoint.progress.model_dump())
        for old in [other for other in list_checkpoints(run) if step_of(other) <= step][:-keep]:
            old.unlink()
    except OSError as error:
        raise CanGoOn(
            f"The checkpoint of step {step} could not be written ({error}). Earlier checkpoints are intact: free some "
            f"space for {run}."
        ) from None


def read_checkpoint(path: Path) -> Checkpoint:
    weights, state, record = read_model_file(path)
    try:
        return Checkpoint(weights, state, Progress.model_validate(record["progress"]))
    except (KeyError, pydantic.ValidationError):
        raise UserError(f"{path} holds weights but no training state, so it is not a checkpoint.") from None


def newest_checkpoint(run: Path) -> Checkpoint | None:
    """A damaged checkpoint gives way to the one before it."""
    paths = list_checkpoints(run)
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except NewerFormat:
            raise
        except UserError as error:
            log.warning("%s Falling back to the checkpoint before it.", error)
    if paths:
        raise UserError(
            f"Every checkpoint in {run / FOLDER} is damaged. Restore one, or start again in another folder."
        )
    return None
