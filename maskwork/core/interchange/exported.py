"""What the exports to all libraries have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

from maskwork.core.methods.base import Tensors
from maskwork.core.weights.model_file import Weights


class Exported(NamedTuple):
    """The contents of a library's folder, and the line that loads it from `{folder}`."""

    tensors: Tensors
    json_files: dict[str, dict[str, Any]]
    model_class: str
    load: str


def downstream_tensors(weights: Weights) -> Tensors:
    """The encoder to use downstream and a classifier's head, in float32. A decoder stays behind."""
    tensors = {f"encoder.{name}": tensor for name, tensor in weights.encoder_tensors().items()}
    tensors.update({name: tensor for name, tensor in weights.tensors.items() if name.startswith("head.")})
    return {name: tensor.float() for name, tensor in tensors.items()}
