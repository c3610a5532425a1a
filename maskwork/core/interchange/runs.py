"""The weights of one of our own run folders."""

from __future__ import annotations

import logging
from pathlib import Path

from maskwork.core.run import checkpoints
from maskwork.core.weights.model_file import Weights, read_model_file
from maskwork.errors import NewerFormat, UserError

log = logging.getLogger(__name__)


def is_run(folder: Path) -> bool:
    return not (folder / "config.json").exists() and (
        (folder / "config.yaml").is_file() or (folder / checkpoints.FOLDER).is_dir()
    )


def read_run(folder: Path) -> Weights:
    """The final model, or the newest checkpoint that can be read while there is none."""
    if (folder / "model.safetensors").is_file():
        return read_model_file(folder / "model.safetensors")[0]
    for path in reversed(checkpoints.list_checkpoints(folder)):
        try:
            weights = read_model_file(path)[0]
        except NewerFormat:
            raise
        except UserError as error:
            log.warning("Passing over a checkpoint: %s", error)
        else:
            log.warning("The run in %s is not finished, so its checkpoint %s is used.", folder, path.name)
            return weights
    raise UserError(f"The run in {folder} has no model and no readable checkpoint. Let it train, or --resume it.")
