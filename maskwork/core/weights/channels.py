"""Adapting trained weights to other channels."""

from __future__ import annotations

import torch
from torch import Tensor

from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture

_RGB = "rgb"


def _sources(old: Architecture, new: Architecture) -> list[int] | None:
    """For each new channel, the old one that goes on in it. None where there is no telling."""
    known = old.bands or (range(old.channels) if old.channels > 3 else ())
    if new.bands and set(new.bands) <= set(known):
        return [known.index(band) for band in new.bands]
    if new.channels == 3 and old.colours and all(old.colours.count(colour) == 1 for colour in _RGB):
        return [old.colours.index(colour) for colour in _RGB]
    return list(range(old.channels)) if old.channels == new.channels else None


def _colours(old: Architecture, new: Architecture) -> str | None:
    """Those of the new channels, where the old ones are red, green and blue and nothing more is known."""
    return new.colours if old.channels == 3 and not _sources(old, new) else None


def _fitted(weights: Tensor, old: Architecture, new: Architecture) -> Tensor:
    if sources := _sources(old, new):
        return weights.index_select(1, torch.tensor(sources))
    grey = weights.mean(1)
    own = dict(zip(_RGB, weights.unbind(1)))
    return torch.stack([own.get(colour, grey) for colour in _colours(old, new) or "-" * new.channels], 1)


def _embedding(weights: Tensor, old: Architecture, new: Architecture) -> Tensor:
    """The channels of one colour share its weights. Those of none are divided by less, so that each still shows beside
    the colours. Without colours, an image whose channels are all alike gives about the tokens that it gave.
    """
    fitted = _fitted(weights, old, new)
    if not (colours := _colours(old, new)):
        return fitted * (old.channels / new.channels)
    divisors = [colours.count(colour) ** (0.5 if colour == "-" else 1) for colour in colours]
    shares = torch.stack([part / divisor for part, divisor in zip(fitted.unbind(1), divisors)], 1)
    lacking = [at for at, colour in enumerate(_RGB) if colour not in colours]
    return shares + weights[:, lacking].sum(1, keepdim=True) / new.channels


def fit_channels(tensors: Tensors, old: Architecture, new: Architecture, predicts_pixels: bool = False) -> Tensors:
    fitted = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("embed.proj.weight"):
            fitted[name] = _embedding(tensor, old, new)
        elif predicts_pixels and name.startswith("pred."):
            fitted[name] = _fitted(tensor.unflatten(0, (-1, old.channels)), old, new).flatten(0, 1)
    return fitted


def channel_change(old: Architecture, new: Architecture) -> str:
    sources = _sources(old, new)
    if sources == list(range(old.channels)):
        return ""
    how = "each band keeps its own weights" if sources else "each gets the mean of the old weights"
    if colours := _colours(old, new):
        how = f"they get the weights of the colours {colours} (r is red, g green, b blue and - grey)"
    return f"the patch embedding and any head for pixels go from {old.channels} to {new.channels} channels, and {how}"
