"""What a TIFF's tags say of its values: colours, white as 0, no data, alpha and orientation."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from maskwork.datasets.decode.arrays import from_array
from maskwork.datasets.decode.jpeg.header import ORIENTATION_TAG
from maskwork.datasets.decode.pillow import upright
from maskwork.datasets.decode.raster import Raster, check_size

_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
_GDALS_COLOUR = re.compile(r'sample="(\d{1,3})" role="(?:colorinterp|description)">(red|green|blue)<', re.IGNORECASE)
_PILLOWS_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}


def bits_of(page: Any) -> int:
    """tifffile brings bands of unequal depths, as in RGB 565, to 8 bits."""
    return page.bitspersample if isinstance(page.bitspersample, int) else 8


def ends_in_alpha(page: Any) -> bool:
    return tuple(page.extrasamples[-1:]) in ((1,), (2,))


def no_data(page: Any) -> float | None:
    """GDAL's value for it, if a sample can have that value."""
    with contextlib.suppress(TypeError, ValueError):
        value = float(page.tags.valueof(_GDAL_NODATA))
        fits = 0 <= value < 2 ** bits_of(page) if page.dtype.kind in "bu" else math.isfinite(value)
        return value if fits else None
    return None


def colours_of(page: Any, bands: int) -> str:
    """For each band r, g, b or -. Empty unless the tags name all three."""
    named = dict(enumerate("rgb")) if page.photometric == PHOTOMETRIC.RGB else {}
    found = _GDALS_COLOUR.findall(str(page.tags.valueof(_GDAL_METADATA))) if bands > 3 else ()
    named = {int(band): name[0].lower() for band, name in found} or named
    colours = "".join(named.get(band, "-") for band in range(bands))
    return colours if set(colours) >= set("rgb") else ""


def with_tags_applied(stored: np.ndarray, page: Any, name: str, is_stack: bool = False) -> Raster:
    """From `[H, W, bands]`. In a stack of channels, a palette only tells a viewer how to show the first."""
    values = stored.view(np.uint8) if stored.dtype == bool else stored
    bits, missing, note = bits_of(page), no_data(page), ""
    alpha = page.samplesperpixel in (2, 4) and ends_in_alpha(page)
    if page.photometric == PHOTOMETRIC.PALETTE and not is_stack:
        if np.shape(page.colormap) == (3, 2**bits):
            values, missing = _through_palette(values, page, alpha, missing, name), None
        else:
            note = "The palette of a TIFF does not cover its values, so they are taken as grey."
    elif page.photometric > PHOTOMETRIC.PALETTE and bits <= 8:
        colours, alpha = _as_rgb(values, page), ends_in_alpha(page)
        values = np.concatenate([colours, values[:, :, -1:]], 2) if alpha else colours
    else:
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            values, missing = _inverted(values, bits, alpha, missing)
            note = "A TIFF of floats has white as 0, so a value v is read as 1 - v." if values.dtype.kind == "f" else ""
        if bits < 8:
            values = (values.astype(np.uint16) * 255 // (2**bits - 1)).astype(np.uint8)
            missing = missing and missing * 255 // (2**bits - 1)
    if values.dtype == np.uint8 and (marked := no_data(page)) is not None:
        note = f"A TIFF marks the value {marked:g} as no data, so that is shown as black."
    raster = from_array(upright(values, page.tags.valueof(ORIENTATION_TAG, 1)), name, bands_at=2)
    raster.alpha, raster.missing, raster.note = alpha, None if missing is None else (missing, missing), note
    raster.colours = colours_of(page, values.shape[2])
    raster.pillow_misreads = is_stack or missing is not None or bool(note) or page.photometric == PHOTOMETRIC.MINISWHITE
    return raster


def _through_palette(values: np.ndarray, page: Any, alpha: bool, missing: float | None, name: str) -> np.ndarray:
    """Indices of up to 8 bits give 8-bit colours, as in Pillow. Deeper ones keep the palette's 16 bits."""
    table = page.colormap.T.astype(np.uint16) if bits_of(page) > 8 else (page.colormap.T >> 8).astype(np.uint8)
    check_size((*values.shape[:2], 3), 3, name, table.itemsize)
    if missing is not None:
        table[int(missing)] = 0
    colours = table[values[:, :, 0]]
    return np.concatenate([colours, values[:, :, 1:]], 2) if alpha else colours


def _as_rgb(values: np.ndarray, page: Any) -> np.ndarray:
    mode = _PILLOWS_MODES.get(page.photometric)
    if not mode or bits_of(page) != 8 or values.shape[2] < Image.getmodebands(mode):
        kind = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"maskwork cannot convert its colours, which are {kind} of {bits_of(page)} bits, to RGB")
    if mode == "YCbCr" and page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG:
        return values[:, :, :3]  # the JPEG decoder has converted them
    colours = values[:, :, : Image.getmodebands(mode)].tobytes()
    return np.asarray(Image.frombytes(mode, (values.shape[1], values.shape[0]), colours).convert("RGB"))


def _inverted(values: np.ndarray, bits: int, alpha: bool, missing: float | None) -> tuple[np.ndarray, float | None]:
    """Mirrored within the type's range, which is 0 to 1 for floats, and so alike for every file."""
    top = {"u": 2**bits - 1, "i": -1}.get(values.dtype.kind, 1)
    mirrored = top - (values.astype(np.float32) if values.dtype.kind == "f" and bits < 32 else values)
    if missing is not None and values.dtype.kind == "f":  # rounding could give another value the same mirror image
        mirrored[values == missing], missing = np.nan, None
    if alpha:
        mirrored[:, :, -1] = values[:, :, -1]
    return mirrored, None if missing is None else top - missing
