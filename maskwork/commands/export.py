"""`maskwork export`: write a model as a folder that timm, transformers or onnxruntime loads."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any, Iterator

from maskwork.core.interchange import onnx_format
from maskwork.core.interchange.naming import Exported
from maskwork.core.interchange.onnx_int8 import require_quantiser
from maskwork.core.interchange.timm_format import to_timm
from maskwork.core.interchange.transformers_export import to_transformers
from maskwork.core.measure.familiar import Familiar
from maskwork.core.weights.model_file import Weights, write_safetensors
from maskwork.datasets.targets.masks.codes import with_no_data
from maskwork.errors import UserError
from maskwork.files import clear_leftovers, scratch_folder, write_json
from maskwork.jobs.models import build, encoder_of, method_of, open_model
from maskwork.jobs.use import onnx_scripts
from maskwork.jobs.use.quantise import quantise_export, trial_samples
from maskwork.tasks import task_of
from maskwork.tasks.base import Task
from maskwork.tasks.masks import mask_values

log = logging.getLogger(__name__)

FORMATS = {"timm": to_timm, "transformers": to_transformers}
_LOAD_ONNX = f'onnxruntime.InferenceSession("{{folder}}/{onnx_format.FILE}")'


def export(
    model: str | Path, format: str, output: str | Path, *, quantize: str | None = None, data_path: Any = None
) -> dict[str, Any]:
    """Write `model` with its head, or else its encoder, to `output`, a new or empty folder.

    The summary's `load` is the line of Python that loads the result. With `quantize="int8"`, its `int8` compares the
    ONNX model with the float32 one on `data_path`, by default the run's own, leaving out what was trained on.
    """
    if format not in (*FORMATS, "onnx"):
        raise UserError(f"There is no export format {format!r}. Use {', '.join(FORMATS)} or onnx.")
    if quantize not in (None, "int8") or (quantize and format != "onnx"):
        raise UserError("--quantize takes int8, and is for --format onnx.")
    if data_path is not None and not quantize:
        log.info("Not used without --quantize: data_path.")
    if format == "onnx":
        onnx_format.require_onnx()
    if quantize:
        require_quantiser()
    folder = Path(output).expanduser()
    clear_leftovers(folder)
    if os.path.lexists(folder) and (not os.path.isdir(folder) or any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Remove it, or give a new or empty folder as --output.")
    weights = open_model(model)
    task, familiar = task_of(weights.spec) if weights.spec.target else None, Familiar.among(weights.tensors)
    wanted = weights._replace(tensors=Familiar.apart_from(weights.tensors)) if task else encoder_of(weights)
    if format != "onnx" and wanted.spec.adapted:
        raise UserError(f"The head of {model} reads two encoders, and {format} has no such model. Give --format onnx.")
    if format != "onnx" and wanted.spec.pool == "levels" and not (task and (task.is_dense or task.name == "anomaly")):
        pool = "cls" if wanted.spec.encoder.class_token else "mean"
        raise UserError(
            f"The head of {model} reads four of the encoder's blocks, and {format} has no such head. Give --format "
            f"onnx, or make the model again with --pool {pool}, whose head {format} can hold."
        )
    samples = trial_samples(model, wanted.spec, data_path) if quantize else None
    if weights.spec.decoder or weights.spec.teacher or method_of(weights).adapts:
        kept = method_of(weights).downstream
        log.info("Exporting the %s of %s; what served only pre-training is left out.", kept, weights.origin)
    try:
        with _staged(folder) as staged:
            if format == "onnx":
                checked: dict[str, Any] = {"largest_difference": _write_onnx(staged, wanted, task, familiar)}
                if samples:
                    checked["int8"] = quantise_export(staged / onnx_format.FILE, wanted.spec, *samples)
                exported = Exported(wanted.tensors, {}, "InferenceSession", _LOAD_ONNX)
            else:
                checked, exported = {}, FORMATS[format](task.for_libraries(wanted) if task else wanted)
                _write(staged, exported)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}. Make room, or give another --output.") from None
    return {
        "output": str(folder),
        "format": format,
        "kind": task.noun if task else "encoder",
        "model_class": exported.model_class,
        "parameters": sum(tensor.numel() for tensor in exported.tensors.values()),
        "files": sorted(path.name for path in folder.iterdir()),
        "load": exported.load.format(folder=json.dumps(str(folder), ensure_ascii=False)[1:-1]),
        **checked,
    }


def _write_onnx(folder: Path, weights: Weights, task: Task | None, familiar: Familiar | None) -> float:
    """With the script that runs it. Gives the largest difference between onnxruntime's outputs and ours."""
    encoder, names, is_dense = weights.spec.encoder, weights.spec.outputs, bool(task and task.is_dense)
    facts: dict[str, Any] = {"output": task.raw_output if task else "features"}
    if task:
        facts.update({"target": task.name, "classes" if task.raw_output == "logits" else "names": names})
    if is_dense:
        facts["mask_values"] = mask_values(weights.spec).tolist()
        facts["mask_no_data"] = with_no_data(mask_values(weights.spec))[-1].tolist()
    named = functools.partial(task.answer, weights.spec) if task and not is_dense else None
    method = build(weights)
    facts["over_tiles"] = "max" if method.highest_outputs else "mean"
    difference = onnx_format.write_onnx(method, folder, facts, named, familiar)
    for script in ("predict.py", *["tiles.py"] * bool(encoder.tile or is_dense)):
        shutil.copyfile(Path(onnx_scripts.__file__).with_name(script), folder / script)
    if encoder.video or not encoder.profile.is_photographic:
        log.info("This model is not one of ordinary 8-bit images, so predict.py needs maskwork to read its files.")
    return difference


def _write(folder: Path, exported: Exported) -> None:
    for name, value in exported.json_files.items():
        write_json(folder / name, value)
    # Queries, keys and values are slices of one tensor, and safetensors refuses shared memory.
    tensors = {name: tensor.contiguous().clone() for name, tensor in exported.tensors.items()}
    write_safetensors(folder / "model.safetensors", tensors, {"format": "pt"})


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A new folder appears whole. An empty one, perhaps a mount point, is kept, and gets its config.json last."""
    home = next(place for place in (folder.absolute(), *folder.absolute().parents) if place.is_dir())
    with scratch_folder(home) as scratch:
        staged = scratch / "export"
        yield staged
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            staged.rename(folder)
        else:
            for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)
