"""Finding the Poplar SDK and the hardware. Importing poptorch has side effects, so that happens only on request."""

from __future__ import annotations

import os
from types import ModuleType

from maskwork.config.schema.tasks import ExecutionConfig, InferenceSettings
from maskwork.core.backends.ipu.pod import under_poprun
from maskwork.errors import UserError

_SIMULATOR_VARIABLES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


def load() -> ModuleType:
    """PopTorch, or an error that says how to get it."""
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # it asserts the version of torch
        raise UserError(
            f"An IPU, or the IPU Model, needs PopTorch, which cannot be imported ({error}). It is part of Graphcore's "
            "Poplar SDK 3.3 or 3.4 and is not on PyPI: unpack the SDK, run `source SDK_FOLDER/enable`, and then "
            "./setup.sh, which installs its wheels. To run without it, use --device cpu or cuda."
        ) from None
    return poptorch


def has_hardware(ipus: int = 1) -> bool:
    """Whether one process can have this many IPUs. Under poprun they have been found already."""
    try:
        poptorch = load()
    except UserError:
        return False
    return under_poprun() or bool(poptorch.ipuHardwareIsAvailable(ipus))


def most_ipus() -> int:
    return max((ipus for ipus in (1, 2, 4, 8, 16, 32, 64) if has_hardware(ipus)), default=0)


def require(config: ExecutionConfig | InferenceSettings) -> None:
    load()
    if config.device != "ipu_model" and not config.compile_only and not has_hardware():
        raise UserError(f"PopTorch finds no IPU. {hardware_advice()}")


def hardware_advice() -> str:
    hiding = [name for name in _SIMULATOR_VARIABLES if os.environ.get(name, "0") != "0"]
    cure = f"Unset {hiding[0]}, which hides them" if hiding else "Check `gc-monitor` and IPUOF_VIPU_API_PARTITION_ID"
    return f"{cure}. Without hardware, --device ipu_model simulates one and --compile_only checks that a model fits."
