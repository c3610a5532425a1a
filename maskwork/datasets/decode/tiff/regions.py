"""A tiled TIFF file, read by region, so that memory follows the region and not the image."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
from typing import Any, Iterator, Sequence

import numpy as np
import tifffile

from maskwork.datasets.decode.base import BadFile, Box, failing_as
from maskwork.datasets.decode.jpeg.header import ORIENTATION_TAG
from maskwork.datasets.decode.raster import Raster, check_size
from maskwork.datasets.decode.tiff import pages_as_bands, stack_of
from maskwork.datasets.decode.tiff.limits import check_segment
from maskwork.datasets.decode.tiff.slides import has_other_scans, is_from_a_scanner, main_page, smaller_levels
from maskwork.datasets.decode.tiff.tags import with_tags_applied
from maskwork.errors import UserError
from maskwork.geometry import Size

MAX_PIXELS_BY_REGION = 2**36
_MOST_TILE_BYTES = 2**28
_PART = 2048  # pixels a side, where all of the image is gone through
_SAMPLED_TILES, _SAMPLED_SIDE = 16, 16  # along each axis
_ROUNDING = 1.05  # of the ratio of two levels


def open_regions(path: str) -> TiffRegions | None:
    """None for a file that can only be read whole: one in strips, turned by a tag, or a stack of more than bands."""
    with failing_as(path), tifffile.TiffFile(path) as file:
        page = main_page(file)
        if not page.is_tiled or page.imagedepth > 1 or page.tags.valueof(ORIENTATION_TAG, 1) != 1:
            return None
        has_focal_planes = page.samplesperpixel == 3 and is_from_a_scanner(file)  # if it has more pages of its size
        if has_focal_planes or (series := stack_of(file, page)) is None:
            return TiffRegions(path, page, [page])
        if series.ndim == 3 and pages_as_bands(series, page) == 0 and len(series) == series.shape[0]:
            return TiffRegions(path, page, list(series))
    return None


class TiffRegions:
    """One level of a file, or a window of that. `pages` are the one `page`, or else a page for each band."""

    def __init__(self, path: str, page: Any, pages: Sequence[Any]) -> None:
        self.name, self.page, self._is_stack = path, page, len(pages) > 1
        self.height, self.width = self._whole = page.imagelength, page.imagewidth
        self._window = Box(0, 0, *self._whole)
        self._tile = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, self.width)
        planes, *_, self._interleaved = page.shaped
        self.bands = len(pages) * planes * self._interleaved
        check_size((*self._tile, self.bands), self.bands, path, page.dtype.itemsize)
        if self.height * self.width > MAX_PIXELS_BY_REGION:
            raise BadFile(f"Cannot read {path}: it has more than the limit of {MAX_PIXELS_BY_REGION:,} pixels.")
        if math.prod(page.chunks) * page.dtype.itemsize > _MOST_TILE_BYTES:
            raise BadFile(f"Cannot read {path}: its tiles are larger than the limit of {_MOST_TILE_BYTES >> 20} MiB.")
        grid = (len(pages) * planes, -(-self.height // self._tile[0]), -(-self.width // self._tile[1]))
        self._offsets = np.array([own.dataoffsets for own in pages], np.int64).reshape(grid)
        self._lengths = np.array([own.databytecounts for own in pages], np.int64).reshape(grid)
        if (self._offsets + self._lengths).max() > os.path.getsize(path):
            raise BadFile(f"Cannot read {path}: the file is truncated.")
        # All that needs the open file is taken now.
        self._decode = functools.partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        first = page.parent.pages.first
        is_microscopy = is_from_a_scanner(page.parent) or (first.is_ome and bool(page.subifds))
        self.is_slide = is_microscopy and self.bands in (3, 4) and page.dtype == np.uint8
        # Ventana's full resolution has overlaps that its levels lack, and Philips pads each level to whole tiles.
        self._levels_match = not (first.is_bif or first.is_philips)
        self.region(Box(0, 0, 1, 1))

    def window(self, box: Box) -> TiffRegions:
        part = copy.copy(self)
        part._window, part.height, part.width = box.within(self._window), box.height, box.width
        return part

    @functools.cached_property
    def levels(self) -> list[TiffRegions]:
        """The whole file at level 1, level 2 and so on."""
        with failing_as(self.name), tifffile.TiffFile(self.name) as file:
            smaller = smaller_levels(file, main_page(file), self._is_stack)
            return [TiffRegions(self.name, *level) for level in smaller]

    def has_other_scans(self) -> bool:
        with failing_as(self.name), tifffile.TiffFile(self.name) as file:
            return has_other_scans(file, self._is_stack)

    def at_level(self, level: int) -> TiffRegions:
        if level > len(self.levels):
            sizes = ", ".join(f"{at} is {one.width:,} px wide" for at, one in enumerate([self, *self.levels]))
            raise UserError(f"{self.name} has no level {level}: {sizes}. Give --level {len(self.levels)} or less.")
        return self._seen_in(self.levels[level - 1])

    def reduced(self, most: float) -> TiffRegions:
        """At the smallest level that shows all of it, and is at most so many times smaller."""
        for level in reversed(self.levels) if self._levels_match else ():
            lacks_tiles = self._lengths.all() and not level._lengths.all()
            if 1 < self._whole[1] / level.width <= most * _ROUNDING and not lacks_tiles:
                return self._seen_in(level)
        return self

    def _seen_in(self, level: TiffRegions) -> TiffRegions:
        return level.window(self._window.scaled(self._whole, level._whole))

    def stored(self, box: Box, step: int = 1) -> np.ndarray:
        """`[H, W, bands]` as in the file, of every `step`-th pixel."""
        spans = zip(box.within(self._window)[:2], box[2:], self._tile)
        rows, columns = (list(_pieces(start, length, side, step)) for start, length, side in spans)
        values = np.empty((-(-box.height // step), -(-box.width // step), self.bands), self.page.dtype)
        with failing_as(self.name), open(self.name, "rb", buffering=0) as file:
            for plane, (row, down, to_rows), (column, across, to_columns) in itertools.product(
                range(len(self._offsets)), rows, columns
            ):
                tile = self._decoded(file.fileno(), plane, row, column)
                bands = slice(plane * self._interleaved, (plane + 1) * self._interleaved)
                values[to_rows, to_columns, bands] = self.page.nodata if tile is None else tile[0, down, across]
        return values

    def _decoded(self, file: int, plane: int, row: int, column: int) -> np.ndarray | None:
        """None for a tile that a sparse file leaves out."""
        if not (length := int(self._lengths[plane, row, column])):
            return None
        data = os.pread(file, length, int(self._offsets[plane, row, column]))
        check_segment(self.page, data)
        return self._decode(data, row * self._offsets.shape[2] + column)[0]

    def region(self, box: Box, step: int = 1) -> Raster:
        return self._with_tags(self.stored(box, step))

    def _with_tags(self, stored: np.ndarray) -> Raster:
        with failing_as(self.name):
            raster = with_tags_applied(stored, self.page, self.name, self._is_stack)
        raster.quiet = True
        return raster

    def parts(self) -> Iterator[Raster]:
        return (self.region(box) for row in Box(0, 0, self.height, self.width).cut(_PART) for box in row)

    def sample(self) -> Raster:
        """Some pixels of tiles from all over the image."""
        step, boxes = max(1, min(self._tile) // _SAMPLED_SIDE), []
        for length, side in zip((self.height, self.width), self._tile):
            starts = np.unique(np.linspace(0, (length - 1) // side, _SAMPLED_TILES).round()).astype(int) * side
            boxes.append([(start, min(side, length - start)) for start in starts.tolist()])
        rows = [[self.stored(Box(top, left, h, w), step) for left, w in boxes[1]] for top, h in boxes[0]]
        return self._with_tags(np.concatenate([np.concatenate(row, 1) for row in rows]))

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        region = self.region(box)
        return region.crop(Box(0, 0, region.height, region.width), size)

    def held(self) -> Raster:
        return self.region(Box(0, 0, self.height, self.width))


def _pieces(start: int, length: int, side: int, step: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each tile that has wanted pixels, where they lie in it, and where they go."""
    done, count = 0, -(-length // step)
    while done < count:
        tile, first = divmod(start + done * step, side)
        more = min(count - done, -(-(side - first) // step))
        yield tile, slice(first, first + (more - 1) * step + 1, step), slice(done, done + more)
        done += more
