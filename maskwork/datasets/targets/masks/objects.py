"""Telling masks that give each object its own number from masks of classes."""

from __future__ import annotations

import collections
import contextlib
import math
from typing import TYPE_CHECKING, Iterator, Mapping

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.mask_images import nearest
from maskwork.datasets.targets.masks.codes import Coding
from maskwork.datasets.targets.masks.layers import Layers

if TYPE_CHECKING:
    from maskwork.datasets.sources.reading.masks.files import MaskFiles

_NEARLY_ALL, _MOST = 0.9, 0.75
_FEWEST, _MANY = 3, 5  # values in a mask
_LOOKED_AT, _WINDOW, _SIDE = 16, 2048, 384  # masks, the side of their middle part, and what that is reduced to
_SAME_PLACE = 0.12  # a standard deviation, as a share of the side. Random places have 0.29


def numbers_objects(values: Mapping[int, set[int]], files: MaskFiles, coding: Coding) -> bool:
    """`values` are those of each row, without the background.

    An object is one piece, and its number says nothing of its colour or its place, where a class usually does.
    """
    rows = [row for row, own in values.items() if own]
    if not rows or not _could_be_numbers([values[row] for row in rows]):
        return False
    regions: list[tuple[float, ...]] = []
    for row in rows[:: math.ceil(len(rows) / _LOOKED_AT)]:
        with contextlib.suppress(BadFile):
            regions += _regions(files, row, values[row], coding)
    if len(regions) < _MANY:
        return False
    codes, pieces, *measures = map(np.array, zip(*regions))
    if (pieces <= 1).mean() < _MOST:
        return False
    which = np.unique(codes, return_inverse=True)[1]
    if (repeats := len(codes) - which.max() - 1) < _FEWEST:
        return True
    within = [((own - (np.bincount(which, own) / np.bincount(which))[which]) ** 2).sum() / repeats for own in measures]
    has_place = max(within[:2]) < _SAME_PLACE**2
    has_colour = 2 * sum(within[2:]) < sum(own.var(ddof=1) for own in measures[2:])
    return not (has_place or has_colour)


def _could_be_numbers(masks: list[set[int]]) -> bool:
    """They are many in each mask, or run from 1 to a count that varies, or hardly ever come again."""
    counts, uses = list(map(len, masks)), collections.Counter(code for own in masks for code in own)
    run_from_1 = np.mean([max(own) == len(own) for own in masks]) >= _MOST and min(counts) < max(counts)
    are_unique = len(uses) > 2 * len(masks) and np.mean([count == 1 for count in uses.values()]) >= _NEARLY_ALL
    return bool(max(counts) >= _FEWEST and (np.median(counts) >= _MANY or run_from_1 or are_unique))


def _regions(files: MaskFiles, row: int, values: set[int], coding: Coding) -> Iterator[tuple[float, ...]]:
    """For each value: itself, its pieces less their holes, its mean row and column, and its mean in three bands."""
    layers, image = Layers.of(files, row, coding), files.image(row)
    height, width = min(_WINDOW, layers.height), min(_WINDOW, layers.width)
    box = Box((layers.height - height) // 2, (layers.width - width) // 2, height, width)
    size = min(_SIDE, height), min(_SIDE, width)
    if hasattr(image, "region"):
        pixels = image.region(box).values
    else:
        pixels = box.of(image.values) if hasattr(image, "values") else image.crop(box, size)
    pixels = np.nan_to_num(nearest(pixels, size)[:, :, np.linspace(0, pixels.shape[2] - 1, 3).astype(int)])
    codes = layers.codes(box, size)
    for code in values.intersection(np.unique(codes).tolist()):
        inside = codes == code
        rows, columns = np.nonzero(inside)
        pieces = _runs(inside) - _runs(inside[1:] & inside[:-1])
        yield code, pieces, rows.mean() / size[0], columns.mean() / size[1], *pixels[inside].mean(0, np.float64)


def _runs(inside: np.ndarray) -> int:
    return int(inside[:, 0].sum() + (inside[:, 1:] > inside[:, :-1]).sum())
