"""Telling the tissue on a slide from its empty glass, in a small copy of it."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.tiles.grid import Axis, TileGrid
from maskwork.pixels import Profile

log = logging.getLogger(__name__)

_CELL, _AT_ONCE = 16, 2048  # pixels a side
# In levels of 255. Glass is bright and grey, and what a scanner did not scan may be brighter than any glass.
_DARKEST_GLASS, _BRIGHTEST_GLASS, _MOST_COLOUR = 190, 245, 20
_FAINTEST, _MOST_NOISE = 8, 4
_MEASURED_ON = 512  # rows of cells


def tissue_in(image: Any, profile: Profile, name: str) -> np.ndarray:
    """For each cell of about 16 x 16 pixels, whether it is coloured, or darker than the slide's own glass."""
    cells = -(-image.height // _CELL), -(-image.width // _CELL)
    if file := getattr(image, "file", None):
        image = through(profile, file.reduced(_CELL), name)
    darkest, size = np.empty(cells, np.uint8), (image.height, image.width)
    for row in Box(0, 0, *cells).cut(_AT_ONCE * cells[1] // size[1]):
        for box in row:
            bands = np.moveaxis(image.crop(box.scaled(cells, size), box[2:], True), 2, 0).copy()
            box.of(darkest)[:] = np.where(bands.max(0) - bands.min(0) > _MOST_COLOUR, 0, bands.min(0))
    found = darkest < _least_for_glass(darkest[:: -(-cells[0] // _MEASURED_ON)].astype(np.int16))
    if not found.any():
        log.warning("%s shows only empty glass. If something faint is on it, give --glass keep.", name)
    return found


def _least_for_glass(darkest: np.ndarray) -> float:
    if not len(bright := darkest[darkest >= _DARKEST_GLASS]):
        return _DARKEST_GLASS
    usual = float(np.percentile(bright, 90))
    steps = abs(np.diff(darkest, prepend=darkest[:, :1]))[darkest >= usual - _FAINTEST]
    return min(usual, _BRIGHTEST_GLASS) - _FAINTEST - 4 * min(float(np.median(steps)), _MOST_NOISE)


def tiles_with(tissue: np.ndarray, grid: TileGrid) -> np.ndarray | None:
    """The numbers of those that have any, and at least one. None if all do."""

    def spans(axis: Axis, cells: int) -> np.ndarray:
        starts = np.array([axis.start(number) for number in range(len(axis))])
        return np.array([starts * cells // axis.length, -(-(starts + axis.side) * cells // axis.length)])

    (tops, bottoms), (lefts, rights) = map(spans, (grid.rows, grid.columns), tissue.shape)
    before = (np.append(0, tissue[top:bottom].any(0).cumsum()) for top, bottom in zip(tops, bottoms))
    has = np.concatenate([counts[rights] > counts[lefts] for counts in before])
    has[0] |= not has.any()
    return None if has.all() else np.flatnonzero(has)


def report_glass(kept: int, skipped: int) -> None:
    if skipped:
        log.info(f"Skipping {skipped:,} of {kept + skipped:,} tiles, which are empty glass. --glass keep uses them.")
