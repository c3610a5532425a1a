"""What a JPEG's markers say, read in microseconds and without touching its pixels."""

from __future__ import annotations

import contextlib
import re
import struct
from typing import NamedTuple

from maskwork.geometry import Size

ORIENTATION_TAG = 0x0112
# Per orientation, what makes stored pixels upright: reverse the rows, reverse the columns, then transpose.
FLIP_ROWS, FLIP_COLUMNS, TRANSPOSE = (3, 4, 6, 7), (2, 3, 7, 8), (5, 6, 7, 8)
_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTARTS, _APP1 = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1
_END = b"\xff\xd9"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')


class JpegHeader(NamedTuple):
    height: int  # as stored, before the orientation is applied
    width: int
    channels: int
    orientation: int  # 1 to 8, from the EXIF or else the XMP metadata
    complete: bool  # whether the end marker is there
    single_scan: bool  # whether rows are coded from top to bottom in one pass
    unit_size: Size  # the pixels in one coded unit
    restart_interval: int  # units between restart markers; 0 for none
    size_offset: int  # where in the file the height and width are written
    scan_offset: int  # where the first scan's coded pixels begin


def read_jpeg_header(data: bytes) -> JpegHeader | None:
    """None for anything but a well-formed 8-bit JPEG."""
    if not data.startswith(b"\xff\xd8"):
        return None
    position, frame, restart_interval, from_exif, from_xmp = 2, 0, 0, 0, 1
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, position)
            end = position + 2 + length
            if lead != 0xFF or marker == 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame = position
            elif marker == _RESTARTS:
                (restart_interval,) = struct.unpack_from(">H", data, position + 4)
            elif marker == _APP1 and data.startswith(b"Exif\0\0", position + 4):
                from_exif = from_exif or _exif_orientation(data[position + 10 : end])
            elif marker == _APP1 and not from_exif and (match := _XMP_ORIENTATION.search(data, position, end)):
                from_xmp = int(match[1])
            position = end
        kind, _, bits, height, width, channels = struct.unpack_from(">BHBHHB", data, frame + 1)
        single_scan = kind != _PROGRESSIVE and data[position + 4] == channels
    except (struct.error, IndexError):
        return None
    sampling = data[frame + 11 : frame + 10 + 3 * channels : 3] if channels > 1 else b"\x11"
    unit_size = (8 * max((x & 15 for x in sampling), default=0), 8 * (max(sampling, default=0) >> 4))
    if not frame or bits != 8 or 0 in (height, width, *unit_size):
        return None
    complete = data.endswith(_END) or data.find(_END, end) >= 0  # phones append videos and depth maps
    orientation = from_exif or from_xmp
    return JpegHeader(
        height, width, channels, orientation, complete, single_scan, unit_size, restart_interval, frame + 5, end
    )


def _exif_orientation(tiff: bytes) -> int:
    """0 if there is none. Broken metadata does not spoil a picture."""
    order = "<" if tiff.startswith(b"II") else ">"
    with contextlib.suppress(struct.error):
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return value if 1 <= value <= 8 else 1
    return 0
