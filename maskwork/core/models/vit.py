"""One vision transformer for 2D and 3D grids of any shape, with timm's parameter names.

Pixels keep their narrow type until they have been cut into patches and the wanted patches are picked, so that a hidden
patch is never converted, normalised or embedded.
"""

from __future__ import annotations

import collections
from typing import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.models.blocks import make_blocks
from maskwork.core.models.constants import constant
from maskwork.core.models.positions import dinov3_table, resize_table, rotary_table, sincos_table, unturned
from maskwork.core.models.spec import Architecture, Stack
from maskwork.geometry import Grid

Pick = Callable[[Tensor], Tensor]  # [B or 1, L, D] to the wanted tokens [B, K, D]


def _every_token(tokens: Tensor) -> Tensor:
    return tokens


def grid_of(pixels: Tensor, architecture: Architecture) -> Grid:
    return tuple(int(size) // patch for size, patch in zip(pixels.shape[2:], architecture.patch_shape))


def to_patches(pixels: Tensor, architecture: Architecture) -> Tensor:
    """`[B, C, (T,) H, W]` to `[B, tokens, values]`, with a patch's values ordered (frame,) row, column, channel."""
    grid, patch = grid_of(pixels, architecture), architecture.patch_shape
    cut = pixels.reshape(*pixels.shape[:2], *(n for pair in zip(grid, patch) for n in pair))
    return cut.permute(0, *range(2, cut.ndim, 2), *range(3, cut.ndim, 2), 1).flatten(1, len(grid)).flatten(2)


def normalise(patches: Tensor, architecture: Architecture, dtype: torch.dtype) -> Tensor:
    """Patches of values from 0 to 255, in the units that the encoder was trained on."""
    patches = patches.to(dtype)
    mean, std, pixels = architecture.mean, architecture.std, int(patches.shape[-1]) // architecture.channels
    return torch.addcmul(_offsets(patches, mean, std, pixels), patches, _scales(patches, std, pixels))


@constant
def _offsets(mean: tuple[float, ...], std: tuple[float, ...], pixels: int) -> np.ndarray:
    return np.tile(-np.array(mean) / np.array(std), pixels)


@constant
def _scales(std: tuple[float, ...], pixels: int) -> np.ndarray:
    return np.tile(1 / (255 * np.array(std)), pixels)


class PatchEmbed(nn.Module):
    """Holds a strided convolution's weights, and applies them as a linear map to patches that are already cut out."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        patch = architecture.patch_shape
        convolution: Callable[..., nn.Conv2d | nn.Conv3d] = nn.Conv3d if architecture.video else nn.Conv2d
        self.proj = convolution(architecture.channels, architecture.width, patch, patch)

    def forward(self, patches: Tensor) -> Tensor:
        kernel = self.proj.weight
        return F.linear(patches, kernel.permute(0, *range(2, kernel.ndim), 1).flatten(1), self.proj.bias)


class Transformer(nn.Module):
    """Blocks, their final norm, and the positions of a grid: what encoder, decoder and predictor have in common."""

    pos_embed: Tensor

    def __init__(self, stack: Stack, architecture: Architecture, learn_positions: bool = False) -> None:
        super().__init__()
        self.stack = stack
        self.architecture = architecture
        self.prefix = architecture.class_token + architecture.registers  # the tokens before the patches
        if not architecture.rotary:
            table = sincos_table(architecture.table_grid, stack.width, architecture.class_token)
            if learn_positions:
                self.pos_embed = nn.Parameter(table)
            else:
                self.register_buffer("pos_embed", table)
        self.blocks = make_blocks(stack, architecture)
        self.norm = nn.LayerNorm(stack.width, eps=architecture.norm_eps)

    def add_positions(self, x: Tensor, grid: Grid, pick: Pick = _every_token) -> Tensor:
        """`x` holds the picked patch tokens, or one token that is to stand at each picked place."""
        known = self.architecture
        if known.rotary:
            return x
        table = self.pos_embed[:, int(known.class_token) :]
        return x + pick(resize_table(table, known.table_grid, grid, known.resizing))

    def rotation(self, grid: Grid, like: Tensor, pick: Pick = _every_token) -> Tensor | None:
        """The rotary angles of any class token and registers and of the picked patches, if the model has any."""
        known, head_width = self.architecture, self.stack.width // self.stack.heads
        if not known.rotary:
            return None
        if known.positions == "rotary_dinov3":
            patches = pick(dinov3_table(like, grid, known.rotary_periods))
        else:
            patches = pick(rotary_table(like, grid, head_width, known.positions == "rotary_vjepa2"))
        if not self.prefix:
            return patches
        return torch.cat([unturned(patches, self.prefix, head_width).expand(patches.shape[0], -1, -1), patches], dim=1)


class Decoder(Transformer):
    """Takes the encoder's tokens and mask tokens, and gives so many `outputs` for each."""

    def __init__(self, stack: Stack | None, encoder: Architecture, outputs: int, mask_tokens: int = 1) -> None:
        assert stack is not None
        if encoder.rotary_periods:  # they are made for the encoder's heads alone
            encoder = encoder.replace(positions="fixed", rotary_periods=())
        super().__init__(stack, encoder)
        self.embed = nn.Linear(encoder.width, stack.width)
        self.mask_token = nn.Parameter(torch.zeros(mask_tokens, 1, stack.width))
        self.pred = nn.Linear(stack.width, outputs)


class VisionTransformer(Transformer):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, architecture, learn_positions=architecture.positions == "learned")
        self.patch_embed = PatchEmbed(architecture)
        if architecture.class_token:
            self.cls_token = nn.Parameter(torch.zeros(1, 1, architecture.width))
        if architecture.registers:
            self.reg_token = nn.Parameter(torch.zeros(1, architecture.registers, architecture.width))
        if architecture.pre_norm:
            self.norm_pre = nn.LayerNorm(architecture.width, eps=architecture.norm_eps)

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def embed(self, pixels: Tensor, pick: Pick = _every_token, recolour: Pick = _every_token) -> Tensor:
        """Pixels from 0 to 255 to the first block's input: any class token and registers, then the picked patches."""
        known, first = self.architecture, []
        patches = normalise(recolour(pick(to_patches(pixels, known))), known, self.dtype)
        x = self.add_positions(self.patch_embed(patches), grid_of(pixels, known), pick)
        if known.class_token:
            first.append(self.cls_token if known.rotary else self.cls_token + self.pos_embed[:, :1])
        if known.registers:
            first.append(self.reg_token)
        x = torch.cat([*(tokens.expand(x.shape[0], -1, -1) for tokens in first), x], dim=1) if first else x
        return self.norm_pre(x) if known.pre_norm else x

    def forward(self, pixels: Tensor) -> Tensor:
        """Pixels `[B, C, (T,) H, W]` from 0 to 255 to normed tokens `[B, tokens, width]`, the patches last."""
        (x,) = collections.deque(self.block_outputs(pixels), maxlen=1)
        return self.norm(x)

    def block_outputs(self, pixels: Tensor) -> Iterator[Tensor]:
        x = self.embed(pixels)
        rotation = self.rotation(grid_of(pixels, self.architecture), x)
        for block in self.blocks:
            x = block(x, rotation=rotation)
            yield x

    def pool(self, tokens: Tensor, how: str) -> Tensor:
        return tokens[:, 0] if how == "cls" else tokens[:, self.prefix :].mean(1)
