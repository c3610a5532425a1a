"""From whatever the user gave as MODEL to the reader that understands it."""

from __future__ import annotations

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any, Callable, Iterator

import pydantic

from maskwork.core.interchange.folders import WEIGHTS_FILES, Folder, HubFolder, hub_id, read_tensors
from maskwork.core.interchange.raw_checkpoints import read_bare
from maskwork.core.interchange.timm_format import from_timm
from maskwork.core.interchange.transformers_import import from_transformers
from maskwork.core.methods.base import Tensors
from maskwork.core.run import checkpoints, run_folder
from maskwork.core.weights.model_file import Weights, is_model_file, read_model_file
from maskwork.errors import UserError

log = logging.getLogger(__name__)

_CHOICES = "Give a run folder, a weights file, a timm or transformers folder, or a Hugging Face id (owner/name)."


def open_weights(model: str | Path) -> Weights:
    """Read a run folder, a weights file, a timm or transformers folder, or a Hugging Face id. No code in it is run."""
    if not str(model):
        raise UserError(f"The name of the model is empty. {_CHOICES}")
    with _as_fault_of(str(model)):
        path = run_folder.as_graphcore_names_it(Path(model).expanduser())
        if path.is_dir():
            is_run = (path / run_folder.CONFIG).is_file() or (path / checkpoints.FOLDER).is_dir()
            return _open_run(path) if is_run and not (path / "config.json").exists() else _open_folder(Folder(path))
        if path.exists():
            return _open_file(path)
        if repository := hub_id(str(model)):
            return _open_folder(HubFolder(repository))
    raise UserError(f"{path} does not exist. {_CHOICES}")


@contextlib.contextmanager
def _as_fault_of(origin: str) -> Iterator[None]:
    """Report an unreadable source, or values in it that describe no model, as the fault of that source."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {origin}: {error}") from None
    except pydantic.ValidationError as error:
        faults = "; ".join(": ".join([*map(str, fault["loc"][:1]), fault["msg"]]) for fault in error.errors())
        raise UserError(f"The settings of {origin} describe no model that maskwork can build: {faults}.") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The settings of {origin} are incomplete or malformed: {error!r}.") from error


def _open_run(run: Path) -> Weights:
    if (run / run_folder.MODEL).is_file():
        return read_model_file(run / run_folder.MODEL)[0]
    if not (checkpoint := checkpoints.newest_checkpoint(run)):
        again = "run its command again" + " with --resume" * (run_folder.task_in(run) != "fit")
        raise UserError(f"The run in {run} has no model and no readable checkpoint. Let it finish, or {again}.")
    log.warning("The run in %s is not finished, so its checkpoint %s is used.", run, checkpoint.weights.origin)
    return checkpoint.weights


def _library(config: dict[str, Any]) -> Callable[[Folder, dict[str, Any], Callable[[], Tensors]], Weights] | None:
    return from_timm if "architecture" in config else from_transformers if "model_type" in config else None


def _open_folder(folder: Folder) -> Weights:
    config = folder.json("config.json")
    if reader := _library(config):
        return reader(folder, config, folder.tensors)
    if path := folder.find(WEIGHTS_FILES[0]):
        return _open_file(path)
    raise UserError(f"{folder.name} holds neither a run nor a config.json of timm or transformers. {_CHOICES}")


def _open_file(path: Path) -> Weights:
    if is_model_file(path):
        return read_model_file(path)[0]
    if path.suffix in (".safetensors", ".bin", ".json"):
        folder = Folder(path.parent)
        config = folder.json("config.json")
        if reader := _library(config):
            whole = path.suffix == ".json" or path.match("*-of-[0-9]*")  # a config, an index or one shard of several
            return reader(folder, config, folder.tensors if whole else functools.partial(read_tensors, path))
    return read_bare(path)
