"""What the exports to all libraries have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

from maskwork.core.methods.base import Tensors


class Exported(NamedTuple):
    """The contents of a library's folder, and the line that loads it from `{folder}`."""

    tensors: Tensors
    json_files: dict[str, dict[str, Any]]
    model_class: str
    load: str
