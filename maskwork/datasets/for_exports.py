"""Decoding for the script of an ONNX export. Exported folders call this by name, so its arguments must not change."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import numpy as np

from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.images import open_picture
from maskwork.datasets.sources.base import Profiled, Source
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.datasets.targets.masks.footprints import Footprint
from maskwork.datasets.tiles.grid import TileGrid
from maskwork.datasets.tiles.source import Tiled
from maskwork.datasets.transforms.clips import Clips
from maskwork.datasets.transforms.views import View, tile_size
from maskwork.geometry import Size, Tiling
from maskwork.pixels import Profile


def open_for_export(path: str, facts: Mapping[str, Any]) -> tuple[Size, Callable[[Sequence[int], Size], np.ndarray]]:
    """A file as `predict` reads it for the model whose `model.json` holds `facts`; of a video, the middle clip.

    Gives its upright size, and a function that resizes a box (top, left, height, width) to `[(frames,) *size, C]`.
    For a model of masks, that function's attribute `gaps` tells which pixels of a box have no data, if any can.
    For a slide, its attribute `tissue` has the numbers of the tiles that are not skipped.
    """
    bands, ranges = tuple(facts["bands"] or ()), tuple(map(tuple, facts["pixel_range"] or ()))
    profile, length = Profile(facts["channels"], bands or None, ranges or None, facts["pixel_depth"]), facts["frames"]
    source: Source = open_files([path], video=bool(length))
    tiling = Tiling(facts["tile"], facts.get("level", 0), facts.get("glass"))
    source = Tiled(source, profile, tiling) if tiling.tile else Profiled(source, profile)
    item: Any = source.open(0)
    frames = Clips(facts["frame_stride"], facts["fps"]).frames(item, length, 0, 0.5) if length else ()

    def crop(box: Sequence[int], size: Size) -> np.ndarray:
        return View(Box(*box), size, frames=frames, exact=True).of(item)

    if "mask_no_data" in facts and (gaps := Footprint.read(path, bytes).gaps(lambda: open_picture(path), tiling.level)):
        crop.gaps = lambda box: gaps(Box(*box))  # type: ignore[attr-defined]
    if tiling.glass:
        tile = tile_size(facts["input_size"], facts["tile"] / facts["input_size"][0])
        crop.tissue = source.tissue(0, TileGrid((item.height, item.width), tile))  # type: ignore[attr-defined]
    return (item.height, item.width), crop
