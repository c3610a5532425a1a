"""JPEG 2000, as a file or a bare codestream, with all its bits and bands."""

from __future__ import annotations

import io
import struct
from typing import IO, Iterator

import numpy as np
from PIL import Image

from maskwork.datasets.decode.base import failing_as
from maskwork.datasets.decode.raster import Raster, check_size

_FILE, _CODESTREAM = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
_CODING_STYLE = 0xFF52


def is_jpeg2000(data: bytes) -> bool:
    return data.startswith((_FILE, _CODESTREAM))


def boxes_in(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """The type and length of each. The file then stands at its content."""
    start, end = file.tell(), file.seek(0, io.SEEK_END)
    while start + 8 <= end:
        file.seek(start)
        length, kind = struct.unpack(">I4s", file.read(8))
        length = int.from_bytes(file.read(8), "big") if length == 1 else length or end - start
        if not file.tell() <= start + length <= end:
            raise ValueError("the file is truncated")
        yield kind, start + length - file.tell()
        start += length


def read_jpeg2000(data: bytes, name: str, as_stored: bool = False) -> Raster:
    """Unless it is wanted `as_stored`, a file of fewer than 8 bits is brought to 255."""
    import imagecodecs

    with failing_as(name):
        file = io.BytesIO(data)
        starts = {kind: file.tell() for kind, _ in boxes_in(file)} if data.startswith(_FILE) else {b"jp2c": 0}
        if (start := starts.get(b"jp2c")) is None:
            raise ValueError("the file is truncated")
        right, bottom, left, top, bands, depth = struct.unpack_from(">4I16xHB", data, start + 8)
        bits = (depth & 0x7F) + 1
        check_size((bottom - top, right - left, bands), bands, name, -(-bits // 8))
        values = np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False))
        alpha = values.shape[2] in (2, 4) and _has_opacity(data[starts.get(b"jp2h", start) : start])
    if bits < 8 and values.shape[2] == bands and values.dtype == np.uint8 and not as_stored:
        values = (values.astype(np.uint16) * 255 // (2**bits - 1)).astype(np.uint8)
    return Raster(values, name, alpha)


def _has_opacity(header: bytes) -> bool:
    """The box `cdef` has a count and then, for each band, its number, its type and its colour."""
    if not (entries := header.partition(b"cdef")[2]):
        return False
    return bool({1, 2} & {*np.frombuffer(entries, ">u2", 3 * int.from_bytes(entries[:2], "big"), 2)[1::3].tolist()})


def decode_aperio_tile(data: bytes) -> np.ndarray:
    """It holds YCbCr. The decoder gives RGB only if the colours are subsampled, or the codestream names a transform."""
    import imagecodecs

    values, start = imagecodecs.jpeg2k_decode(data), data.index(_CODESTREAM)
    is_subsampled, at = data[start + 46] > 1, start + 2
    while (segment := struct.unpack_from(">HH", data, at))[0] != _CODING_STYLE:
        at += 2 + segment[1]
    if is_subsampled or data[at + 8]:
        return values
    return np.asarray(Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes()).convert("RGB"))
