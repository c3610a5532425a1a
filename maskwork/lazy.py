"""Imports that are put off until they are needed."""

from __future__ import annotations

import importlib.util
from typing import Any, Callable


def is_installed(module: str) -> bool:
    try:
        found = importlib.util.find_spec(module)
    except ImportError:  # of its parent
        return False
    return bool(found and found.origin)  # a folder of that name, as of wandb's logs, is not the package


def lazy_names(package: str, **module_of: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, given the module within `package` that defines each name."""

    def find(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"maskwork has no attribute {name!r} here")
        return getattr(importlib.import_module(f"{package}.{module_of[name]}"), name)

    return find
