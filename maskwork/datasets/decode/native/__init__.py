"""The loader's kernels in C. Each is None where it could not be built, or the processor lacks AVX2.

Every caller has a slower way, which gives the same pixels for well-formed files (on torch 2.0, resizing differs by up
to two levels, and `levels` may round the last bit otherwise). module.c documents the arguments.
"""

from __future__ import annotations

import importlib
from typing import Callable, Sequence

import numpy as np

CURE = (
    "Install a C compiler and Python's headers (on Debian, gcc and python3-dev), and then install maskwork again: "
    "in a checkout, with `./setup.sh pip install -e .`."
)

try:
    _found = vars(importlib.import_module(f"{__name__}._kernels"))
except ImportError:
    _found = {}

cut_jpeg: Callable[[bytes, int, int, int, int], tuple[bytes, tuple[int, ...]] | None] | None = _found.get("cut_jpeg")
resize: Callable[[np.ndarray, np.ndarray], None] | None = _found.get("resize")
mirror: Callable[[np.ndarray, np.ndarray], None] | None = _found.get("mirror")
warp: Callable[[np.ndarray, np.ndarray, Sequence[float], Sequence[int]], None] | None = _found.get("warp")
levels: Callable[[np.ndarray, np.ndarray, np.ndarray, int, int], None] | None = _found.get("levels")
