"""Learning from labels, whatever their kind. The host draws mixup, cutmix and drop path; here they are only applied."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.base import Tensors, at_least_float32
from maskwork.core.methods.pooled import Pooled, StandardisedLinear, evidence_in_statistics
from maskwork.core.models.initialise import initialise
from maskwork.core.models.patch_memory import PatchMemory, odd_features, oddest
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
        self.adds_summary = False  # whether a prediction is flattened, and followed by the `summary` of its features
        self.adapted = features_of(spec, self.is_dense) if spec.adapted else None
        self.encoders = 2 if spec.adapted else 1
        self.memory = (
            PatchMemory(len(self.levels), spec.encoder.width, spec.patch_memory) if spec.patch_memory else None
        )
        self.head = self.new_head()
        initialise(self.encoder, "xavier")
        if isinstance(self.head, nn.Linear):
            nn.init.normal_(self.head.weight, std=2e-5)
            nn.init.zeros_(self.head.bias)

    def new_head(self) -> nn.Module:
        inputs = self.encoders * self.width + bool(self.memory) * len(self.levels) * self.spec.encoder.width
        return (StandardisedLinear if self.levels else nn.Linear)(inputs, len(self.spec.outputs))

    def pixels(self, batch: Tensors) -> Tensor:
        return mix_pixels(batch, self.encoder.dtype) if "mix_weight" in batch else batch["pixels"]

    def head_inputs(self, batch: Tensors, carried: Tensors, own: Tensor) -> Tensor:
        """Before the encoder's `own` features come its oddest patches, or the features of an adapted encoder.

        All of that encoder runs here, in the last segment.
        """
        if self.memory:
            levels = self.patch_levels(carried)
            return torch.cat([odd_features(levels, self.memory(levels)), own], dim=1)
        return own if self.adapted is None else torch.cat([self.adapted(batch).to(own.dtype), own], dim=1)

    def _head(self, batch: Tensors, carried: Tensors) -> Tensors:
        predicted, own = self._predicted(batch, carried)
        if self.training:
            return {"output": self.loss(predicted, batch)}
        return {"output": torch.cat([predicted.flatten(1), self.summary(own)], 1) if self.adds_summary else predicted}

    def predict_with_summary(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        predicted, own = self._predicted(batch, self.run(self.segments()[:-1], batch))
        return predicted, self.summary(own)

    def _predicted(self, batch: Tensors, carried: Tensors) -> tuple[Tensor, Tensor]:
        own = self.features(carried)
        return self.prediction(at_least_float32(self.run_head(self.head_inputs(batch, carried, own), batch))), own

    def run_head(self, inputs: Tensor, batch: Tensors) -> Tensor:
        return self.head(inputs)

    def evidence(self, levels: Tensor, direction: Tensor) -> Tensor:
        """What each patch adds to the head's outputs in that `direction`, beyond what a usual image has.

        `levels` are `[features, patches]`, as `PatchLevels` gives them for each encoder.
        """
        assert isinstance(self.head, nn.Linear)
        weight, width = direction @ self.head.weight, self.spec.encoder.width
        if not isinstance(self.head, StandardisedLinear):  # each patch stands in for the pooled token
            last = levels.reshape(self.encoders, -1, width, levels.shape[1])[:, -1].flatten(0, 1)
            return weight @ last / levels.shape[1]
        weight, centre, found = weight * self.head.scale, self.head.centre, torch.zeros(())
        if self.memory:
            odd, shares = len(levels), oddest(self.memory(levels[None]))[0]
            found, weight, centre = weight[:odd] @ (levels - centre[:odd, None]) * shares, weight[odd:], centre[odd:]
        by_level = (own.view(len(levels) // width, -1, width) for own in (weight, centre))
        return found + evidence_in_statistics(levels.view(-1, width, levels.shape[1]), *by_level)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        """The mean over the samples, so that micro-batches add up to their batch."""
        raise NotImplementedError
