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


def _fitted(weights: Tensor, axis: int, old: Architecture, new: Architecture) -> Tensor:
    if sources := _sources(old, new):
        return weights.index_select(axis, torch.tensor(sources))
    return weights.mean(axis, keepdim=True).repeat_interleave(new.channels, axis)


def fit_channels(tensors: Tensors, old: Architecture, new: Architecture) -> Tensors:
    """A picture whose channels are all alike gives about the tokens that it gave."""
    return {
        name: _fitted(tensor, 1, old, new) * (old.channels / new.channels)
        if name.endswith("embed.proj.weight")
        else tensor
        for name, tensor in tensors.items()
    }


def fit_pixel_head(decoder: Tensors, old: Architecture, new: Architecture) -> Tensors:
    return {
        name: _fitted(tensor.unflatten(0, (-1, old.channels)), 1, old, new).flatten(0, 1)
        if name.startswith("pred.")
        else tensor
        for name, tensor in decoder.items()
    }


def channel_change(old: Architecture, new: Architecture) -> str:
    sources = _sources(old, new)
    if sources == list(range(old.channels)):
        return ""
    how = "each band keeps its own weights" if sources else "each gets the mean of the old weights"
    return f"the patch embedding and any head for pixels go from {old.channels} to {new.channels} channels, and {how}"
