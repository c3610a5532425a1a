"""Remembered patches, and how far an image's own lie from them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_ODD = 0.01  # the share of a view's patches that count as its oddest


def directions(levels: Tensor, count: int) -> Tensor:
    """From `[B, count * width, patches]` to vectors of length 1, `[count, B * patches, width]`."""
    tokens = levels.float().reshape(-1, count, int(levels.shape[1]) // count, int(levels.shape[2]))
    tokens = tokens.permute(1, 0, 3, 2).flatten(1, 2)
    return (tokens / (tokens.square().sum(2, keepdim=True) + 1e-6).sqrt()).to(levels.dtype)


def oddest(distances: Tensor) -> Tensor:
    """From `[B, patches]`, weights that add up to 1 over the farthest patches."""
    least = distances.topk(max(1, round(_ODD * int(distances.shape[1]))), dim=1).values[:, -1:]
    chosen = (distances >= least).to(distances.dtype)
    return chosen / chosen.sum(1, keepdim=True)


def oddness(distances: Tensor) -> Tensor:
    """`[B, 1]`: the mean distance of the oddest patches."""
    return (oddest(distances) * distances).sum(1, keepdim=True)


def odd_features(levels: Tensor, distances: Tensor) -> Tensor:
    """`[B, features]`: the mean of the oddest patches."""
    return (levels.float() * oddest(distances)[:, None]).sum(2)


class PatchMemory(nn.Module):
    """Each level has its own nearest patch, by the cosine, and its own `scale` for that distance."""

    patches: Tensor
    scale: Tensor

    def __init__(self, levels: int, width: int, count: int) -> None:
        super().__init__()
        self.register_buffer("patches", torch.zeros(levels, width, count))
        self.register_buffer("scale", torch.ones(levels))

    def cosines(self, levels: Tensor) -> Tensor:
        """`[levels, B * patches, remembered]`."""
        return directions(levels, len(self.scale)).to(self.patches.dtype) @ self.patches

    def forward(self, levels: Tensor) -> Tensor:
        """Distances `[B, patches]`."""
        each = (1 - self.cosines(levels).amax(2).float()) * self.scale.float()[:, None]
        return each.sum(0).reshape(-1, int(levels.shape[2]))
