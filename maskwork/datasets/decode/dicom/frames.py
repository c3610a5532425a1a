"""The stored values of a DICOM file's first frame. imagecodecs decodes what pydicom cannot without more packages."""

from __future__ import annotations

from typing import Any

import numpy as np

from maskwork.datasets.decode.codestreams import check_codestream
from maskwork.datasets.decode.raster import check_size

_LOSSY = ("1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51")
_LOSSLESS = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
_JPEG_LS = ("1.2.840.10008.1.2.4.80", "1.2.840.10008.1.2.4.81")
_JPEG_2000 = ("1.2.840.10008.1.2.4.90", "1.2.840.10008.1.2.4.91")
_HIGH_THROUGHPUT = ("1.2.840.10008.1.2.4.201", "1.2.840.10008.1.2.4.202", "1.2.840.10008.1.2.4.203")
_JPEGS = (*_LOSSY, *_LOSSLESS, *_JPEG_LS, *_JPEG_2000, *_HIGH_THROUGHPUT)
_END = b"\xff\xd9"  # in all of them
_FROM_YBR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)


def frame_count(file: Any) -> int:
    return int(file.get("NumberOfFrames") or 1)


def check_frame_size(file: Any, name: str) -> None:
    bands = file.SamplesPerPixel
    check_size((file.Rows, file.Columns, bands), bands, name, max(file.BitsAllocated // 8, 1))


def pixel_tools() -> Any:
    """The module that has pydicom's pixel functions."""
    import pydicom

    return pydicom.pixels if _is_pydicom_3() else pydicom.pixel_data_handlers.util


def first_frame(file: Any, name: str) -> np.ndarray:
    """In RGB if it has colour. `file` may be left with only that frame."""
    from pydicom import encaps

    syntax = file.file_meta.get("TransferSyntaxUID")
    if syntax in _JPEGS:
        if _is_pydicom_3():
            frame = next(encaps.generate_frames(file.PixelData, number_of_frames=frame_count(file)))
        else:
            frame = next(encaps.generate_pixel_data_frame(file.PixelData, frame_count(file)))
        check_codestream(frame, file.Rows * file.Columns * file.SamplesPerPixel)
        if not _pydicom_decodes(file, syntax):
            return _as_declared(_by_imagecodecs(frame, syntax, file.SamplesPerPixel == 3), file)
        file.PixelData, file.NumberOfFrames = encaps.encapsulate([frame]), 1
        file.pop("ExtendedOffsetTable", None)
    return _by_pydicom(file, name)


def _is_pydicom_3() -> bool:
    """pydicom 2 is the last for Python 3.8."""
    import pydicom

    return hasattr(pydicom, "pixels")


def _pydicom_decodes(file: Any, syntax: str) -> bool:
    """With Pillow, which has deep samples only in grey JPEG 2000."""
    if syntax in _JPEG_2000:
        return file.BitsStored <= 8 or file.SamplesPerPixel == 1
    return syntax in _LOSSY and file.BitsStored <= 8


def _by_pydicom(file: Any, name: str) -> np.ndarray:
    if _is_pydicom_3():
        return pixel_tools().pixel_array(file, index=0)
    frames = frame_count(file)
    check_size((frames, file.Rows, file.Columns), 1, f"the frames of {name}")
    values = file.pixel_array[0] if frames > 1 else file.pixel_array
    if file.PhotometricInterpretation.startswith("YBR_FULL"):
        values = pixel_tools().convert_color_space(values, file.PhotometricInterpretation, "RGB")
    return values


def _by_imagecodecs(frame: bytes, syntax: str, is_colour: bool) -> np.ndarray:
    import imagecodecs

    if _END not in frame:
        raise ValueError("its first frame is truncated")
    if syntax in _JPEG_LS:
        return imagecodecs.jpegls_decode(frame)
    if syntax in (*_JPEG_2000, *_HIGH_THROUGHPUT):
        return imagecodecs.jpeg2k_decode(frame)
    space = "RGB" if is_colour else None  # the same on both sides converts nothing: DICOM's own tag decides
    return imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)


def _as_declared(decoded: np.ndarray, file: Any) -> np.ndarray:
    """A codestream need not know the samples' sign, their unused bits or their colour space."""
    shape = (file.Rows, file.Columns, file.SamplesPerPixel)
    if np.atleast_3d(decoded).shape != shape:
        raise ValueError(f"its first frame has the shape {list(decoded.shape)}, where its header says {list(shape)}")
    if 8 * decoded.itemsize > file.BitsAllocated:
        raise ValueError(f"its first frame has deeper samples than the {file.BitsAllocated} bits of its header")
    values = decoded.astype(f"{'i' if file.PixelRepresentation else 'u'}{file.BitsAllocated // 8}", order="C")
    if unused := file.BitsAllocated - file.BitsStored:
        values = values << unused >> unused
    if values.ndim == 3 and file.PhotometricInterpretation.startswith("YBR_FULL"):
        middle = 2 ** (file.BitsStored - 1)
        colours = np.einsum("oc,hwc->hwo", _FROM_YBR, values - np.array([0, middle, middle], np.float32))
        values = (colours + 0.5).clip(0, 2 * middle - 1).astype(values.dtype)
    return values
