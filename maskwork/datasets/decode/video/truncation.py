"""Whether a video file was cut short. FFmpeg plays what is left of such a file without complaint."""

from __future__ import annotations

import os
from typing import BinaryIO

_MP4_CONTENT = (b"moov", b"moof", b"mdat")


def missing_bytes(file: BinaryIO) -> int:
    """How much shorter an MP4, Matroska or AVI file is than it says. 0 for other formats, which do not say."""
    head = file.read(12)
    size = file.seek(0, os.SEEK_END)
    if head[4:8] == b"ftyp":
        declared = _mp4_size(file, size)
    elif head[:4] == b"\x1a\x45\xdf\xa3":
        declared = _matroska_size(file)
    elif head[:4] == b"RIFF" and head[4:8] != b"\xff" * 4:
        declared = 8 + int.from_bytes(head[4:8], "little")
    else:
        declared = 0
    return max(0, declared - size)


def _mp4_size(file: BinaryIO, size: int) -> int:
    """The end of the last box of content. Phones append trailers that are not boxes, and those do not count."""
    position = declared = 0
    while position < size:
        file.seek(position)
        box = file.read(16)
        length = int.from_bytes(box[:4], "big")
        if length == 1:
            length = int.from_bytes(box[8:], "big")
        if length < 8:
            break
        position += length
        if box[4:8] in _MP4_CONTENT:
            declared = position
    return declared


def _matroska_size(file: BinaryIO) -> int:
    """The end of the second element, which holds all after the header. A live recording leaves its length unknown."""
    position = 0
    for _ in range(2):
        file.seek(position + 4)
        field = file.read(8).ljust(8, b"\0")
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(field[:width], "big") & unknown
        if width > 8 or length == unknown:
            return 0
        position += 4 + width + length
    return position
