"""A TIFF states sizes in several places. Each is checked before anything of that size is made."""

from __future__ import annotations

import math
import re
from typing import Any, Sequence

from tifffile import COMPRESSION, TIFF

from maskwork.datasets.decode.base import MAX_FILE_BYTES
from maskwork.datasets.decode.codestreams import check_codestream

_SPARE_TILE_BYTES = 2**28  # since even a tiny picture fills a whole tile
_MOST_PLANES = 2**22
_OME_PIXELS = re.compile(r"<(?:\w+:)?Pixels\s[^<>]*")
_OME_COUNT = re.compile(r"""\sSize[CZT]\s*=\s*["']\s*(\d+)""")
_ZSTD_MARK = b"\x28\xb5\x2f\xfd"


def check_tiles(page: Any) -> None:
    if page.is_tiled:
        values = math.prod(page.chunks) * math.prod(page.chunked)
        if (values - 4 * page.size) * page.dtype.itemsize > _SPARE_TILE_BYTES:
            raise ValueError(f"its tiles of {page.tilewidth:,} x {page.tilelength:,} are far larger than its image")


def check_planes(page: Any) -> None:
    """tifffile makes a list of all the planes that OME's description speaks of."""
    images = _OME_PIXELS.findall(page.description)
    planes = sum(math.prod(map(int, _OME_COUNT.findall(image))) for image in images)
    if planes > _MOST_PLANES:
        raise ValueError(f"its description has {planes:,} planes, and the limit is {_MOST_PLANES:,}")


def check_segments(first: Any, pages: Sequence[Any], data: bytes) -> None:
    """The strips or tiles of pages that are laid out as the first is."""
    if sum(sum(page.databytecounts) for page in pages) > len(data) + MAX_FILE_BYTES:
        raise ValueError("its strips or tiles are far larger than the file")
    for page in pages if _states_its_size(first) else ():
        for start, length in zip(page.dataoffsets, page.databytecounts):
            if start + length > len(data):
                raise ValueError("the file is truncated")
            check_segment(first, data[start : start + length])


def check_segment(page: Any, segment: bytes) -> None:
    if _states_its_size(page):
        values, is_lerc = math.prod(page.chunks), page.compression == COMPRESSION.LERC
        check_codestream(_lerc_blob(segment, values * page.dtype.itemsize) if is_lerc else segment, values)


def _states_its_size(page: Any) -> bool:
    """Other kinds of compression stop when their room is full."""
    return page.compression == COMPRESSION.LERC or page.compression in TIFF.IMAGE_COMPRESSIONS


def _lerc_blob(segment: bytes, size: int) -> bytes:
    """It may be compressed once more. A blob is never much larger than the `size` of its pixels."""
    import imagecodecs

    if not segment or segment.startswith(b"Lerc2 "):
        return segment
    unpack = imagecodecs.zstd_decode if segment.startswith(_ZSTD_MARK) else imagecodecs.zlib_decode
    return bytes(unpack(segment, out=2 * size + 4096))
