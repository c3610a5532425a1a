"""An encoder, and the features that a head reads from it."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.methods.base import Method, Segment, Tensors, at_least_float32, block_segments, embedding_modules
from maskwork.core.models.spec import ModelSpec

_LEVELS = 4
_LAST_LEVEL, _CLASS_TOKEN = 3, 2  # how many times these count, where features are fitted


def level_blocks(depth: int) -> list[int]:
    """The blocks that end each quarter of the encoder."""
    return sorted({math.ceil(depth * level / _LEVELS) - 1 for level in range(1, _LEVELS + 1)})


def feature_parts(spec: ModelSpec) -> list[int]:
    """Features come in parts as wide as the encoder. For each, how much it counts."""
    if spec.pool != "levels":
        return [1]
    levels = [1] * (len(level_blocks(spec.encoder.depth)) - 1) + [_LAST_LEVEL]
    return [level * part for level in levels for part in [_CLASS_TOKEN] * spec.encoder.class_token + [1] * 4]


def _moments(tokens: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation."""
    mean = tokens.mean(axis)
    return mean, ((tokens - mean.unsqueeze(axis)).square().mean(axis) + 1e-6).sqrt()


def patch_summary(levels: Tensor) -> Tensor:
    """From `[B, features, patches]`."""
    return torch.cat(_moments(at_least_float32(levels), 2), dim=1)


def evidence_in_statistics(levels: Tensor, weight: Tensor, centre: Tensor) -> Tensor:
    """Divides a linear function of the statistics of `[levels, width, patches]` among the patches that caused them.

    `weight` and `centre` are `[levels, statistics, width]`. A class token belongs to no place, and is left out.
    """
    mean, deviation = (one[..., None] for one in _moments(levels, 2))
    extremes = levels.amax(2, keepdim=True), levels.amin(2, keepdim=True)
    values = levels, deviation, *extremes
    shares = torch.ones_like(levels), (levels - mean).square() + 1e-6, *((levels == one).float() for one in extremes)
    each = zip(weight[:, -4:, :, None].unbind(1), centre[:, -4:, :, None].unbind(1), values, shares)
    parts = [w * (value - c) * share / share.sum(2, keepdim=True) for w, c, value, share in each]
    return torch.stack(parts).sum((0, 1, 2))


def pooled_columns(spec: ModelSpec) -> slice:
    """Where the features of the pool `levels` have the last block's mean patch, or with `cls` its class token."""
    first = -(4 + (spec.pool == "cls")) * spec.encoder.width
    return slice(first, first + spec.encoder.width)


class StandardisedLinear(nn.Linear):
    """Some features of early blocks vary by a hundredth of their size, which a half-precision product would lose."""

    centre: Tensor
    scale: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(((features - self.centre) * self.scale).to(self.centre.dtype))


class Pooled(Method):
    """With the pools `mean` and `cls`, the encoder's last norm follows the pooling, as timm's `fc_norm` does.

    `levels` reads four depths. Of each it takes the class token, and the patches' mean, standard deviation, maximum and
    minimum. Early blocks have the textures that matter far from photographs, and the extremes show small things.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.levels = level_blocks(spec.encoder.depth) if spec.pool == "levels" else []
        self.width = len(feature_parts(spec)) * spec.encoder.width
        if self.levels:
            self.carried = ("x", "levels", *["patches"] * self._has_patches_too)

    @property
    def _has_patches_too(self) -> bool:
        return bool(self.spec.patch_memory)

    def segments(self) -> list[Segment]:
        depth = self.encoder.stack.depth
        own = [name for name, _ in self.named_children() if name != "encoder"]
        return [
            Segment("embed", self._embed, embedding_modules("encoder"), 0),
            *block_segments(self._encode, ("encoder",), depth),
            Segment("head", self._head, ("encoder.norm", *own), depth - 1),
        ]

    def pixels(self, batch: Tensors) -> Tensor:
        return batch["pixels"]

    def features(self, carried: Tensors) -> Tensor:
        if self.levels:
            return torch.cat([carried["levels"], *self._statistics(self.encoder.norm(carried["x"]))], dim=1)[:, 1:]
        return self.encoder.norm(self.encoder.pool(carried["x"], self.spec.pool))

    def patch_levels(self, carried: Tensors) -> Tensor:
        """Beside the statistics of a model that has a memory: the features of `PatchLevels`."""
        return torch.cat([carried["patches"], self._patches(self.encoder.norm(carried["x"]))], dim=1)[:, 1:]

    def summary(self, features: Tensor) -> Tensor:
        """One row for each sample, by which it is judged familiar."""
        return at_least_float32(features)

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        x = self.encoder.embed(self.pixels(batch))
        # Every stage of a pipeline passes on the same tensors, so the levels start with a column that is not used.
        carried = {"x": x, "levels": at_least_float32(x[:, 0, :1])} if self.levels else {"x": x}
        return {**carried, "patches": self._patches(x)[:, :1]} if self._has_patches_too else carried

    def _encode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        rotation = self.encoder.rotation(self.grid(batch), carried["x"])
        drop_path = batch["drop_path"][:, i] if "drop_path" in batch else None
        x = self.encoder.blocks[i](carried["x"], None, rotation, drop_path)
        if i not in self.levels[:-1]:
            return {**carried, "x": x}
        width = self.spec.encoder.width
        # torch 2.0 exports a norm to ONNX only if it has a weight and a bias.
        weight, bias = (x.new_ones(width), x.new_zeros(width)) if torch.jit.is_tracing() else (None, None)
        normed = F.layer_norm(x, (width,), weight, bias, eps=self.spec.encoder.norm_eps)
        found = {"x": x, "levels": torch.cat([carried["levels"], *self._statistics(normed)], dim=1)}
        if self._has_patches_too:
            found["patches"] = torch.cat([carried["patches"], self._patches(normed)], dim=1)
        return found

    def _patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.encoder.prefix :].transpose(1, 2)

    def _statistics(self, normed: Tensor) -> list[Tensor]:
        tokens = at_least_float32(normed)
        patches = tokens[:, self.encoder.prefix :]
        first = [tokens[:, 0]] if self.spec.encoder.class_token else []
        return [*first, *_moments(patches, 1), patches.amax(1), patches.amin(1)]

    def _head(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": self.features(carried)}


class PatchLevels(Pooled):
    """Its features are the patch tokens of four depths, `[B, 4 * width, patches]`."""

    is_dense = True
    _has_patches_too = False

    def summary(self, features: Tensor) -> Tensor:
        return patch_summary(features)

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        x = self.encoder.embed(self.pixels(batch))
        return {"x": x, "levels": x[:, self.encoder.prefix :, :1].transpose(1, 2)}

    def _statistics(self, normed: Tensor) -> list[Tensor]:
        return [self._patches(normed)]


class PatchSummary(PatchLevels):
    is_dense = False

    def _head(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": self.summary(self.features(carried))}
