"""Batches whose samples have several views each. The views are the second axis of the pixels and the masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, cast

import numpy as np

from maskwork.datasets.batches import Loaded, MaskedBatches, Ticket, Wanted
from maskwork.datasets.decode.base import Picture
from maskwork.datasets.decode.resize_floats import Levels
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.detail import DetailMasker
from maskwork.datasets.transforms.colours import ColourChanges
from maskwork.datasets.transforms.views import CROP_DRAWS, TrainingViews, View, tile_size
from maskwork.geometry import Shape


@dataclass
class ViewMasker:
    """Draws the mask and the colours afresh for each view."""

    views: int
    masker: DetailMasker
    colours: ColourChanges

    def __call__(self, step_draws: Draws, draws: Draws, pixels: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """`pixels` are `[samples, views, H, W, C]`."""
        samples, views = np.divmod(np.arange(len(draws) * self.views), self.views)
        each, flat = draws.rows(samples).child(views), None if pixels is None else pixels.reshape(-1, *pixels.shape[2:])
        fields = {**self.masker(each, flat), **self.colours(each)}
        return {name: field.reshape(-1, self.views, *field.shape[1:]) for name, field in fields.items()}


@dataclass
class ViewBatches(MaskedBatches):
    """A file is decoded once for all its views. Those of a tile are crops of that one tile."""

    count: int

    def fields(self, tickets: list[Ticket], loaded: Loaded, step_draws: Draws, draws: Draws) -> Mapping[str, Any]:
        masker = cast(ViewMasker, self.maskers[tickets[0].step.shape.axes])
        return masker(step_draws, draws.child("mask"), loaded.pixels.movedim(2, -1).numpy())

    def load(self, shape: Shape, samples: list[int], draws: Draws) -> Loaded:
        loaded = super().load(shape, samples, draws)
        return loaded._replace(pixels=loaded.pixels.transpose(1, 2))

    def _blank(self, shape: Shape) -> np.ndarray:
        return np.stack([super()._blank(shape)] * self.count)

    def _seen(self, wanted: Wanted) -> tuple[np.ndarray, View]:
        item, shape = cast(Picture, self.source.open(wanted.file)), wanted.shape
        if zoom := self.views.zoom:
            tile = wanted._replace(shape=Shape(*tile_size(shape[:2], zoom), 0, 1))
            item = Levels(self._one_view(tile, item, TrainingViews(hflip=0, zoom=1))[0])
        drawn = wanted.draws().child("views").uniform(self.count, CROP_DRAWS)[0].tolist()
        views = [self.views._replace(zoom=0).choose(item, shape, own) for own in drawn]
        if prepare := getattr(item, "prepare", None):  # which an image has if it decodes only what a crop needs
            prepare([(view.box, view.size) for view in views])
        return np.stack([view.of(item) for view in views]), views[0]
