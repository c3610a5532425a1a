"""Where one step's time goes, and how fast the device could be."""

from __future__ import annotations

import collections
import re
import time
from typing import Callable

import torch

from maskwork.core.backends.pytorch.frozen.products import square_products

_KINDS = {
    "attention": "scaled_dot_product|flash|fmha|softmax",
    "matrix products": r"::(add|b|badd)?mm$|gemm|cutlass|nvjet|xmma|linear",
    "optimiser": "adam|foreach|multi_tensor",
    "GELU": "gelu",
    "norms": "layer_norm",
}


def matrix_rate(device: str, precision: str, seconds: float = 0.3) -> float:
    """The operations a second of large square products in the best library: the most that a model could reach."""
    side = 8192 if device == "cuda" else 1024
    return 2 * side**3 / min(_time_of(product, seconds) for product in square_products(device, precision, side))


def _time_of(multiply: Callable[[], torch.Tensor], seconds: float) -> float:
    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            product = multiply()
        float(product[0, 0])  # waits for the device
        return (time.perf_counter() - started) / count

    timed(1)
    return timed(max(1, round(seconds / timed(1))))


def time_by_kind(step: Callable[[], object], cuda: bool = False) -> dict[str, float]:
    """Shares of the time of one call: of a GPU's kernels with `cuda`, and otherwise of the CPU's operators."""
    with torch.profiler.profile() as profile:
        step()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profile.events() or ():
        spans_kernels = cuda and getattr(event, "is_user_annotation", False)  # such as the optimiser's whole step
        if (event.device_type == torch.autograd.DeviceType.CUDA) == cuda and not spans_kernels:
            kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, event.name.lower())), "other")
            times[kind] += event.time_range.elapsed_us() if cuda else event.self_cpu_time_total
    total = sum(times.values())
    return {kind: spent / total for kind, spent in sorted(times.items(), key=lambda item: -item[1]) if spent > 0}
