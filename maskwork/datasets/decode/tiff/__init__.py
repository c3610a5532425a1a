"""TIFF files of any depth, compression and number of bands, through tifffile."""

from __future__ import annotations

import io
import logging
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from maskwork.datasets.decode.arrays import band_axis
from maskwork.datasets.decode.base import failing_as
from maskwork.datasets.decode.jpeg.header import ORIENTATION_TAG
from maskwork.datasets.decode.pillow import upright
from maskwork.datasets.decode.raster import Raster, check_size
from maskwork.datasets.decode.tiff.limits import check_planes, check_segments, check_tiles
from maskwork.datasets.decode.tiff.slides import main_page, series_of
from maskwork.datasets.decode.tiff.tags import bits_of, ends_in_alpha, no_data, with_tags_applied

_PILLOWS_MOST_BANDS = 6
_PILLOWS_COMPRESSIONS = {  # those that every supported Pillow has
    COMPRESSION[name]
    for name in (
        *("NONE", "PACKBITS", "LZW", "DEFLATE", "ADOBE_DEFLATE", "LZMA", "JPEG", "OJPEG"),
        *("CCITTRLE", "CCITT_T4", "CCITT_T6", "CCIRLEW", "THUNDERSCAN"),
    )
}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # or its remarks on odd tags are printed as bare lines


def read_tiff(data: bytes, name: str) -> Raster | None:
    """None for an ordinary picture of up to 8 bits, which is left to Pillow."""
    with failing_as(name), tifffile.TiffFile(io.BytesIO(data)) as file:
        page = main_page(file)
        check_tiles(page)
        series = stack_of(file, page)
        if series is not None and (axis := pages_as_bands(series, page)) is not None:
            raster = with_tags_applied(_from_pages(series, axis, data, name), page, name, is_stack=True)
            first = ", at the first time and depth" if series.ndim > 3 else ""
            note = f"The pages of a TIFF are taken for its bands{first}."
        elif not page.index and _is_for_pillow(page, is_first_of_several=series is not None):
            return None
        else:
            raster = with_tags_applied(_from_page(page, data, name), page, name)
            is_whole = series is None and page.imagedepth == 1
            note = "" if is_whole else "Only the first page of a TIFF that has several is used."
    raster.note = f"{note} {raster.note}".strip()
    raster.encoded = data if page.samplesperpixel <= _PILLOWS_MOST_BANDS and not page.index else b""
    return raster


def read_stored(data: bytes, name: str) -> tuple[np.ndarray, Any]:
    """The only page and its values, which are upright and otherwise as they are stored."""
    with failing_as(name), tifffile.TiffFile(io.BytesIO(data)) as file:
        page: Any = file.pages[0]
        check_tiles(page)
        if stack_of(file, page) is not None or page.imagedepth > 1:
            raise ValueError("it has several pages, and a mask is one")
        return upright(_from_page(page, data, name), page.tags.valueof(ORIENTATION_TAG, 1)), page


def _pillow_can_decode(page: Any) -> bool:
    return (
        page.compression in _PILLOWS_COMPRESSIONS
        and not (page.parent.is_bigtiff and page.parent.byteorder == ">")
        and page.samplesperpixel <= _PILLOWS_MOST_BANDS
    )


def _is_for_pillow(page: Any, is_first_of_several: bool) -> bool:
    if not _pillow_can_decode(page) or page.imagedepth > 1 or page.bitspersample not in (1, 2, 4, 8):
        return False
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return not ends_in_alpha(page)
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.NONE:
        return page.is_subsampled  # Pillow 10 misreads the others
    if page.photometric > PHOTOMETRIC.RGB:
        return no_data(page) is None
    if bits_of(page) < 8:
        return page.samplesperpixel == 1 and no_data(page) is None
    is_plain = page.samplesperpixel == (3 if page.photometric == PHOTOMETRIC.RGB else 1) and page.dtype == np.uint8
    return is_plain and not is_first_of_several and no_data(page) is None


def stack_of(file: Any, page: Any) -> Any:
    """The series that the page begins, if there is more in it. It may all have one directory entry."""
    if page.photometric > PHOTOMETRIC.PALETTE and bits_of(page) <= 8:
        return None
    imagej = file.imagej_metadata if page.is_imagej and "channels=" in page.description else {}
    if not (file.pages.is_multipage or _is_said_to_go_on(page)):
        return None
    check_planes(page)
    series = series_of(file, page)
    if imagej.get("channels", 1) > page.samplesperpixel and "C" not in series.axes:
        raise ValueError(f"it is truncated or damaged, and lacks some of its {imagej['channels']} channels")
    return series if series.size > page.size else None


def _is_said_to_go_on(page: Any) -> bool:
    if page.is_imagej:
        return "images=" in page.description and "images=1\n" not in page.description
    return page.is_shaped and '"truncated"' in page.description


def pages_as_bands(series: Any, page: Any) -> int | None:
    """The axis of the channels: ImageJ and OME name it, and tifffile writes a bare array's first axis as pages."""
    if "C" in series.axes and "S" not in series.axes:
        return series.axes.index("C")
    return band_axis(series.shape) if series.axes == "QYX" and page.photometric != PHOTOMETRIC.PALETTE else None


def _from_page(page: Any, data: bytes, name: str) -> np.ndarray:
    check_size(page.shape, page.samplesperpixel, name, page.dtype.itemsize)
    if page.is_final:
        values = _in_place(page, data, page.size, page.dataoffsets[0])
    else:
        check_segments(page, [page], data)
        values = page.asarray(maxworkers=1)
    values = values.reshape(page.shaped)[:, 0]  # planes, rows, columns, interleaved bands
    return np.moveaxis(values[..., 0], 0, 2) if len(values) > 1 else values[0]


def _from_pages(series: Any, axis: int, data: bytes, name: str) -> np.ndarray:
    page = series.keyframe
    if series.dataoffset is not None:
        values = _in_place(page, data, series.size, series.dataoffset).reshape(series.shape)
    else:
        check_size(series.shape, series.shape[axis], name, page.dtype.itemsize)
        check_segments(page, [frame for frame in series if frame is not None], data)
        values = series.asarray(maxworkers=1)
    return np.moveaxis(values, axis, -1)[(0,) * (values.ndim - 3)]


def _in_place(page: Any, data: bytes, count: int, offset: int) -> np.ndarray:
    """Uncompressed values stay where they are, so that only a crop of them is ever touched."""
    if offset + count * page.dtype.itemsize > len(data):
        raise ValueError("the file is truncated")
    return np.frombuffer(data, page.dtype.newbyteorder(page.parent.byteorder), count, offset)
