"""A class for each pixel."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork.core.methods.base import Tensors
from maskwork.core.methods.pooled import PatchLevels, StandardisedLinear
from maskwork.core.methods.supervised import Supervised
from maskwork.core.models.positions import resize_maps
from maskwork.core.models.spec import Architecture
from maskwork.core.models.vit import grid_of, normalise

_CHANNELS = 16


class MaskHead(nn.Module):
    """The tokens say what is in each patch, and a few small convolutions of the pixels find its edges."""

    def __init__(self, encoder: Architecture, inputs: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.classes = encoder, classes
        self.tokens = StandardisedLinear(inputs, classes + _CHANNELS)
        self.pixels = nn.Conv2d(encoder.channels, _CHANNELS, 4, stride=2, padding=1)
        self.mix = nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1)
        self.out = nn.Conv2d(_CHANNELS, classes, 3, padding=1)

    def forward(self, levels: Tensor, pixels: Tensor) -> Tensor:
        """Logits `[B, classes, H, W]`."""
        tokens = self.tokens(levels.transpose(1, 2)).transpose(1, 2)
        coarse = tokens.reshape(-1, self.classes + _CHANNELS, *grid_of(pixels, self.encoder))
        normed = normalise(pixels.permute(0, 2, 3, 1), self.encoder, self.pixels.weight.dtype).permute(0, 3, 1, 2)
        fine = self.pixels(normed)
        coarse = resize_maps(coarse, int(fine.shape[2]), int(fine.shape[3]), "linear")
        detail = self.out(F.relu(self.mix(F.relu(fine + coarse[:, self.classes :]))))
        return resize_maps(detail + coarse[:, : self.classes], int(pixels.shape[2]), int(pixels.shape[3]), "linear")


def mask_loss(logits: Tensor, label: Tensor) -> Tensor:
    """Cross-entropy plus a Dice loss. Both are taken for each sample by itself, so micro-batches add up to their
    batch. Dice is over the classes that a sample has, and a pixel that has no label counts in neither.
    """
    classes = torch.arange(logits.shape[1], device=logits.device, dtype=logits.dtype)
    truth = (label.to(logits.dtype).flatten(1)[:, None] == classes[:, None]).to(logits.dtype)
    logs, areas = logits.flatten(2).log_softmax(1), truth.sum(2)
    entropy = -(truth * logs).sum((1, 2)) / areas.sum(1).clamp(min=1.0)
    found, is_present = logs.exp() * truth.sum(1, keepdim=True), areas.clamp(0.0, 1.0)
    dice = 2 * (found * truth).sum(2) / (found.sum(2) + areas).clamp(min=1.0)
    return (entropy + ((1 - dice) * is_present).sum(1) / is_present.sum(1).clamp(min=1.0)).mean()


class Segmenter(PatchLevels, Supervised):
    def new_head(self) -> nn.Module:
        inputs = self.encoders * len(self.levels) * self.spec.encoder.width
        return MaskHead(self.spec.encoder, inputs, len(self.spec.outputs))

    def run_head(self, inputs: Tensor, batch: Tensors) -> Tensor:
        return self.head(inputs, batch["pixels"])

    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        return mask_loss(predicted, batch["label"])
