"""Classification of images or clips. The host draws mixup, cutmix and drop path; here they are only applied."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.methods.base import Method, Segment, Tensors, at_least_float32, block_segments, embedding_modules
from maskwork.core.models.initialise import initialise
from maskwork.core.models.spec import ModelSpec


def _partner(batch: Tensors, field: str) -> Tensor:
    """Each sample's mixing partner: the one it carries, or else its neighbour."""
    if f"partner_{field}" in batch:
        return batch[f"partner_{field}"]
    own = batch[field]
    return own.reshape(-1, 2, *own.shape[1:]).flip(1).reshape(own.shape)


def mix_pixels(batch: Tensors, dtype: torch.dtype) -> Tensor:
    """The partner's pixels inside `mix_box` (top, left, bottom, right), and a blend of the two outside it."""
    own, other = batch["pixels"].to(dtype), _partner(batch, "pixels").to(dtype)
    top, left, bottom, right = (batch["mix_box"][:, i, None, None] for i in range(4))
    rows = torch.arange(own.shape[-2], device=own.device, dtype=top.dtype)[:, None]
    columns = torch.arange(own.shape[-1], device=own.device, dtype=top.dtype)
    inside = ((rows >= top) & (rows < bottom)).to(dtype) * ((columns >= left) & (columns < right)).to(dtype)
    share = batch["mix_blend"].to(dtype)[:, None, None] * (1 - inside)
    return other.addcmul(own - other, share.reshape(len(own), *[1] * (own.ndim - 3), *own.shape[-2:]))


class Classifier(Method):
    """The encoder's last norm is applied after pooling, as timm's `fc_norm` is."""

    def __init__(self, spec: ModelSpec, smoothing: float = 0.0) -> None:
        super().__init__(spec)
        self.smoothing = smoothing
        self.head = nn.Linear(spec.encoder.width, len(spec.classes))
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
        logits = at_least_float32(self.head(self.encoder.norm(self.encoder.pool(carried["x"], self.spec.pool))))
        if not self.training:
            return {"output": logits}
        targets = self._soft_targets(batch, logits.dtype)
        if self.spec.multi_label:
            # Binary cross-entropy is spelled out, since PopTorch takes the built-in for a final loss.
            return {"output": (F.softplus(logits) - targets * logits).mean()}
        if "margins" in batch:
            logits = logits - batch["margins"]
        return {"output": -(targets * logits.log_softmax(-1)).sum(-1).mean()}

    def _soft_targets(self, batch: Tensors, dtype: torch.dtype) -> Tensor:
        targets = self._flags(batch["label"]).to(dtype)
        if "mix_weight" in batch:
            weight = batch["mix_weight"][:, None]
            targets = weight * targets + (1 - weight) * self._flags(_partner(batch, "label")).to(dtype)
        return targets * (1 - self.smoothing) + self.smoothing / max(2, len(self.spec.classes))

    def _flags(self, label: Tensor) -> Tensor:
        """`[B, classes]`, as several labels come already."""
        if self.spec.multi_label:
            return label
        return label[:, None] == torch.arange(len(self.spec.classes), device=label.device, dtype=label.dtype)
