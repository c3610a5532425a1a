"""Tables that depend on sizes alone. Unlike a buffer, such a constant belongs to no one IPU."""

from __future__ import annotations

import ast
import functools
from typing import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

_KEEPS_CONSTANTS = ("cuda",)  # where a copy from the host can make the host wait
_MAKERS: dict[str, Callable[..., np.ndarray]] = {}
_as_operator: Callable[..., Tensor] | None = None


def constant(make: Callable[..., np.ndarray]) -> Callable[..., Tensor]:
    """Turns `make(*literals)` into `table(like, *literals)`, which is on the device and in the type of `like`."""
    name = f"{make.__module__}.{make.__qualname__}"
    _MAKERS[name] = functools.lru_cache(maxsize=None)(make)

    def table(like: Tensor, *literals: Hashable) -> Tensor:
        if _as_operator and torch.compiler.is_dynamo_compiling():
            return _as_operator(name, f"{literals}", like.dtype, like.device)
        if like.device.type in _KEEPS_CONSTANTS and type(like) is Tensor:  # not a tracer's stand-in
            return _kept(name, literals, like.dtype, like.device)
        return torch.from_numpy(_MAKERS[name](*literals)).to(like.dtype).to(like.device, non_blocking=True)

    return table


@functools.lru_cache(maxsize=None)  # a CUDA graph may have its address
def _kept(name: str, literals: tuple[Hashable, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could not be used in training later
        return torch.from_numpy(_MAKERS[name](*literals)).to(dtype).to(device).contiguous()


@functools.lru_cache(maxsize=None)
def hide_from_compiler() -> None:
    """torch.compile would trace NumPy, and copy the result from the host at every call. It leaves an operator alone."""
    global _as_operator
    read = functools.lru_cache(maxsize=None)(ast.literal_eval)

    @torch.library.custom_op("maskwork::constant", mutates_args=())
    def operator(name: str, literals: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _kept(name, read(literals), dtype, device).clone()  # the compiler reuses a result's memory

    @operator.register_fake
    def _(name: str, literals: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(_MAKERS[name](*read(literals)).shape, dtype=dtype, device=device)

    _as_operator = operator
