"""Masked contrast: each view of an image, with some of its patches hidden, must find the others among those of its set.

The loss is SimCLR's. A set is so many neighbouring samples of the global batch, and a micro-batch holds whole sets, so
the split of a batch does not change the loss. Fields have the axes `[samples, views, ...]`.
"""

from __future__ import annotations

import math
from typing import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.methods.base import Method, Segment, Tensors, at_least_float32, block_segments, embedding_modules
from maskwork.core.models.constants import constant
from maskwork.core.models.initialise import initialise
from maskwork.core.models.spec import ModelSpec
from maskwork.core.models.vit import Pick
from maskwork.geometry import Grid, kept_tokens

_MOST_HIDDEN, _OUTPUTS = 2048, 128
_NEVER = -1e4  # the logit of a view for itself


def recoloured(patches: Tensor, gains: Tensor, mix: Tensor | None) -> Tensor:
    """Patches `[N, tokens, values]` of levels from 0 to 255, with each view's brightness and contrast `gains` `[N, 2]`
    and its `mix` of red, green and blue `[N, 3, 3]`. Contrast turns about the mean of these patches.
    """
    if mix is not None:
        patches = (patches.reshape(patches.shape[0], -1, 3) @ mix.to(patches.dtype)).reshape(patches.shape)
    brightness, contrast = gains[:, :1, None], gains[:, 1:, None]
    offset = at_least_float32(patches).mean((1, 2), keepdim=True) * brightness * (1 - contrast)
    return torch.addcmul(offset.to(patches.dtype), patches, (brightness * contrast).to(patches.dtype)).clamp(0.0, 255.0)


def _standardised(sets: Tensor) -> Tensor:
    """A batch norm over each set by itself. It stores no statistics, since the projector serves only training."""
    values = at_least_float32(sets)
    centred = values - values.mean(1, keepdim=True)
    return (centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt()).to(sets.dtype)


class Projector(nn.Module):
    """From `[sets, views in a set, inputs]` to vectors of unit length."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, min(_MOST_HIDDEN, 4 * inputs), bias=False)
        self.fc2 = nn.Linear(self.fc1.out_features, min(_OUTPUTS, inputs))

    def forward(self, sets: Tensor) -> Tensor:
        outputs = at_least_float32(self.fc2(F.relu(_standardised(self.fc1(_standardised(sets))))))
        return (outputs * (outputs.square().sum(-1, keepdim=True) + 1e-12).rsqrt()).to(sets.dtype)


@constant
def _itself(count: int) -> np.ndarray:
    return np.eye(count) * _NEVER


@constant
def _partners(count: int, views: int) -> np.ndarray:
    """For each view of a set, the share of its target that each other view has."""
    sample = np.arange(count) // views
    return ((sample[:, None] == sample) - np.eye(count)) / (views - 1)


class Contrast(Method):
    def __init__(self, spec: ModelSpec, set_size: int = 32, temperature: float = 0.2) -> None:
        super().__init__(spec)
        self.set_size, self.temperature = set_size, temperature
        initialise(self.encoder, "xavier")
        self.encoder.norm.requires_grad_(False)  # the projector's first norm undoes it, so its gradient is only noise
        self.projector = Projector((1 + spec.encoder.class_token) * spec.encoder.width)

    def inputs(self, fields: Collection[str]) -> list[str]:
        """The mix of colours leaves grey as it is."""
        return ["pixels", "ids_shuffle", "colour_gains", *["colour_mix"] * self.spec.encoder.profile.has_hue]

    def segments(self) -> list[Segment]:
        depth = self.encoder.stack.depth
        return [
            Segment("embed", self._embed, embedding_modules("encoder"), 0),
            *block_segments(self._encode, ("encoder",), depth),
            Segment("loss", self._loss, ("encoder.norm", "projector"), depth - 1),
        ]

    def grid(self, batch: Tensors) -> Grid:
        return tuple(int(side) // self.spec.encoder.patch_size for side in batch["pixels"].shape[3:])

    def _visible(self, batch: Tensors) -> Pick:
        kept = kept_tokens(math.prod(self.grid(batch)), self.spec.mask_ratio)
        return self.picker(batch["ids_shuffle"].flatten(0, 1)[:, :kept])

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        views = {name: batch[name].flatten(0, 1) for name in self.inputs(batch)}

        def recolour(patches: Tensor) -> Tensor:
            return recoloured(patches.to(self.encoder.dtype), views["colour_gains"], views.get("colour_mix"))

        return {"x": self.encoder.embed(views["pixels"], self._visible(batch), recolour)}

    def _encode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        rotation = self.encoder.rotation(self.grid(batch), carried["x"], lambda table: self._visible(batch)(table))
        return {"x": self.encoder.blocks[i](carried["x"], None, rotation)}

    def _loss(self, batch: Tensors, carried: Tensors) -> Tensors:
        tokens, (samples, views) = self.encoder.norm(carried["x"]), map(int, batch["pixels"].shape[:2])
        pools = ["cls", "mean"] if self.spec.encoder.class_token else ["mean"]
        features, count = torch.cat([self.encoder.pool(tokens, how) for how in pools], 1), min(self.set_size, samples)
        points = self.projector(features.reshape(samples // count, count * views, -1))
        logits = at_least_float32(points @ points.transpose(1, 2)) / self.temperature
        logs = (logits + _itself(logits, count * views)).log_softmax(-1)
        return {"output": -(logs * _partners(logs, count * views, views)).sum(-1).mean()}
