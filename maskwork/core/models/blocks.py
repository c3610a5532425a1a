"""The pre-norm transformer block, with timm's parameter names."""

from __future__ import annotations

from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.models.forms import Attend, fused_attention, gelu_erf, gelu_quick, gelu_tanh
from maskwork.core.models.positions import rotate, rotate_halves
from maskwork.core.models.spec import Architecture, Stack


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, positions: str) -> None:
        super().__init__()
        self.heads = heads
        self.rotate = rotate_halves if positions == "rotary_dinov3" else rotate
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.attend: Attend = fused_attention

    def forward(self, x: Tensor, key_bias: Tensor | None, rotation: Tensor | None, start: int) -> Tensor:
        batch, _, width = x.shape
        if start:
            weights, biases = self.qkv.weight.split([width, 2 * width]), self.qkv.bias.split([width, 2 * width])
            parts = [F.linear(x[:, start:], weights[0], biases[0]), *F.linear(x, weights[1], biases[1]).chunk(2, -1)]
        else:
            parts = self.qkv(x).chunk(3, -1)
        query, key, value = (part.reshape(batch, -1, self.heads, width // self.heads).transpose(1, 2) for part in parts)
        if rotation is not None:
            query, key = self.rotate(query, rotation[:, start:]), self.rotate(key, rotation)
        return self.proj(self.attend(query, key, value, key_bias).transpose(1, 2).reshape(batch, -1, width))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, gelu: str) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)
        self.gelu: Callable[[Tensor], Tensor] = {"erf": gelu_erf, "tanh": gelu_tanh, "quick": gelu_quick}[gelu]

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.gelu(self.fc1(x)))


class GatedMlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 2 * hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gates, values = self.fc1(x).chunk(2, -1)
        return self.fc2(F.silu(gates) * values)


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    def __init__(self, stack: Stack, like: Architecture) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(stack.width, eps=like.norm_eps)
        self.attn = Attention(stack.width, stack.heads, like.positions)
        self.norm2 = nn.LayerNorm(stack.width, eps=like.norm_eps)
        hidden = round(stack.width * stack.mlp_ratio)
        self.mlp = GatedMlp(stack.width, hidden) if stack.gated_mlp else Mlp(stack.width, hidden, like.gelu)
        self.ls1, self.ls2 = (LayerScale(stack.width) if stack.layer_scale else nn.Identity() for _ in range(2))

    def forward(
        self,
        x: Tensor,
        key_bias: Tensor | None = None,
        rotation: Tensor | None = None,
        drop_path: Tensor | None = None,
        start: int = 0,
    ) -> Tensor:
        """`[B, tokens, width]` to the outputs of the tokens from `start` on; earlier ones are only attended to.

        `drop_path` `[B, 2]` scales each sample's two branches.
        """
        branch = self.ls1(self.attn(self.norm1(x), key_bias, rotation, start))
        x = _add(x[:, start:] if start else x, branch, drop_path, 0)
        return _add(x, self.ls2(self.mlp(self.norm2(x))), drop_path, 1)


def _add(x: Tensor, branch: Tensor, drop_path: Tensor | None, which: int) -> Tensor:
    return x + branch if drop_path is None else x.addcmul(branch, drop_path[:, which, None, None].to(x.dtype))


def make_blocks(stack: Stack, like: Architecture) -> nn.ModuleList:
    """Blocks of the stack's sizes, with the norm, GELU and positions of `like`."""
    return nn.ModuleList(Block(stack, like) for _ in range(stack.depth))
