"""Adapting trained weights to other channels."""

from __future__ import annotations

import torch
from torch import Tensor

from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture


def _sources(old: Architecture, new: Architecture) -> list[int] | None:
    """For each new channel, the old one that goes on in it. None where there is no telling."""
    known = old.bands or (range(old.channels) if old.channels > 3 else ())
    if new.bands and set(new.bands) <= set(known):
        return [known.index(band) for band in new.bands]
    return list(range(old.channels)) if old.channels == new.channels else None


def _fitted(weights: Tensor, old: Architecture, new: Architecture) -> Tensor:
    if sources := _sources(old, new):
        return weights.index_select(1, torch.tensor(sources))
    return weights.mean(1, keepdim=True).repeat_interleave(new.channels, 1)


def fit_channels(tensors: Tensors, old: Architecture, new: Architecture, predicts_pixels: bool = False) -> Tensors:
    """An image whose channels are all alike gives about the tokens that it gave."""
    fitted = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("embed.proj.weight"):
            fitted[name] = _fitted(tensor, old, new) * (old.channels / new.channels)
        elif predicts_pixels and name.startswith("pred."):
            fitted[name] = _fitted(tensor.unflatten(0, (-1, old.channels)), old, new).flatten(0, 1)
    return fitted


def channel_change(old: Architecture, new: Architecture) -> str:
    sources = _sources(old, new)
    if sources == list(range(old.channels)):
        return ""
    how = "each band keeps its own weights" if sources else "each gets the mean of the old weights"
    return f"the patch embedding and any head for pixels go from {old.channels} to {new.channels} channels, and {how}"
