"""Public names that are imported when they are first used."""

from __future__ import annotations

import importlib
from typing import Any, Callable


def lazy_names(package: str, **module_of: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, given the module within `package` that defines each name."""

    def find(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"maskwork has no attribute {name!r} here")
        return getattr(importlib.import_module(f"{package}.{module_of[name]}"), name)

    return find
