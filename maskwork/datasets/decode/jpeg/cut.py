"""Cut a JPEG down to a smaller JPEG that holds a region, without decoding it.

Most of a decoder's time goes on Huffman codes, each of which begins where the last one ends. The C kernel walks
through them to the region. Without it, the rows below a region can always be left out, and what lies above or beside it
only where the file has restart markers.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from maskwork.datasets.decode import native
from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.jpeg.header import JpegHeader

MIN_WIDTH = 16  # narrower files are upsampled differently, and have no single way to ask for a reduced scale
# A walk through the codes costs a third of what decoding them does, so it pays if it leaves less than this to decode.
_WALK_BELOW = 2 / 3
_FIRST_RESTART, _END = 0xD0, 0xD9


class Cut(NamedTuple):
    data: bytes | bytearray
    box: Box  # the part of the stored picture that `data` decodes to
    has_surplus: bool  # whether `data` goes on after the last row, which decoders warn about


def cut_jpeg(data: bytes, header: JpegHeader, region: Box, margin: int) -> Cut:
    """Keep `region` and `margin` pixels around it."""
    if header.single_scan:
        top, bottom = max(region.top - margin, 0), min(region.top + region.height + margin, header.height)
        left = max(min(region.left - margin, header.width - MIN_WIDTH), 0)
        right = min(max(region.left + region.width + margin, MIN_WIDTH), header.width)
        box = Box(top, left, bottom - top, right - left)
        pays = header.restart_interval == 1 or box.height * box.width < _WALK_BELOW * bottom * header.width
        if pays and native.cut_jpeg and (found := native.cut_jpeg(data, *box)):
            return Cut(found[0], Box(*found[1]), has_surplus=False)
        if header.restart_interval and (cut := _keep_tiles(data, header, top, bottom, left, right)):
            return cut
        if bottom < header.height:
            box = Box(0, 0, bottom, header.width)
            return Cut(_with_size(bytearray(data), header, box), box, has_surplus=True)
    return Cut(data, Box(0, 0, header.height, header.width), has_surplus=False)


def _keep_tiles(data: bytes, header: JpegHeader, top: int, bottom: int, left: int, right: int) -> Cut | None:
    """Restart markers split a scan into independent tiles. None unless they form a grid and are all there."""
    tile_height, unit_width = header.unit_size
    columns, remainder = divmod(-(-header.width // unit_width), header.restart_interval)
    if remainder:
        return None
    tile_width = unit_width * header.restart_interval
    count = columns * -(-header.height // tile_height)
    scan = np.frombuffer(data, np.uint8, offset=header.scan_offset)
    codes = (scan[:-1] == 0xFF).nonzero()[0] + 1
    codes = codes[scan[codes] != 0]
    if len(codes) < count or scan[codes[count - 1]] != _END:
        return None
    edges = np.concatenate(([0], codes[:count] + 1)) + header.scan_offset  # a tile ends with its marker

    rows = slice(top // tile_height, -(-bottom // tile_height))
    across = slice(left // tile_width, -(-right // tile_width))
    starts, ends = edges[:-1].reshape(-1, columns)[rows, across], edges[1:].reshape(-1, columns)[rows, across]
    strips = [data[start:end] for start, end in zip(starts[:, 0].tolist(), ends[:, -1].tolist())]
    kept = bytearray().join([data[: header.scan_offset], *strips])
    codes = (ends - starts).cumsum() + (header.scan_offset - 1)
    np.frombuffer(kept, np.uint8)[codes] = np.arange(len(codes)) & 7 | _FIRST_RESTART  # markers count modulo 8
    kept[-1] = _END

    top, bottom = rows.start * tile_height, min(rows.stop * tile_height, header.height)
    left, right = across.start * tile_width, min(across.stop * tile_width, header.width)
    box = Box(top, left, bottom - top, right - left)
    return Cut(_with_size(kept, header, box), box, has_surplus=False)


def _with_size(data: bytearray, header: JpegHeader, box: Box) -> bytearray:
    struct.pack_into(">HH", data, header.size_offset, box.height, box.width)
    return data
