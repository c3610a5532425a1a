"""Reading one sample's bytes out of a larger file."""

from __future__ import annotations

import bz2
import lzma
import os
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from maskwork.datasets.decode.base import MAX_FILE_BYTES, BadFile, Picture, failing_as
from maskwork.datasets.sources.containers.archives.contents import BZIP2_IN_ZIP, DEFLATED_IN_ZIP, LZMA_IN_ZIP, STORED
from maskwork.files import file_identity

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field, which follow it


def read_span(file: str, offset: int, size: int, name: str, after_zip_header: bool = False) -> bytes:
    """The file is opened for each read, so there are no descriptors to run out of, pickle or share."""
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            if after_zip_header:
                offset += _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(os.pread(descriptor, _ZIP_HEADER.size, offset)))
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except (OSError, struct.error) as error:
        raise BadFile(f"Cannot read {name} from {file}: {getattr(error, 'strerror', 'it is cut short')}.") from None


@dataclass
class ArchivedFiles:
    root: str
    files: list[str]
    which: np.ndarray  # per sample, its position in `files`
    spans: np.ndarray
    variant = ""

    def open(self, row: int, path: str) -> Picture:
        from maskwork.datasets.decode.images import decode_picture  # on first use, since it imports torch

        return decode_picture(self.read(row, path), path)

    def identity(self, row: int, path: str) -> str | None:
        return (file := file_identity(self.files[self.which[row]])) and f"{file} {self.spans[row, 0]}"

    def size(self, row: int, path: str) -> int:
        _, size, form, whole_size, _ = self.spans[row].tolist()
        return size if form == STORED else whole_size

    def read(self, row: int, path: str, most: int | None = None) -> bytes:
        offset, size, form, whole_size, checksum = self.spans[row].tolist()
        if most is not None and form == STORED:
            size = min(size, most)
        if max(size, whole_size) > MAX_FILE_BYTES:
            raise BadFile(f"Cannot read {path}: it is larger than the limit of {MAX_FILE_BYTES // 10**9} GB.")
        data = read_span(self.files[self.which[row]], offset, size, path, form != STORED)
        if form == STORED or not whole_size:
            return data[: size if form == STORED else 0]
        with failing_as(path):
            return _unzipped(data, form, whole_size, checksum)


def _unzipped(data: bytes, form: int, size: int, checksum: int) -> bytes:
    """No more is unpacked than `size`. zipfile would unpack all of a block, and a few bytes can hold gigabytes."""
    import imagecodecs  # whose libdeflate is several times as fast as zlib

    if form == DEFLATED_IN_ZIP:
        data = bytes(imagecodecs.deflate_decode(data, raw=True, out=size))
    elif form == BZIP2_IN_ZIP:
        data = bz2.BZ2Decompressor().decompress(data, size)
    elif form == LZMA_IN_ZIP:  # an .lzma file has the same five bytes of settings, and then its size
        data = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(data[4:9] + b"\xff" * 8 + data[9:], size)
    if getattr(imagecodecs, "deflate_crc32", zlib.crc32)(data) != checksum:
        raise ValueError("it does not match its checksum")
    return data
