"""Learning from labels, whatever their kind. The host draws mixup, cutmix and drop path; here they are only applied."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

from maskwork.core.methods.base import Method, Segment, Tensors, at_least_float32, block_segments, embedding_modules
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


class Supervised(Method):
    """A linear head on the pooled tokens. The encoder's last norm follows the pooling, as timm's `fc_norm` does.

    A kind of target adds its `loss`, and a `prediction` if the head's outputs are not that already.
    """

    def __init__(self, spec: ModelSpec, smoothing: float = 0.0) -> None:
        super().__init__(spec)
        self.smoothing = smoothing
        self.head = nn.Linear(spec.encoder.width, len(spec.outputs))
        initialise(self.encoder, "xavier")
        nn.init.normal_(self.head.weight, std=2e-5)
        nn.init.zeros_(self.head.bias)

    def segments(self) -> list[Segment]:
        depth = self.encoder.stack.depth
        return [
            Segment("embed", self._embed, embedding_modules("encoder"), 0),
            *block_segments(self._encode, ("encoder",), depth),
            Segment("head", self._head, ("encoder.norm", "head"), depth - 1),
        ]

    def _embed(self, batch: Tensors, carried: Tensors) -> Tensors:
        pixels = mix_pixels(batch, self.encoder.dtype) if "mix_weight" in batch else batch["pixels"]
        return {"x": self.encoder.embed(pixels)}

    def _encode(self, i: int, batch: Tensors, carried: Tensors) -> Tensors:
        rotation = self.encoder.rotation(self.grid(batch), carried["x"])
        drop_path = batch["drop_path"][:, i] if "drop_path" in batch else None
        return {"x": self.encoder.blocks[i](carried["x"], None, rotation, drop_path)}

    def _head(self, batch: Tensors, carried: Tensors) -> Tensors:
        outputs = at_least_float32(self.head(self.encoder.norm(self.encoder.pool(carried["x"], self.spec.pool))))
        predicted = self.prediction(outputs)
        return {"output": self.loss(predicted, batch) if self.training else predicted}

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        """The mean over the samples, so that micro-batches add up to their batch."""
        raise NotImplementedError
