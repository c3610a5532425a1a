"""A tiled TIFF file, read by region, so that memory follows the region and not the image."""

from __future__ import annotations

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
from maskwork.datasets.decode.tiff.tags import with_tags_applied
from maskwork.geometry import Size

MAX_PIXELS_BY_REGION = 2**36
_MOST_TILE_BYTES = 2**28
_PART = 2048  # pixels a side, where all of the image is gone through
_SAMPLED_TILES, _SAMPLED_SIDE = 16, 16  # along each axis


def open_regions(path: str) -> TiffRegions | None:
    """None for a file that can only be read whole: one in strips, turned by a tag, or a stack of more than bands."""
    with failing_as(path), tifffile.TiffFile(path) as file:
        page: Any = file.pages[0]
        if not page.is_tiled or page.imagedepth > 1 or page.tags.valueof(ORIENTATION_TAG, 1) != 1:
            return None
        series = stack_of(file, page)
        if series is None:
            return TiffRegions(path, page, [page])
        if series.ndim == 3 and pages_as_bands(series, page) == 0 and len(series) == series.shape[0]:
            return TiffRegions(path, page, list(series))
    return None


class TiffRegions:
    """`pages` are the one `page`, or else a page for each band."""

    def __init__(self, path: str, page: Any, pages: Sequence[Any]) -> None:
        self.name, self.page, self._is_stack = path, page, len(pages) > 1
        self.height, self.width, self._tile = page.imagelength, page.imagewidth, (page.tilelength, page.tilewidth)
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
        self._decode, self._tables = page.decode, page.jpegtables
        self.region(Box(0, 0, 1, 1))

    def stored(self, box: Box, step: int = 1) -> np.ndarray:
        """`[H, W, bands]` as in the file, of every `step`-th pixel."""
        spans = zip(box[:2], box[2:], self._tile)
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
        return self._decode(data, row * self._offsets.shape[2] + column, jpegtables=self._tables)[0]

    def region(self, box: Box, step: int = 1) -> Raster:
        return self._with_tags(self.stored(box, step))

    def _with_tags(self, stored: np.ndarray) -> Raster:
        with failing_as(self.name):
            raster = with_tags_applied(stored, self.page, self.name, self._is_stack)
        raster.quiet = True
        return raster

    def parts(self) -> Iterator[Raster]:
        for top, left in itertools.product(range(0, self.height, _PART), range(0, self.width, _PART)):
            yield self.region(Box(top, left, min(_PART, self.height - top), min(_PART, self.width - left)))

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
