"""Telling whether a sample is like those that a model was trained on, by its distance to them in features."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.core.measure.ridge import Ridge
from maskwork.core.measure.thresholds import exceeded_by

_PREFIX = "familiar."
_SKETCH = 512  # dimensions that features are folded into, which keeps distances to within about 3%
_NEIGHBOURS = 3
_FLAGGED = 0.02  # the share of new samples of the same kind


class Familiar(NamedTuple):
    """A model file holds these beside the weights. They are used on the host, once a sample's views are averaged."""

    centre: Tensor
    scale: Tensor  # with random signs, so that the features which are added up do not reinforce each other
    known: Tensor  # `[samples, dimensions]`
    limit: Tensor

    @classmethod
    def of(
        cls, features: Tensor, parts: Sequence[float], known: np.ndarray, tested: Sequence[np.ndarray], sets: np.ndarray
    ) -> Familiar | None:
        """From the sorted rows that are `known`. The limit suits each kind of `tested` rows. Those stand for new
        samples, so each is measured only against the other `sets` of linked samples. None if there are no others.
        """
        ridge, generator = Ridge(features, known, parts), torch.Generator().manual_seed(0)
        signs = 2 * torch.randint(2, ridge.scale.shape, generator=generator) - 1
        own = cls(ridge.centre, ridge.scale * signs, torch.zeros(0), torch.zeros(()))
        own = own._replace(known=own.sketches(features[known]).half())
        limits = []
        for rows in tested:
            distances = own._distances(features[rows])
            distances[torch.from_numpy(sets[rows, None] == sets[known])] = math.nan  # which sorts last
            usual = distances.sort(1).values[:, :_NEIGHBOURS].nanmean(1)
            limits += [exceeded_by(_FLAGGED, usual[usual.isfinite()].numpy())] if usual.isfinite().any() else []
        return own._replace(limit=torch.tensor(max(limits))) if limits else None

    @classmethod
    def among(cls, tensors: dict[str, Tensor]) -> Familiar | None:
        if f"{_PREFIX}limit" not in tensors:
            return None
        return cls(*(tensors[_PREFIX + name].float() for name in cls._fields))

    @staticmethod
    def apart_from(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights alone."""
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(_PREFIX)}

    def tensors(self) -> dict[str, Tensor]:
        return {_PREFIX + name: tensor for name, tensor in self._asdict().items()}

    def sketches(self, features: Tensor) -> Tensor:
        width = min(_SKETCH, len(self.centre))
        standardised = F.pad((features - self.centre) * self.scale, (0, -len(self.centre) % width))
        return standardised.reshape(-1, math.ceil(len(self.centre) / width), width).sum(1)

    def _distances(self, features: Tensor) -> Tensor:
        own, known = self.sketches(features), self.known.float()
        return (own.square().sum(1, keepdim=True) + known.square().sum(1) - 2 * own @ known.T).clamp(min=0).sqrt()

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        """For each row. It is also traced for ONNX. Features that are not finite are unfamiliar."""
        nearest = self._distances(features).topk(min(_NEIGHBOURS, len(self.known)), largest=False).values
        return ~(nearest.mean(1) <= self.limit)
