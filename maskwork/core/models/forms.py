"""Operations that have a hardware-specific form. The forms of one operation give the same result."""

from __future__ import annotations

import math
from typing import Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor, Optional[Tensor]], Tensor]
Select = Callable[[Tensor, Tensor], Tensor]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor | None) -> Tensor:
    """All tensors are `[B, heads, tokens, channels]`; `key_bias` is `[B, 1, 1, keys]` and is added to the scores."""
    return F.scaled_dot_product_attention(query, key, value, None if key_bias is None else key_bias.to(query.dtype))


def matmul_attention(query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor | None) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    if key_bias is not None:
        scores = scores + key_bias.to(scores.dtype)
    return scores.softmax(-1) @ value


def select_by_gather(tokens: Tensor, ids: Tensor) -> Tensor:
    """Rows `ids` `[B, K]` of `tokens` `[B or 1, L, D]`, as `[B, K, D]`."""
    count, length, width = tokens.shape
    if count > 1:
        ids = ids + torch.arange(0, count * length, length, device=ids.device)[:, None]
    return tokens.reshape(-1, width).index_select(0, ids.reshape(-1)).reshape(*ids.shape, width)


class SelectByMatmul:
    """The same rows by a one-hot product. `which` is the matrix `[B, K, L]`, or ids `[B, K]` to build it from.

    Pixel values and one-hot matrices are exact in half precision, so the product need not be in float32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, tokens: Tensor, which: Tensor) -> Tensor:
        if which.ndim == 2:
            which = which[:, :, None] == torch.arange(tokens.shape[1], device=which.device, dtype=which.dtype)
        return which.to(self.dtype) @ tokens.to(self.dtype)


def selection(masking: str, precision: str) -> Select:
    return SelectByMatmul(getattr(torch, precision)) if masking == "matmul" else select_by_gather


def gelu_erf(x: Tensor) -> Tensor:
    return F.gelu(x)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu_quick(x: Tensor) -> Tensor:
    """The approximation that OpenAI's CLIP was trained with."""
    return x * torch.sigmoid(1.702 * x)


def gelu_erf_spelled_out(x: Tensor) -> Tensor:
    """For PopTorch, which compiles both modes of `F.gelu` to the tanh form."""
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))
