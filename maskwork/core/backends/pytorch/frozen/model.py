"""A frozen model: its blocks' layers replaced by packed products, and its batches cut to suit a CPU's cache."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.backends.pytorch.frozen.products import Int8Product, Product, floating_product
from maskwork.core.models.blocks import Block, LayerScale
from maskwork.core.models.spec import Architecture
from maskwork.core.models.vit import VisionTransformer, grid_of

Run = Callable[[Tensor], Tensor]  # from pixels on the device to the model's output

_TOKENS_FOR_A_THREAD = 1024
_TYPICAL_TOKENS = 1024


class FrozenModel:
    """Stands for `run`, which uses `encoder`. The modules are changed only during a call."""

    def __init__(self, run: Run, encoder: VisionTransformer, precision: str) -> None:
        self.precision, self._run, self._encoder = precision, run, encoder
        self._forwards: dict[nn.Module, Product] = {}
        with torch.no_grad():
            self._pack()

    def __call__(self, pixels: Tensor) -> Tensor:
        tokens = math.prod(grid_of(pixels, self._encoder.architecture))
        size = len(pixels) if pixels.is_cuda else math.ceil(_TOKENS_FOR_A_THREAD * torch.get_num_threads() / tokens)
        with torch.no_grad(), _replaced(self._forwards):
            return torch.cat([self._run(part) for part in pixels.tensor_split(max(1, len(pixels) // size))])

    def _pack(self) -> None:
        """int8 leaves the first block in float32, since every later one magnifies its errors."""
        is_int8 = self.precision == "int8"
        folds_scales = self.precision != "float16"  # in which a small one would underflow
        typical: dict[nn.Module, Tensor] = {}
        outputs = self._encoder.block_outputs(_noise(self._encoder.architecture)) if is_int8 else None
        for depth, block in enumerate(self._encoder.blocks):
            assert isinstance(block, Block)
            scales = {block.attn.qkv: None, block.attn.proj: block.ls1, block.mlp.fc1: None, block.mlp.fc2: block.ls2}
            if outputs:
                with _replaced({layer: functools.partial(_noting, typical, layer) for layer in scales}):
                    next(outputs)
            for layer, scale in scales.items():
                weight, bias = layer.weight.detach(), layer.bias.detach()
                if isinstance(scale, LayerScale) and folds_scales:
                    weight, bias = weight * scale.gamma[:, None], bias * scale.gamma
                    self._forwards[scale] = _unchanged
                if is_int8 and depth:
                    self._forwards[layer] = Int8Product(weight, bias, typical.pop(layer))
                else:
                    self._forwards[layer] = floating_product(weight, bias, "float32" if is_int8 else self.precision)


def _noise(known: Architecture) -> Tensor:
    """Pixels with detail at every scale. Unlike the user's, they give the same rounding whatever the data."""
    generator, frames = torch.Generator().manual_seed(0), [known.frames] * known.video
    shape = (math.ceil(_TYPICAL_TOKENS / math.prod(known.grid)), known.channels, *frames, *known.input_size)
    sides = [2**octave for octave in range(1, int(math.log2(max(shape[-2:]))) + 1)]
    noise = torch.zeros(shape)
    for side in sides:
        own, shared = (
            torch.randn(shape[0], bands, *shape[2:-2], side, side, generator=generator) for bands in (shape[1], 1)
        )
        coarse = (shared + 0.5 * own).flatten(1, -3) * side**-0.4
        noise += F.interpolate(coarse, shape[-2:], mode="bilinear").view(shape)
    mean, std = (torch.tensor(values).view(-1, *[1] * (noise.ndim - 2)) for values in (known.mean, known.std))
    return 255 * (mean + std * noise / noise.std())


def _noting(inputs: dict[nn.Module, Tensor], layer: nn.Linear, x: Tensor) -> Tensor:
    inputs[layer] = x
    return F.linear(x, layer.weight, layer.bias)


def _unchanged(x: Tensor) -> Tensor:
    return x


@contextlib.contextmanager
def _replaced(forwards: dict[nn.Module, Product]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
