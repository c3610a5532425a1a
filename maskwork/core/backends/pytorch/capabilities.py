"""What this torch and this hardware can do."""

from __future__ import annotations

import functools
import re

import torch

from maskwork.config.resolving.execution import Execution
from maskwork.errors import Problems

TORCH_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
HAS_FUSED_CPU_OPTIMISER = TORCH_VERSION >= (2, 4)
HAS_HALF_ON_CPU = TORCH_VERSION >= (2, 3)
HAS_COMPILE = TORCH_VERSION >= (2, 5)
HAS_STANCES = TORCH_VERSION >= (2, 6)
HAS_PIPELINING = TORCH_VERSION >= (2, 7)
HAS_PACKED_PRODUCTS = TORCH_VERSION >= (2, 7) and torch.backends.mkldnn.is_available()


def native_precision(device: str) -> str:
    """Emulated bfloat16 is slower than float32, so it takes a look at the hardware."""
    if device == "cuda":
        major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 8  # a plan needs no GPU
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    return "bfloat16" if bfloat16_instructions() and HAS_HALF_ON_CPU else "float32"


def missing_kernels() -> str | None:
    """Why the GPU that torch finds cannot be used. Machine code suits its own generation, and PTX any later one."""
    major, minor = torch.cuda.get_device_capability()
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none with ROCm
    if not built or any(
        (int(a), int(b)) <= (major, minor) and (k == "compute" or int(a) == major) for k, a, b in built
    ):
        return None
    is_old = all(int(a) > major or (int(a) == major and int(b) > minor) for _, a, b in built)
    return (
        f"torch {torch.__version__} has no kernels for this GPU, of compute capability {major}.{minor}. Install a "
        f"build of torch for {'an older CUDA, such as 12.6' if is_old else 'a newer CUDA'}."
    )


def fastest_precision(device: str) -> str:
    """Of a frozen model. Where there is bfloat16, int8 would gain little more and is far less exact."""
    native = native_precision(device)
    return (
        "int8" if (device, native) == ("cpu", "float32") and HAS_PACKED_PRODUCTS and "avx2" in processor() else native
    )


def prefers_onednn(precision: str) -> bool:
    """Whether packed weights in oneDNN beat torch's usual product. MKL leaves AVX-512 unused on AMD's processors."""
    is_faster = {"float32": {"AuthenticAMD", "avx512f"} <= processor(), "bfloat16": bool(bfloat16_instructions())}
    return HAS_PACKED_PRODUCTS and is_faster.get(precision, False)


def has_exact_int8() -> bool:
    return bool(processor() & {"avx512_vnni", "avx_vnni"})


def bfloat16_instructions() -> set[str]:
    return {"avx512_bf16", "amx_bf16"} & processor()


@functools.lru_cache(maxsize=None)
def processor() -> frozenset[str]:
    """Linux's words for its maker and its instructions, among others."""
    try:
        with open("/proc/cpuinfo") as cpuinfo:
            return frozenset(cpuinfo.read(2**14).split())
    except OSError:
        return frozenset()


def check_capabilities(execution: Execution, problems: Problems) -> None:
    half_on_cpu = execution.device == "cpu" and execution.precision != "float32"
    needs = [
        (half_on_cpu, HAS_HALF_ON_CPU, f"{execution.precision} on a CPU", 3),
        (execution.torch.compile, HAS_COMPILE, "--compile", 5),
        (execution.replays, HAS_COMPILE, "--cuda_graphs", 5),
        (execution.placement.devices > 1, HAS_PIPELINING, "--pipeline off the IPU", 7),
    ]
    for wanted, available, what, minor in needs:
        if wanted and not available and not execution.on_ipu:
            problems.add(
                f"{what} needs torch 2.{minor} or later, and this is {torch.__version__}. Upgrade, or do without."
            )
