"""Learning from labels, whatever their kind. The host draws mixup, cutmix and drop path; here they are only applied."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.base import Tensors, at_least_float32
from maskwork.core.methods.pooled import Pooled, StandardisedLinear
from maskwork.core.models.initialise import initialise
from maskwork.core.models.spec import ModelSpec


def partner(batch: Tensors, field: str) -> Tensor:
    """Each sample's mixing partner: the one it carries, or else its neighbour."""
    if f"partner_{field}" in batch:
        return batch[f"partner_{field}"]
    own = batch[field]
    return own.reshape(-1, 2, *own.shape[1:]).flip(1).reshape(own.shape)


def mixed(batch: Tensors, field: str, convert: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
    """A field of `[B, outputs]`, once it is converted, with each sample's share of its partner's."""
    own = convert(batch[field])
    if "mix_weight" not in batch:
        return own
    weight = batch["mix_weight"][:, None]
    return weight * own + (1 - weight) * convert(partner(batch, field))


def mix_pixels(batch: Tensors, dtype: torch.dtype) -> Tensor:
    """The partner's pixels inside `mix_box` (top, left, bottom, right), and a blend of the two outside it."""
    own, other = batch["pixels"].to(dtype), partner(batch, "pixels").to(dtype)
    top, left, bottom, right = (batch["mix_box"][:, i, None, None] for i in range(4))
    rows = torch.arange(own.shape[-2], device=own.device, dtype=top.dtype)[:, None]
    columns = torch.arange(own.shape[-1], device=own.device, dtype=top.dtype)
    inside = ((rows >= top) & (rows < bottom)).to(dtype) * ((columns >= left) & (columns < right)).to(dtype)
    share = batch["mix_blend"].to(dtype)[:, None, None] * (1 - inside)
    return other.addcmul(own - other, share.reshape(len(own), *[1] * (own.ndim - 3), *own.shape[-2:]))


class Supervised(Pooled):
    """A linear head on the pooled tokens.

    A kind of target adds its `loss`, and a `prediction` if the head's outputs are not that already.
    """

    def __init__(self, spec: ModelSpec, smoothing: float = 0.0) -> None:
        super().__init__(spec)
        self.smoothing, self.temperature = smoothing, 1.0
        self.adapted = features_of(spec, self.is_dense) if spec.adapted else None
        self.encoders = 2 if spec.adapted else 1
        self.head = self.new_head()
        initialise(self.encoder, "xavier")
        if isinstance(self.head, nn.Linear):
            nn.init.normal_(self.head.weight, std=2e-5)
            nn.init.zeros_(self.head.bias)

    def new_head(self) -> nn.Module:
        return (StandardisedLinear if self.levels else nn.Linear)(self.encoders * self.width, len(self.spec.outputs))

    def pixels(self, batch: Tensors) -> Tensor:
        return mix_pixels(batch, self.encoder.dtype) if "mix_weight" in batch else batch["pixels"]

    def head_inputs(self, batch: Tensors, carried: Tensors) -> Tensor:
        """The features of any adapted encoder come first. All of that encoder runs here, in the last segment."""
        own = self.features(carried)
        return own if self.adapted is None else torch.cat([self.adapted(batch).to(own.dtype), own], dim=1)

    def _head(self, batch: Tensors, carried: Tensors) -> Tensors:
        predicted = self.prediction(at_least_float32(self.head(self.head_inputs(batch, carried))))
        return {"output": self.loss(predicted, batch) if self.training else predicted}

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        """The mean over the samples, so that micro-batches add up to their batch."""
        raise NotImplementedError
