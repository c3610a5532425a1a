"""`maskwork export`: write a model as a folder that timm or transformers loads."""

from __future__ import annotations

import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from maskwork.core.interchange.naming import Exported
from maskwork.core.interchange.timm_format import to_timm
from maskwork.core.interchange.transformers_export import to_transformers
from maskwork.core.weights.model_file import write_safetensors
from maskwork.errors import UserError
from maskwork.files import PARTIAL_SUFFIX, write_json
from maskwork.jobs.models import encoder_of, entry_of, open_model

log = logging.getLogger(__name__)

FORMATS = {"timm": to_timm, "transformers": to_transformers}


def export(model: str, format: str, output: str) -> dict[str, Any]:
    """Write a classifier, or else the encoder of `model`, to `output`, a new or empty folder.

    The summary's `load` is the line of Python that loads the result.
    """
    if format not in FORMATS:
        raise UserError(f"There is no export format {format!r}. Use {' or '.join(FORMATS)}.")
    folder = Path(output).expanduser()
    if os.path.lexists(folder) and (not os.path.isdir(folder) or any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Remove it, or give a new or empty folder as --output.")
    weights = open_model(model)
    exported = FORMATS[format](weights if weights.spec.classes else encoder_of(weights))
    if weights.spec.decoder:
        kept = entry_of(weights).downstream
        log.info("Exporting the %s of %s; what served only pre-training is left out.", kept, weights.origin)
    try:
        _write_folder(folder, exported)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}. Make room, or give another --output.") from None
    return {
        "output": str(folder),
        "format": format,
        "kind": "classifier" if weights.spec.classes else "encoder",
        "model_class": exported.model_class,
        "parameters": sum(tensor.numel() for tensor in exported.tensors.values()),
        "files": sorted(path.name for path in folder.iterdir()),
        "load": exported.load.format(folder=json.dumps(str(folder), ensure_ascii=False)[1:-1]),
    }


def _write_folder(folder: Path, exported: Exported) -> None:
    """A new folder appears whole. An empty one, perhaps a mount point, is kept, and gets its config.json last."""
    home = folder if folder.is_dir() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=home) as scratch:
        staged = Path(scratch, "export")
        for name, value in exported.json_files.items():
            write_json(staged / name, value)
        # Queries, keys and values are slices of one tensor, and safetensors refuses shared memory.
        tensors = {name: tensor.contiguous().clone() for name, tensor in exported.tensors.items()}
        write_safetensors(staged / "model.safetensors", tensors, {"format": "pt"})
        if home != folder:
            staged.rename(folder)
        else:
            for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)
