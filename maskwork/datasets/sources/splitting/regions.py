"""Cutting a single image and its mask into regions, which are then samples of their own. Margins lie between them."""

from __future__ import annotations

import itertools
import logging
import math
import zlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from maskwork.datasets.decode.base import Box, Picture
from maskwork.datasets.sources.base import Source, Subset, fingerprint
from maskwork.datasets.sources.splitting.hold_out import hold_out_regions
from maskwork.errors import UserError
from maskwork.geometry import IGNORED, Tiling
from maskwork.pixels import Profile
from maskwork.wording import pluralise

if TYPE_CHECKING:
    from maskwork.datasets.decode.tiff.regions import TiffRegions
    from maskwork.datasets.targets.masks.targets import Masks

log = logging.getLogger(__name__)

_USUAL, _FEW, _FEWEST = 16, 4, 3  # regions. The last leaves two folds beside one that is held out
_WIDEST_MARGIN = 0.2  # of the distance from one region to the next
_AT_ONCE = 2048  # pixels a side


class Regions(NamedTuple):
    boxes: np.ndarray  # `[regions, 4]`, at the full resolution
    is_held: np.ndarray
    pixels: np.ndarray  # `[regions, names]`: how many each class has
    names: np.ndarray

    def as_record(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in self._asdict().items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Regions:
        return cls(*(np.array(record[name]) for name in cls._fields))

    def source(self, image: Source, held: bool) -> Source:
        """Those that are held out, or the others, from a source that has just the image."""
        own = self.is_held == held
        return _RegionSource(image, self._replace(boxes=self.boxes[own], pixels=self.pixels[own]))


class _RegionSource(Subset):
    def __init__(self, image: Source, regions: Regions) -> None:
        super().__init__(image, np.zeros(len(regions.boxes), np.int64))
        masks, self._boxes = cast("Masks", self.targets), [Box(*box) for box in regions.boxes.tolist()]
        checksums = masks.checksums ^ np.array([zlib.crc32(str(box).encode()) for box in self._boxes], np.uint32)
        own = replace(masks, names=regions.names.tolist(), pixels=regions.pixels.astype("f4"), checksums=checksums)
        self.targets, self.groups = own.with_names(masks.names), None
        self.fingerprint = fingerprint(image.fingerprint, regions.boxes)
        self._opened: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def _whole(self, opener: str) -> Any:
        if opener not in self._opened:
            self._opened[opener] = getattr(self._source, opener)(0)
        return self._opened[opener]

    def name(self, index: int) -> str:
        top, left, height, width = self._boxes[index]
        return f"{self._source.name(0)} (x {left} to {left + width}, y {top} to {top + height})"

    def identity(self, index: int) -> str | None:
        return (file := self._source.identity(0)) and f"{file} {self._boxes[index]}"

    def encoded(self, index: int) -> bytes:
        return b""

    def by_region(self, index: int) -> TiffRegions | None:
        return (file := self._whole("by_region")) and file.window(self._boxes[index])

    def open(self, index: int) -> Picture:
        from maskwork.datasets.decode.arrays import ArrayPicture  # on first use, as the decoders are

        if window := self.by_region(index):
            return window
        whole, box = self._whole("open"), self._boxes[index]
        if hasattr(whole, "values"):
            return replace(whole, values=box.of(whole.values), encoded=b"")
        return ArrayPicture(whole.crop(box, box[2:], True))

    def open_mask(self, index: int) -> Picture:
        from maskwork.datasets.tiles.parts import Part

        return Part(self._whole("open_mask"), self._boxes[index])


def into_regions(image: Source, tiling: Tiling, share: float, earlier: Regions | None) -> Regions:
    """Those that have labels, of which that `share` is held out. An `earlier` run's regions are taken over."""
    name, masks, mask = image.name(0), cast("Masks", image.targets), image.open_mask(0)
    boxes = earlier.boxes if earlier else _boxes(image, mask, tiling)
    pixels = np.zeros((len(boxes), len(masks.names)), np.int64)
    for own, box in zip(pixels, boxes.tolist()):
        for piece in itertools.chain(*Box(*box).cut(_AT_ONCE)):
            own += np.bincount(mask.crop(piece, piece[2:]).ravel(), None, len(own))[: len(own)]
    has_labels = pixels.any(1)
    boxes, pixels, is_held = boxes[has_labels], pixels[has_labels], np.zeros(has_labels.sum(), bool)
    if earlier:
        is_held = earlier.is_held[has_labels]
    elif share and len(boxes):
        share = max(share, 2 / len(boxes)) if len(boxes) > 2 * _FEWEST else share  # one would give no interval
        is_held = hold_out_regions(replace(masks, pixels=pixels).strata(1 / _FEW), pixels > 0, share)
    if len(boxes) < _FEWEST or (share and not 0 < is_held.sum() < len(boxes)):
        raise UserError(
            f"{name} is the only training image, and has labels in {pluralise(len(boxes), 'region')}, which is too few "
            "to hold one out. Label more parts of it, or add images."
        )
    log.info(
        "%s is the only training image, so it is cut into %d regions with margins between them%s. Held out: %d.",
        *(name, len(boxes), ", as in the earlier run" if earlier else "", is_held.sum()),
    )
    return Regions(boxes, is_held, pixels, np.array(masks.names))


def _boxes(image: Source, mask: Picture, tiling: Tiling) -> np.ndarray:
    """A grid over the part that has labels and is not glass. A margin is a tile wide, where there is room."""
    from maskwork.datasets.tiles.source import Tiled

    size, tile, tiled = (mask.height, mask.width), tiling.tile or 0, Tiled(image, Profile(), tiling)
    if tiling.level and (file := image.by_region(0)):
        tile = tile * file.width // file.at_level(tiling.level).width
    rows, columns = _labelled_lines(mask, float(cast("Masks", image.targets).pixels.sum()))
    if (tissue := tiled.tissue_map(0)) is not None:  # with some glass around it, as prediction will see
        for axis, lines in enumerate((rows, columns)):
            cells, step = np.flatnonzero(tissue.any(1 - axis)), len(lines) / tissue.shape[axis]
            first, end = (cells[0] * step - tile / 2, (cells[-1] + 1) * step + tile / 2) if len(cells) else (0, 0)
            lines[: max(0, int(first))] = lines[int(end) :] = False
    if not (rows.any() and columns.any()):
        return np.zeros((0, 4), np.int64)
    spans = [(own[0], own[-1] + 1 - own[0]) for own in map(np.flatnonzero, (rows, columns))]
    area = spans[0][1] * spans[1][1]
    side = max(math.sqrt(area / _USUAL), min((1 + _WIDEST_MARGIN) * tile, math.sqrt(area / _FEW)), 1)
    down, across = (_cut(int(start), int(length), max(1, round(length / side)), tile) for start, length in spans)
    boxes = [Box(top, left, height, width) for top, height in down for left, width in across]
    kept = [box for box in boxes if tissue is None or box.scaled(size, tissue.shape).of(tissue).any()]
    return np.array(kept, np.int64).reshape(-1, 4)


def _labelled_lines(mask: Picture, labelled: float) -> tuple[np.ndarray, np.ndarray]:
    """For each row and each column, whether it has any of the so many `labelled` pixels."""
    is_full = labelled > 0.99 * mask.height * mask.width
    rows, columns = np.full(mask.height, is_full), np.full(mask.width, is_full)
    for box in () if is_full else itertools.chain(*Box(0, 0, mask.height, mask.width).cut(_AT_ONCE)):
        has_label = mask.crop(box, box[2:])[:, :, 0] != IGNORED
        rows[box.top : box.top + box.height] |= has_label.any(1)
        columns[box.left : box.left + box.width] |= has_label.any(0)
    return rows, columns


def _cut(start: int, length: int, count: int, tile: int) -> list[tuple[int, int]]:
    """The start and length of each region along one axis."""
    margin = min(tile, int(_WIDEST_MARGIN * length / count))
    starts = [start + number * (length + margin) // count for number in range(count + 1)]
    return [(first, following - margin - first) for first, following in zip(starts, starts[1:])]
