"""A source for work on tiles, none of which decodes its whole file again."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
from typing import Any, cast

import numpy as np

from maskwork import __version__
from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import BadFile, Box, Picture
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from maskwork.datasets.decode.mask_images import nearest
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.decode.resize_floats import resize_levels
from maskwork.datasets.feature_store import FeatureStore, key_of
from maskwork.datasets.sources.base import Source, Subset, Wrapped
from maskwork.datasets.targets.masks.targets import Masks
from maskwork.datasets.tiles.blocks import Blocks
from maskwork.datasets.tiles.glass import report_glass, tiles_with, tissue_in
from maskwork.datasets.tiles.grid import TileGrid
from maskwork.datasets.tiles.parts import Part, ReducedMask
from maskwork.errors import UserError
from maskwork.geometry import Size, Tiling
from maskwork.pixels import Profile

log = logging.getLogger(__name__)

_OPEN_FILES = 256  # that are read by region, in each process
_LARGE = 2**19  # pixels. A smaller file is decoded about as soon as its blocks are read
_ROOM_AT_ONCE = 2**30
_MOST_OF_THE_STORE = 0.8
_SAME_SCALE = 0.1
_PLAIN = Tiling()


class _DecodedOnce:
    def __init__(self, jpeg: JpegPicture) -> None:
        self._jpeg, self.height, self.width = jpeg, jpeg.height, jpeg.width

    @functools.cached_property
    def _whole(self) -> Picture:
        return ArrayPicture(self._jpeg.crop(Box(0, 0, self.height, self.width), (self.height, self.width), True))

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        return self._whole.crop(box, size)


class Tiled(Wrapped):
    """`source`, seen through a pixel profile. A tiled TIFF is read by region. Of other files the last one is held,
    which serves tiles that come in order. For those that come at random, `in_tiles` keeps large files in the store.
    """

    def __init__(
        self, source: Source, profile: Profile, tiling: Tiling = _PLAIN, store: FeatureStore | None = None
    ) -> None:
        super().__init__(source)
        self.profile, self._tiling, self._store = profile, tiling, store
        self._first: tuple[str, float] | None = None  # a file, and how many times smaller it is at that level
        self._slides: set[str] = set()  # that have been opened
        self._tissue: dict[tuple[Any, ...], np.ndarray | None] = {}
        self._by_region: dict[tuple[bool, int], Picture] = {}
        self._last: dict[bool, tuple[int, Picture]] = {}  # by whether it is a mask

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_region": {}, "_last": {}, "_tissue": {}}

    def open(self, index: int) -> Picture:
        return self._in_blocks(index, False) or self._original(index, False)

    def open_mask(self, index: int) -> Picture:
        return self._in_blocks(index, True) or self._original(index, True)

    def _original(self, index: int, is_mask: bool) -> Picture:
        if (is_mask, index) in self._by_region:
            return self._by_region[is_mask, index]
        if self._last.get(is_mask, (-1,))[0] == index:
            return self._last[is_mask][1]
        self._last.pop(is_mask, None)
        item: Any
        if is_mask:
            picture = item = self._source.open_mask(index)
            is_by_region = item.is_by_region
            if self._tiling.level:
                image = self._original(index, False)
                picture = ReducedMask(item, image.height, image.width)
        else:
            item = self._at_level(index) if self._tiling.level else self.by_region(index) or self._source.open(index)
            picture = through(self.profile, _DecodedOnce(item) if type(item) is JpegPicture else item, self.name(index))
            if (is_by_region := hasattr(item, "region")) and item.is_slide and item.name not in self._slides:
                self._slides.add(item.name)
                if item.has_other_scans():
                    log.warning("%s holds several scans or focal planes, and only one is read.", item.name)
        if is_by_region:
            if len(self._by_region) == _OPEN_FILES:
                del self._by_region[next(iter(self._by_region))]
            self._by_region[is_mask, index] = picture
        else:
            self._last[is_mask] = index, picture
        return picture

    def _at_level(self, index: int) -> Any:
        """Scanners differ in the steps between their levels, and a model knows one scale."""
        name, level = self.name(index), self._tiling.level
        if not (whole := self.by_region(index)):
            self._source.open(index)  # so that a damaged file is a bad file, and stops nothing
            raise UserError(f"{name} has no level {level}, since it is not a tiled TIFF file. Give --level 0.")
        reduction = whole.width / (reduced := whole.at_level(level)).width
        first, usual = self._first = self._first or (name, reduction)
        if abs(reduction / usual - 1) > _SAME_SCALE:
            raise UserError(
                f"Level {level} is {usual:.2g} times smaller in {first}, and {reduction:.2g} times in {name}. For one "
                "scale, give --level 0 and a --tile that is larger than the --input_size."
            )
        return reduced

    def tissue(self, index: int, grid: TileGrid) -> np.ndarray | None:
        if self._tiling.glass in (None, "keep"):
            return None
        if (key := (index, grid.rows, grid.columns)) not in self._tissue:
            found = self.tissue_map(index) if len(grid) > 1 else None
            self._tissue[key] = None if found is None else tiles_with(found, grid)
        return self._tissue[key]

    def tissue_map(self, index: int) -> np.ndarray | None:
        """None for an image that is no slide, or cannot be read."""
        with contextlib.suppress(BadFile):
            if self._tiling.glass == "skip" or (self._tiling.glass == "auto" and self._is_slide(index)):
                return tissue_in(self.open(index), self.profile, self.name(index))
        return None

    def _is_slide(self, index: int) -> bool:
        file = getattr(self._by_region.get((False, index)), "file", None) or self.by_region(index)
        return bool(file and file.is_slide)

    def _key(self, index: int, is_mask: bool) -> str | None:
        identity = cast(Masks, self.targets).file_identity(index) if is_mask else self.identity(index)
        kind = f"mask{self._tiling.level or ''}" if is_mask else repr(self.profile)
        return identity and key_of("blocks", __version__, identity, kind)

    def _in_blocks(self, index: int, is_mask: bool) -> Blocks | None:
        if self._store is None or (is_mask, index) in self._by_region or not (key := self._key(index, is_mask)):
            return None
        if (header := self._store.get(key, mark_as_used=False)) is None:
            return None
        original = functools.partial(self._original, index, is_mask)
        return Blocks(self._store, key, nearest if is_mask else resize_levels, original, *json.loads(bytes(header)))

    def in_tiles(self, tile: Size) -> Source:
        """To draw from: each sample as often as a tile fits into it, and a slide once for each tile of tissue."""
        assert self._store
        counts, room = np.ones(len(self), np.int64), _Room(self._store)
        slides: dict[int, tuple[TileGrid, np.ndarray]] = {}
        for index in range(len(self)):
            with contextlib.suppress(BadFile):  # it is raised again when the sample is used
                size = self._keep(index, False, room)
                counts[index] = max(1, round(math.prod(size) / math.prod(tile)))
                if (numbers := self.tissue(index, grid := TileGrid(size, tile, overlaps=False))) is not None:
                    slides[index], counts[index] = (grid, numbers), len(numbers)
                if isinstance(self.targets, Masks):
                    self._keep(index, True, room)
        self._last.clear()
        if room.refused:
            log.warning(
                "%d large files have no room in the cache, so they are decoded again for each tile, which is slow. "
                "Raise --cache_size, give another --cache_dir, or save them as tiled TIFF.",
                room.refused,
            )
        report_glass(counts.sum(), sum(len(grid) - len(numbers) for grid, numbers in slides.values()))
        log.info("An epoch has %s tiles of %d x %d px, at random places.", f"{counts.sum():,}", *tile[::-1])
        return _NearTissue(self, counts, slides) if slides else Subset(self, np.arange(len(self)).repeat(counts))

    def _keep(self, index: int, is_mask: bool, room: _Room) -> Size:
        assert self._store
        blocks = self._in_blocks(index, is_mask)
        picture = blocks if blocks and blocks.touch() else self._original(index, is_mask)
        pixels, key = picture.height * picture.width, self._key(index, is_mask)
        each = 1 if is_mask else self.profile.channels * np.dtype(self.profile.dtype).itemsize
        if picture is blocks:
            room.used += pixels * each
        elif key and pixels > _LARGE and (is_mask, index) not in self._by_region and room.take(pixels * each):
            try:
                Blocks.keep(self._store, key, picture)
            except OSError:
                room.refused += 1
        return picture.height, picture.width


class _NearTissue(Subset):
    """A sample of one of the `slides` is a tile of tissue, with half a tile around it in which to move."""

    def __init__(self, source: Source, counts: np.ndarray, slides: dict[int, tuple[TileGrid, np.ndarray]]) -> None:
        super().__init__(source, np.arange(len(source)).repeat(counts))
        self._firsts, self._slides = counts.cumsum() - counts, slides

    def open(self, index: int) -> Picture:
        return self._near(index, cast(Picture, super().open(index)))

    def open_mask(self, index: int) -> Picture:
        return self._near(index, super().open_mask(index))

    def _near(self, index: int, whole: Picture) -> Picture:
        if (own := int(self.indices[index])) not in self._slides:
            return whole
        grid, numbers = self._slides[own]
        top, left, height, width = grid.box(int(numbers[index - self._firsts[own]]))
        bottom, right = min(whole.height, top + height * 3 // 2), min(whole.width, left + width * 3 // 2)
        top, left = max(0, top - height // 2), max(0, left - width // 2)
        return Part(whole, Box(top, left, bottom - top, right - left))


class _Room:
    """In the store. It is made in large steps, since that lists the whole store."""

    def __init__(self, store: FeatureStore) -> None:
        self._store, self._free, self.used, self.refused = store, 0, 0, 0

    def take(self, size: int) -> bool:
        left = int(_MOST_OF_THE_STORE * self._store.limit) - self.used
        if size > left:
            self.refused += 1
            return False
        if not self._free:
            log.info("Large files are decoded once, and kept in %s.", self._store.folder)
        if size >= self._free:
            self._free = max(size + 1, min(_ROOM_AT_ONCE, left))
            self._store.make_room(self._free)
        self._free, self.used = self._free - size, self.used + size
        return True
