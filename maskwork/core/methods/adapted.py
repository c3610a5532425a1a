"""The second of two encoders under one head. It resizes the first's pixels to the size that it was adapted at."""

from __future__ import annotations

import torch
from torch import Tensor

from maskwork.core.methods.base import Tensors
from maskwork.core.methods.pooled import PatchLevels, Pooled
from maskwork.core.models.positions import resize_maps
from maskwork.core.models.spec import ModelSpec


def features_of(spec: ModelSpec, is_dense: bool) -> Pooled:
    """What a head reads from the adapted encoder of `spec`, or else from its only one."""
    if spec.adapted:
        return _InWindows(spec) if is_dense else _Resized(spec)
    return PatchLevels(spec) if is_dense else Pooled(spec)


class AllPatches(PatchLevels):
    """Those of a model's encoders, in the order of its head's inputs."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec := spec.replace(pool="levels"))
        self.adapted = _InWindows(spec) if spec.adapted else None

    def _head(self, batch: Tensors, carried: Tensors) -> Tensors:
        own = self.features(carried)
        return {"output": own if self.adapted is None else torch.cat([self.adapted(batch).to(own.dtype), own], dim=1)}


class _Resized(Pooled):
    def __init__(self, spec: ModelSpec) -> None:
        assert spec.adapted
        super().__init__(ModelSpec(method="encoder", encoder=spec.adapted.encoder, pool=spec.pool))
        self._windows, self._first_grid = spec.adapted.windows, spec.encoder.grid

    def pixels(self, batch: Tensors) -> Tensor:
        (rows, columns), (height, width) = self._windows, self.spec.encoder.input_size
        whole = resize_maps(batch["pixels"].to(self.encoder.dtype), rows * height, columns * width, "antialiased")
        cut = whole.clamp(0.0, 255.0).reshape(-1, self.spec.encoder.channels, rows, height, columns, width)
        return cut.permute(0, 2, 4, 1, 3, 5).reshape(-1, self.spec.encoder.channels, height, width)


class _InWindows(_Resized, PatchLevels):
    """The windows' tokens are put together again, and resized to the first encoder's grid."""

    def features(self, carried: Tensors) -> Tensor:
        (rows, columns), (height, width) = self._windows, self.spec.encoder.grid
        count = len(self.levels) * self.spec.encoder.width
        windows = super().features(carried).reshape(-1, rows, columns, count, height, width)
        whole = windows.permute(0, 3, 1, 4, 2, 5).reshape(-1, count, rows * height, columns * width)
        return resize_maps(whole, self._first_grid[0], self._first_grid[1], "linear").flatten(2)
