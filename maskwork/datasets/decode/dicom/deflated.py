"""Opening a DICOM file that may be deflated as a whole. pydicom would inflate all of it, however large it becomes."""

from __future__ import annotations

import io
import zlib
from typing import Any

from maskwork.datasets.decode.dicom.frames import check_frame_size, frame_count

_DEFLATED = "1.2.840.10008.1.2.1.99"
_META_START = 132
_MOST_TAG_BYTES = 2**23  # of all that comes before the pixels
_MOST_READS = 300_000  # two or three for each tag, which takes far more time and memory than its bytes
_PIXEL_TAGS = range(0x7FE00008, 0x7FE00011)


class _FewTags(io.BytesIO):
    """Seems to end once it has been read too often."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        return b"" if self.reads > _MOST_READS else super().read(size)


def read_file(data: bytes, name: str) -> tuple[Any, int]:
    """The file, and how many frames it has. Of a deflated one, little more than the first is inflated."""
    import pydicom

    stream = io.BytesIO(data)
    stream.seek(_META_START)
    meta = pydicom.filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") != _DEFLATED:
        file = pydicom.dcmread(io.BytesIO(data))
        return file, frame_count(file)
    inflater, frame_bytes = zlib.decompressobj(-zlib.MAX_WBITS), 0
    inflated = inflater.decompress(stream.read(), _MOST_TAG_BYTES)
    if len(inflated) == _MOST_TAG_BYTES:
        tags = _read_tags(inflated, _PIXEL_TAGS.start)
        if "BitsAllocated" not in tags:
            raise ValueError(f"it inflates to more than the limit of {_MOST_TAG_BYTES // 10**6} MB beside its pixels")
        check_frame_size(tags, name)
        frame_bytes = tags.Rows * tags.Columns * tags.SamplesPerPixel * -(-tags.BitsAllocated // 8)
        inflated += inflater.decompress(inflater.unconsumed_tail, max(frame_bytes, 1))  # 0 would mean no limit
    if not inflater.eof and len(inflated) < _MOST_TAG_BYTES + frame_bytes:
        raise ValueError("the file is truncated")
    file = _read_tags(inflated, _PIXEL_TAGS.stop)
    frames = frame_count(file)
    file.file_meta, file.NumberOfFrames = pydicom.dataset.FileMetaDataset(meta), 1
    return file, frames


def _read_tags(inflated: bytes, end: int) -> Any:
    """Those before the tag `end`. Zeros are padding, which would be read as a tag for every eight of them."""
    from pydicom.filereader import read_dataset

    stream = _FewTags(inflated)
    try:
        return read_dataset(stream, False, True, stop_when=lambda tag, *_: not 0 < int(tag) < end)
    finally:
        if stream.reads > _MOST_READS:  # whatever pydicom made of the early end
            raise ValueError("it inflates to far more tags than an image has")
