"""DICOM files that are deflated as a whole. pydicom would inflate all of one, however large it becomes."""

from __future__ import annotations

import io
import zlib
from typing import Any, Iterator

from maskwork.datasets.decode.base import MAX_FILE_BYTES
from maskwork.datasets.decode.dicom.frames import check_frame_size, frame_count

_DEFLATED = "1.2.840.10008.1.2.1.99"
_META_START = 132
_MOST_TAG_BYTES = 2**23  # of all that is not pixels
_MOST_READS = 300_000  # two or three for each tag, which takes far more time and memory than its bytes
_STEP = 2**12  # deflated bytes, which become at most a thousand times as many
_FIRST_PIXEL_TAG = 0x7FE00008


class _FewTags(io.BytesIO):
    """Seems to end once it has been read too often."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        return b"" if self.reads > _MOST_READS else super().read(size)


def is_deflated(data: bytes) -> bool:
    return _read_meta(io.BytesIO(data)).get("TransferSyntaxUID") == _DEFLATED


def read_deflated(data: bytes, name: str) -> tuple[Any, int]:
    """The file as far as its first frame, and how many frames it has. The rest is only counted."""
    stream = io.BytesIO(data)
    meta, pieces, kept = _read_meta(stream), _inflate(stream), bytearray()
    for piece in pieces:
        kept += piece
        if len(kept) > _MOST_TAG_BYTES:
            kept = _to_the_first_frames_end(kept, pieces, name)
    file = _read_tags(kept, end=2**32)
    frames = frame_count(file)
    file.file_meta, file.NumberOfFrames = meta, 1
    return file, frames


def _to_the_first_frames_end(kept: bytearray, pieces: Iterator[bytes], name: str) -> bytearray:
    """Takes all the pieces that are left, unless there are more than the tags in `kept` declare."""
    too_much = ValueError(f"it inflates to more than the limit of {_MOST_TAG_BYTES // 10**6} MB beside its pixels")
    tags = _read_tags(kept[:_MOST_TAG_BYTES], end=_FIRST_PIXEL_TAG)
    if "BitsAllocated" not in tags:
        raise too_much
    check_frame_size(tags, name)
    frame_bytes = -(-tags.Rows * tags.Columns * tags.SamplesPerPixel * tags.BitsAllocated // 8)
    pixel_bytes, total = frame_count(tags) * frame_bytes, len(kept)
    if pixel_bytes > MAX_FILE_BYTES:
        raise ValueError(f"it inflates to more than the limit of {MAX_FILE_BYTES // 10**9} GB")
    for piece in pieces:
        total += len(piece)
        if total > _MOST_TAG_BYTES + pixel_bytes:
            raise too_much
        if len(kept) < _MOST_TAG_BYTES + frame_bytes:
            kept += piece
    return kept


def _inflate(stream: io.BytesIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        if not (deflated := stream.read(_STEP)):
            raise ValueError("the file is truncated")
        yield inflater.decompress(deflated)


def _read_meta(stream: io.BytesIO) -> Any:
    from pydicom.dataset import FileMetaDataset
    from pydicom.filereader import read_dataset

    stream.seek(_META_START)
    return FileMetaDataset(read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2))


def _read_tags(inflated: bytearray, end: int) -> Any:
    """Those before the tag `end`. Zeros are padding, which would be read as a tag for every eight of them."""
    from pydicom.filereader import read_dataset

    stream = _FewTags(inflated)
    try:
        return read_dataset(stream, False, True, stop_when=lambda tag, *_: not 0 < int(tag) < end)
    finally:
        if stream.reads > _MOST_READS:  # whatever pydicom made of the early end
            raise ValueError("it inflates to far more tags than an image has")
