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
from maskwork.datasets.decode.images import tiled_tiff_at
from maskwork.datasets.decode.jpeg.picture import JpegPicture
from maskwork.datasets.decode.mask_images import nearest
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.decode.resize_floats import resize_levels
from maskwork.datasets.feature_store import FeatureStore, key_of
from maskwork.datasets.sources.base import Source, Subset, Wrapped
from maskwork.datasets.targets.masks.targets import Masks
from maskwork.datasets.tiles.blocks import Blocks
from maskwork.geometry import Size
from maskwork.pixels import Profile

log = logging.getLogger(__name__)

_OPEN_FILES = 256  # that are read by region, in each process
_LARGE = 2**19  # pixels. A smaller file is decoded about as soon as its blocks are read
_ROOM_AT_ONCE = 2**30
_MOST_OF_THE_STORE = 0.8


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

    def __init__(self, source: Source, profile: Profile, store: FeatureStore | None = None) -> None:
        super().__init__(source)
        self.profile, self._store = profile, store
        self._by_region: dict[tuple[bool, int], Picture] = {}
        self._last: dict[bool, tuple[int, Picture]] = {}  # by whether it is a mask

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_region": {}, "_last": {}}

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
        else:
            item = tiled_tiff_at(self.name(index)) or self._source.open(index)
            picture = through(self.profile, _DecodedOnce(item) if type(item) is JpegPicture else item, self.name(index))
            is_by_region = hasattr(item, "region")
        if is_by_region:
            if len(self._by_region) == _OPEN_FILES:
                del self._by_region[next(iter(self._by_region))]
            self._by_region[is_mask, index] = picture
        else:
            self._last[is_mask] = index, picture
        return picture

    def _key(self, index: int, is_mask: bool) -> str | None:
        identity = cast(Masks, self.targets).file_identity(index) if is_mask else self.identity(index)
        return identity and key_of("blocks", __version__, identity, "mask" if is_mask else repr(self.profile))

    def _in_blocks(self, index: int, is_mask: bool) -> Blocks | None:
        if self._store is None or (is_mask, index) in self._by_region or not (key := self._key(index, is_mask)):
            return None
        if (header := self._store.get(key, mark_as_used=False)) is None:
            return None
        original = functools.partial(self._original, index, is_mask)
        return Blocks(self._store, key, nearest if is_mask else resize_levels, original, *json.loads(bytes(header)))

    def in_tiles(self, tile: Size) -> Source:
        """To draw from: each sample as often as a tile fits into it."""
        assert self._store
        counts, room = np.ones(len(self), np.int64), _Room(self._store)
        for index in range(len(self)):
            with contextlib.suppress(BadFile):  # it is raised again when the sample is used
                size = self._keep(index, False, room)
                counts[index] = max(1, round(math.prod(size) / math.prod(tile)))
                if isinstance(self.targets, Masks):
                    self._keep(index, True, room)
        self._last.clear()
        if room.refused:
            log.warning(
                "%d large files have no room in the cache, so they are decoded again for each tile, which is slow. "
                "Raise --cache_size, give another --cache_dir, or save them as tiled TIFF.",
                room.refused,
            )
        log.info("An epoch has %s tiles of %d x %d px, at random places.", f"{counts.sum():,}", *tile[::-1])
        return Subset(self, np.arange(len(self)).repeat(counts))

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
