"""TIFF files of any depth and any number of bands, through tifffile."""

from __future__ import annotations

import contextlib
import io
import logging
import math
from typing import Any

import numpy as np
import tifffile

from maskwork.datasets.decode.arrays import band_axis, from_array
from maskwork.datasets.decode.base import failing_as
from maskwork.datasets.decode.jpeg_header import ORIENTATION_TAG
from maskwork.datasets.decode.pillow import upright
from maskwork.datasets.decode.raster import Raster, check_size

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_GDAL_NODATA = 42113
_PILLOWS_MOST_BANDS = 6
ALPHA_NOTE = (
    "The last band of a TIFF is marked as alpha, so the picture is laid over white. If it is data, such as infrared, "
    "count it in --in_chans, or name the bands with --bands."
)

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # or its remarks on odd tags are printed as bare lines


def read_tiff(data: bytes, name: str) -> Raster | None:
    """None for an ordinary picture of up to 8 bits, which is left to Pillow."""
    with failing_as(name), tifffile.TiffFile(io.BytesIO(data)) as file:
        page: Any = file.pages[0]
        bands, note = page.samplesperpixel, ""
        if page.photometric > _RGB and page.bitspersample <= 8:
            return None
        if file.pages.is_multipage and (series := file.series[0]).size > page.size:
            axis = _pages_as_bands(series)
            if axis is not None:
                return _from_pages(series, axis, data, name)
            note = "Only the first page of a TIFF that has several is used."
        is_ordinary = bands == (3 if page.photometric == _RGB else 1) and page.dtype == np.uint8
        if page.bitspersample < 8 or (is_ordinary and not note):
            return None
        check_size(page.shape, bands, name)
        values = _values(page, data).reshape(page.shaped)[:, 0]  # planes, rows, columns, interleaved bands
        values = np.moveaxis(values[..., 0], 0, 2) if len(values) > 1 else values[0]
        missing = _no_data(page)
        if page.photometric == _WHITE_IS_ZERO and values.dtype.kind == "u":
            values, missing = 2**page.bitspersample - 1 - values, None
        raster = from_array(upright(values, page.tags.valueof(ORIENTATION_TAG, 1)), name, bands_at=2)
        raster.alpha = bands in (2, 4) and tuple(page.extrasamples[-1:]) in ((1,), (2,))
    raster.missing, raster.note = missing, ALPHA_NOTE if raster.alpha else note
    raster.encoded = data if bands <= _PILLOWS_MOST_BANDS else b""
    return raster


def _values(page: Any, data: bytes) -> np.ndarray:
    """Uncompressed values stay where they are, so that only a crop of them is ever touched."""
    if page.is_final:
        return np.frombuffer(data, page.dtype.newbyteorder(page.parent.byteorder), page.size, page.dataoffsets[0])
    return page.asarray(maxworkers=1)


def _no_data(page: Any) -> tuple[float, float] | None:
    with contextlib.suppress(TypeError, ValueError):
        value = float(page.tags.valueof(_GDAL_NODATA))
        return (value, value) if math.isfinite(value) else None
    return None


def _pages_as_bands(series: Any) -> int | None:
    """The axis of the channels: ImageJ and OME name it, and tifffile writes a bare array's first axis as pages."""
    if "C" in series.axes and "S" not in series.axes:
        return series.axes.index("C")
    return band_axis(series.shape) if series.axes == "QYX" else None


def _from_pages(series: Any, axis: int, data: bytes, name: str) -> Raster:
    check_size(series.shape, series.shape[axis], name)
    values = np.moveaxis(series.asarray(maxworkers=1), axis, -1)
    raster = from_array(values[(0,) * (values.ndim - 3)], name, bands_at=2)
    raster.note = "The pages of a TIFF are taken for its bands" + (
        ", at the first time and depth." if values.ndim > 3 else "."
    )
    raster.encoded = data
    return raster
