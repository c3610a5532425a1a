"""Where a token is: sine-cosine tables, their resizing to other grids, and rotary angles."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from maskwork.core.models.constants import constant
from maskwork.core.models.spec import Resizing
from maskwork.geometry import Grid

_OFFSET = 0.1  # DINOv2's interpolate_offset


def _coordinates(grid: Grid) -> np.ndarray:
    """`[axes, tokens]`, with tokens numbered row by row."""
    return np.indices(grid).reshape(len(grid), -1)


def _angles(coordinates: np.ndarray, count: int) -> np.ndarray:
    return np.outer(coordinates, 10000.0 ** (-np.arange(count) / max(count, 1)))


def sincos_table(grid: Grid, width: int, class_token: bool) -> Tensor:
    """`[1, tokens, width]`. The axes come as in MAE (column, row) or V-JEPA (time, row, column)."""
    axes = _coordinates(grid)[::-1] if len(grid) == 2 else _coordinates(grid)
    angles = [_angles(axis, math.ceil(width / (2 * len(grid)))) for axis in axes]
    table = np.concatenate([wave(part) for part in angles for wave in (np.sin, np.cos)], axis=1)[:, :width]
    return torch.from_numpy(np.pad(table, ((int(class_token), 0), (0, 0)))).float()[None]


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2))


@constant
def axis_weights(old: int, new: int, how: Resizing) -> np.ndarray:
    """`[new, old]`: torch's interpolation along one axis, with corners not aligned."""
    span = new + _OFFSET if how == "bicubic_offset" else new
    centres = ((np.arange(new) + 0.5) * old / span - 0.5)[:, None]
    if how == "linear":
        return np.maximum(1 - np.abs(np.arange(old) - centres.clip(0, old - 1)), 0)
    if how == "antialiased":
        weights = _cubic((np.arange(old) - centres) / max(old / new, 1), -0.5)
        return weights / weights.sum(1, keepdims=True)
    taps, weights = np.floor(centres) + np.arange(-1, 3), np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), _cubic(taps - centres, -0.75))
    return weights


def resize_maps(maps: Tensor, height: int, width: int, how: Resizing) -> Tensor:
    """`[B, C, H, W]`, by one product for each axis, which every back end can run."""
    down, across = (axis_weights(maps, int(old), new, how) for old, new in zip(maps.shape[2:], (height, width)))
    return down @ (maps @ across.transpose(0, 1))


def resize_table(table: Tensor, old: Grid, new: Grid, how: Resizing = "bicubic") -> Tensor:
    """Resize patch positions `[1, tokens, D]` by one product per axis, which every back end can run."""
    width = table.shape[-1]
    moves_every_axis = how == "bicubic_offset" and tuple(old) != tuple(new)  # even one that keeps its length
    for axis, (before, after) in enumerate(zip(old, new)):
        if before != after or moves_every_axis:
            table = table.reshape(math.prod(new[:axis]), before, -1)
            table = axis_weights(table, before, after, how) @ table
    return table.reshape(1, -1, width)


@constant
def rotary_table(grid: Grid, head_width: int, as_vjepa2: bool) -> np.ndarray:
    """`[1, tokens, 2 * head_width]`: each channel's cosine, then its sine. Leftover channels are not turned.

    V-JEPA 2 gives the two channels of a pair different frequencies, so that its scores depend on absolute position.
    `as_vjepa2` does the same, for the sake of its weights.
    """
    pairs = head_width // len(grid) // 2
    per_axis = [_angles(axis, pairs) for axis in _coordinates(grid)]
    angles = np.concatenate([np.tile(part, 2) if as_vjepa2 else part.repeat(2, axis=1) for part in per_axis], axis=1)
    angles = np.pad(angles, ((0, 0), (0, head_width - angles.shape[1])))
    signs = np.resize([-1.0, 1.0], head_width)
    return np.concatenate([np.cos(angles), np.sin(angles) * signs], axis=1).astype(np.float32)[None]


@constant
def dinov3_table(grid: Grid, periods: tuple[float, ...]) -> np.ndarray:
    """A rotary table for `rotate_halves`. Patch centres lie between -1 and 1, and all frames of a video are alike."""
    centres = (2 * _coordinates(grid)[-2:].T + 1) / grid[-2:] - 1
    angles = (2 * np.pi * centres[:, :, None] / periods).reshape(len(centres), -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([cos, cos, -sin, sin], axis=1).astype(np.float32)[None]


@constant
def unturned(tokens: int, head_width: int) -> np.ndarray:
    """The rows of a rotary table for tokens that have no position."""
    return np.tile(np.repeat([1.0, 0.0], head_width), (1, tokens, 1))


def rotate_halves(x: Tensor, rotation: Tensor) -> Tensor:
    """As `rotate`, where a channel's partner is in the other half of the head."""
    cos, sin = rotation[:, None].to(x.dtype).chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat(x.chunk(2, dim=-1)[::-1], dim=-1), sin)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn adjacent channel pairs of `x` `[B, heads, tokens, channels]` by those tokens' rows of a rotary table."""
    cos, sin = rotation[:, None].to(x.dtype).chunk(2, dim=-1)
    if x.shape[-1] % 2:  # the last channel has no partner, and is a leftover one
        return torch.cat([rotate(x[..., :-1], torch.cat([cos[:, 0, :, :-1], sin[:, 0, :, :-1]], -1)), x[..., -1:]], -1)
    swapped = x.reshape(*x.shape[:-1], -1, 2).flip(-1).reshape(x.shape)
    return x * cos + swapped * sin
