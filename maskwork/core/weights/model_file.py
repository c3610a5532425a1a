"""Weights with their description: the model file, and strict loading into a method."""

from __future__ import annotations

import copy
import errno
import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import nn

from maskwork.core.methods.base import Method, Tensors
from maskwork.core.models.spec import ModelSpec
from maskwork.errors import UserError
from maskwork.files import atomic_path
from maskwork.upgrade.models import MODEL_FILE
from maskwork.wording import abbreviate

METADATA_KEY = "maskwork"
STATE_PREFIX = "state/"  # a checkpoint is a model file that also holds training state under these names


class Weights(NamedTuple):
    """`tensors` has the names of the state dictionary of the method that `spec` describes."""

    spec: ModelSpec
    tensors: Tensors
    origin: str = "the model"  # for messages
    is_foreign: bool = False  # whether another program stored them


class WrongChecksum(UserError):
    def __init__(self, weights: Weights) -> None:
        super().__init__(f"{weights.origin} is damaged: its contents do not match its checksum.")
        self.weights = weights


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_strictly(module: nn.Module, tensors: Tensors, origin: str) -> None:
    """Tensors that lack one of the module's, or have it in another shape, are refused by name."""
    faults, own = [], module.stored() if isinstance(module, Method) else module.state_dict()
    for name, wanted in own.items():
        if name not in tensors:
            faults.append(f"{name} is missing")
        elif tensors[name].shape != wanted.shape:
            faults.append(f"{name} has shape {list(tensors[name].shape)}, not {list(wanted.shape)}")
    if faults:
        raise UserError(f"{origin} does not hold the whole model: {abbreviate(faults, '; ')}.")
    module.load_state_dict({name: tensors[name] for name in own}, strict=False)


def digest(weights: Weights) -> str:
    """The same for the same model, wherever and however it was stored."""
    total = hashlib.sha256(weights.spec.model_dump_json(exclude_defaults=True).encode())
    for name, tensor in sorted(weights.tensors.items()):
        total.update(name.encode())
        total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()[:16]


def _checksum(tensors: Tensors, record: Mapping[str, Any]) -> int:
    total = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def write_model_file(path: Path, weights: Weights, state: Tensors | None = None, **extra: Any) -> None:
    """Write atomically, with a checksum. `state` and the JSON values in `extra` make the file a checkpoint."""
    named = {**weights.tensors, **{STATE_PREFIX + name: tensor for name, tensor in (state or {}).items()}}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in named.items()}
    record = json.loads(json.dumps(MODEL_FILE.stamped({"spec": weights.spec.model_dump(), **extra})))
    metadata = {"format": "pt", METADATA_KEY: json.dumps({**record, "checksum": _checksum(tensors, record)})}
    write_safetensors(path, tensors, metadata)


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    with atomic_path(path) as partial:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors leaves its files readable by their owner alone
        try:
            safetensors.torch.save_file(tensors, str(partial), metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error), str(path)) from None
        os.chmod(partial, usual_mode)


def is_model_file(path: Path) -> bool:
    """Whether maskwork wrote this safetensors file."""
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def read_model_file(path: Path) -> tuple[Weights, Tensors, dict[str, Any]]:
    """The weights, state and extra values that `write_model_file` was given, verified."""
    try:
        with safetensors.safe_open(str(path), "pt") as file:
            stored = json.loads((file.metadata() or {})[METADATA_KEY])
            checksum, record = stored.pop("checksum", None), MODEL_FILE.opened(copy.deepcopy(stored), path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a mapping
        spec = ModelSpec.model_validate(record.pop("spec"))
    except UserError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or is not a maskwork model file: {error}") from None
    weights = Weights(spec, {name: t for name, t in tensors.items() if not name.startswith(STATE_PREFIX)}, str(path))
    if checksum != _checksum(tensors, stored):
        raise WrongChecksum(weights)
    return weights, with_prefix(tensors, STATE_PREFIX), record
