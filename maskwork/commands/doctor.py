"""`doctor`: whether this machine is ready to train, and what to do where it is not."""

from __future__ import annotations

import platform
import shutil
from typing import Any, NamedTuple

import torch

from maskwork.core.backends.ipu import sdk
from maskwork.core.backends.pytorch.capabilities import missing_kernels
from maskwork.datasets.decode import native
from maskwork.errors import UserError
from maskwork.lazy import is_installed

_SHARED_MEMORY = "/dev/shm"
_ENOUGH_GIB = 8  # ViT-B on a pod: three batches of 1 GB in the loader's ring, and what 48 workers have in hand


class Finding(NamedTuple):
    ok: bool
    found: str
    advice: str | None = None


def doctor() -> dict[str, Any]:
    """`checks` has a finding for each part, and `device` is what `--device auto` would take."""
    poplar = _sdk()
    checks = {
        "sdk": poplar,
        "ipus": _ipus(poplar.ok),
        "cuda": _cuda(),
        "shared_memory": _shared_memory(),
        "loader_kernels": _loader_kernels(),
    }
    if poplar.ok:
        checks["instances"] = _instances()
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": "ipu" if checks["ipus"].ok else "cuda" if checks["cuda"].ok else "cpu",
        "checks": {name: finding._asdict() for name, finding in checks.items()},
    }


def _sdk() -> Finding:
    try:
        return Finding(True, f"PopTorch {sdk.load().__version__}")
    except UserError as error:
        return Finding(False, "no Poplar SDK", str(error))


def _ipus(has_sdk: bool) -> Finding:
    if not has_sdk:
        return Finding(False, "cannot be looked for without the SDK")
    if most := sdk.most_ipus():
        return Finding(True, f"{most} for one process")
    return Finding(False, "none", sdk.hardware_advice())


def _instances() -> Finding:
    missing = [name for name in ("popdist", "horovod.torch") if not is_installed(name)]
    missing += [] if shutil.which("poprun") else ["poprun"]
    if not missing:
        return Finding(True, "poprun, popdist and Horovod")
    return Finding(
        False,
        f"no {' and no '.join(missing)}",
        "Only a run of several instances needs them. poprun and popdist come with the enabled SDK; for Horovod, run "
        "`HOROVOD_WITH_PYTORCH=1 pip install horovod==0.24.3`.",
    )


def _cuda() -> Finding:
    if torch.cuda.is_available():
        cause = missing_kernels()
        return Finding(not cause, f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}", cause)
    cause = "check `nvidia-smi` and the driver" if torch.version.cuda else "install a CUDA build of torch"
    return Finding(False, "none", f"If this machine has a GPU, {cause}.")


def _shared_memory() -> Finding:
    try:
        free = shutil.disk_usage(_SHARED_MEMORY).free / 2**30
    except OSError:
        return Finding(True, f"not limited by {_SHARED_MEMORY} on this system")
    advice = (
        f"Loader workers pass batches through it, and a large run wants {_ENOUGH_GIB} GiB or more. Start the container "
        "with --ipc=host or a larger --shm-size, or lower --num_workers."
    )
    return Finding(
        free >= _ENOUGH_GIB, f"{free:.1f} GiB free in {_SHARED_MEMORY}", None if free >= _ENOUGH_GIB else advice
    )


def _loader_kernels() -> Finding:
    if not native.cut_jpeg:
        return Finding(False, "not built, so loading is slower", native.CURE)
    return Finding(True, "built" if native.resize else "built; resizing and warping need AVX2, so libraries do them")
