"""DICOM stills, in their modality's units and with bright meaning high. A stored window is not applied."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from maskwork.datasets.decode.base import BadFile, failing_as
from maskwork.datasets.decode.dicom.deflated import read_file
from maskwork.datasets.decode.dicom.frames import check_frame_size, first_frame, pixel_tools
from maskwork.datasets.decode.raster import Raster
from maskwork.lazy import is_installed


def read_dicom(data: bytes, name: str) -> Raster:
    if not is_installed("pydicom"):
        raise BadFile(f"Cannot read {name}: DICOM needs pydicom. Install it with `pip install 'maskwork[dicom]'`.")
    with failing_as(name), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # scanners break the standard in many harmless ways
        file, frames = read_file(data, name)
        if "Rows" not in file:
            raise ValueError("this DICOM file holds no image")
        bands, tools = file.SamplesPerPixel, pixel_tools()
        check_frame_size(file, name)
        values = first_frame(file, name)
        if file.PhotometricInterpretation == "PALETTE COLOR":
            values = tools.apply_color_lut(values, file)
            values = values if values.dtype == np.uint8 else (values >> 8).astype(np.uint8)
        elif bands == 1:
            values = _grey(file, values, tools)[:, :, None]
    return Raster(
        values, name, note="Only the first frame of a DICOM file that has several is used." if frames > 1 else ""
    )


def _grey(file: Any, stored: np.ndarray, tools: Any) -> np.ndarray:
    values = stored
    if file.PhotometricInterpretation == "MONOCHROME1":  # mirrored within the values that its bits can hold
        values = (2**file.BitsStored - 1 if stored.dtype.kind == "u" else -1) - stored
    scaling = _scaling(file)
    slope, intercept = float(scaling.get("RescaleSlope") or 1), float(scaling.get("RescaleIntercept") or 0)
    if file.get("ModalityLUTSequence"):
        values = tools.apply_modality_lut(values, file)
    elif (slope, intercept) != (1, 0):
        values = values.astype(np.float32) * slope + intercept
    padding = file.get("PixelPaddingValue")
    if isinstance(padding, int) and values.dtype != np.uint8:
        ends = np.array([padding, file.get("PixelPaddingRangeLimit", padding)]).astype(stored.dtype)  # signed, if it is
        values = np.where((ends.min() <= stored) & (stored <= ends.max()), np.float32(np.nan), values)
    return values


def _scaling(file: Any) -> Any:
    """An enhanced file keeps its rescale with its frames."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(groups) and file.get(groups)[0].get("PixelValueTransformationSequence"):
            return file.get(groups)[0].PixelValueTransformationSequence[0]
    return file
