"""The size of a compressed picture inside a TIFF or DICOM file. Its decoder believes that size, and not the file's."""

from __future__ import annotations

import re
import struct

_JPEG_FRAMES = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # the last is that of JPEG-LS
_JPEG_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # a marker that has a length
_JPEG_XL_BOX = re.compile(rb"jxl(?:c|p....)\xff\x0a", re.DOTALL)
_JPEG_XL_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_PADDING = 4096  # values, for an encoder that rounds a small picture up to whole blocks


def check_codestream(data: bytes, values: int) -> None:
    """`values` is how many the file around it has room for."""
    if (claimed := claimed_values(data)) > 2 * values + _PADDING:
        raise ValueError(f"a compressed part of it holds {claimed:,} values, where its header says {values:,}")


def claimed_values(data: bytes) -> int:
    """Pixels times bands, or only pixels for a format that has few bands. 0 for what no decoder would take."""
    if data.startswith(b"\xff\xd8"):
        return _jpeg(data)
    if data.startswith(b"\xff\x4f") or data[4:8] == b"jP  ":
        right, bottom, left, top, bands = struct.unpack_from(">4I16xH", data, data.index(b"\xff\x4f\xff\x51") + 8)
        return (right - left) * (bottom - top) * bands
    if data.startswith(b"\xff\x0a"):
        return _jpeg_xl(data, 2)
    if data[4:8] == b"JXL " and (box := _JPEG_XL_BOX.search(data)):
        return _jpeg_xl(data, box.end())
    if data.startswith(b"II\xbc"):
        return _jpeg_xr(data)
    if data.startswith(b"\x89PNG"):
        width, height = struct.unpack_from(">II", data, 16)
        return width * height
    if data[8:12] == b"WEBP":
        return _webp(data)
    return sum(_lerc(data, band.end()) for band in re.finditer(b"Lerc2 ", data))


def _jpeg(data: bytes) -> int:
    position = 2
    while marker := _JPEG_SEGMENT.search(data, position):
        if marker[0][1] in _JPEG_FRAMES:
            height, width, bands = struct.unpack_from(">3xHHB", data, marker.end())
            return height * width * bands
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
    return 0


def _jpeg_xl(data: bytes, start: int) -> int:
    bits = int.from_bytes(data[start : start + 9], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, taken = divmod(bits, 2**count)
        return taken

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height = side()
    if ratio := take(3):
        across, down = _JPEG_XL_RATIOS[ratio - 1]
        return height * (height * across // down)
    return height * side()


def _jpeg_xr(data: bytes) -> int:
    start = data.index(b"WMPHOTO\0")
    width, height = struct.unpack_from(">HH" if data[start + 10] & 0x80 else ">II", data, start + 12)
    return (width + 1) * (height + 1)


def _webp(data: bytes) -> int:
    if data[12:16] == b"VP8X":
        return (int.from_bytes(data[24:27], "little") + 1) * (int.from_bytes(data[27:30], "little") + 1)
    if data[12:16] == b"VP8L":
        (sides,) = struct.unpack_from("<I", data, 21)
        return ((sides & 0x3FFF) + 1) * ((sides >> 14 & 0x3FFF) + 1)
    width, height = struct.unpack_from("<HH", data, 26)
    return (width & 0x3FFF) * (height & 0x3FFF)


def _lerc(data: bytes, start: int) -> int:
    (version,) = struct.unpack_from("<I", data, start)
    height, width, bands = struct.unpack_from("<3I", data, start + (8 if version >= 3 else 4))
    return height * width * (bands if version >= 4 else 1)
