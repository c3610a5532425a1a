"""Turning a sample into what a pack stores: checked, and scaled down if asked."""

from __future__ import annotations

import collections
import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generator, Iterable, NamedTuple

import numpy as np
import tifffile
import torch
from PIL import Image

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.images import decode_picture, is_tiff
from maskwork.datasets.decode.profiles import chosen_values
from maskwork.datasets.decode.raster import Raster, is_transparency
from maskwork.datasets.decode.resize_floats import resize_floats
from maskwork.datasets.sources.names import ARRAY, IMAGE, kind_of
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.geometry import Size
from maskwork.pixels import Profile

_QUALITY = 90
_MAX_JPEG_SIDE = 65500


class PackedSample(NamedTuple):
    row: int
    data: bytes = b""
    suffix: str = ""
    problem: str = ""  # for a bad file, which has no data


def prepare_samples(
    catalog: Catalog, rows: Iterable[int], short_side: int | None, num_workers: int
) -> Generator[PackedSample, None, None]:
    """In order, a few samples ahead. Threads suffice, since decoding and resizing release the interpreter's lock."""
    pending: collections.deque[Future[PackedSample]] = collections.deque()
    with ThreadPoolExecutor(num_workers) as pool:
        for row in rows:
            pending.append(pool.submit(_prepare, catalog, int(row), short_side))
            if len(pending) >= 4 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _prepare(catalog: Catalog, row: int, short_side: int | None) -> PackedSample:
    own, path = catalog.listing.at(row)
    try:
        data = catalog.listing.store.read(own, path)
        picture = decode_picture(data, path)
        whole = Box(0, 0, picture.height, picture.width)
        scale = short_side / min(whole.height, whole.width) if short_side else 1
        size = (round(whole.height * scale), round(whole.width * scale))
        if isinstance(picture, Raster) and _is_more_than_a_jpeg(picture, data):
            return PackedSample(row, *(_smaller(picture, size) if scale < 1 else (data, _suffix(data, path))))
        if scale >= 1 or max(size) > _MAX_JPEG_SIDE:
            picture.crop(whole, (1, 1))  # the cheapest way to read all of it
            return PackedSample(row, data, _suffix(data, path))
        pixels = picture.crop(whole, size)
    except BadFile as error:
        return PackedSample(row, problem=str(error))
    encoded = io.BytesIO()
    # A restart marker after every unit costs a few per cent in size, and lets a crop skip all that lies outside it.
    Image.fromarray(pixels).save(encoded, "JPEG", quality=_QUALITY, subsampling="4:2:0", restart_marker_blocks=1)
    return PackedSample(row, encoded.getvalue(), "jpg")


def _is_more_than_a_jpeg(raster: Raster, data: bytes) -> bool:
    is_cut_out = raster.alpha and not is_tiff(data) and is_transparency([raster])
    return raster.is_deep or raster.values.shape[2] - is_cut_out not in (1, 3)


def _smaller(raster: Raster, size: Size) -> tuple[bytes, str]:
    """As a TIFF with every band in its own units. Each pixel that touches one without data has none."""
    values = chosen_values(raster.values, Profile(), raster.missing)
    missing, kind = torch.from_numpy(np.isnan(values)), raster.values.dtype.newbyteorder("=")
    smaller = resize_floats(torch.from_numpy(np.nan_to_num(values)), size)
    if missing.any():
        smaller[resize_floats(missing.float(), size).abs() > 1e-4] = torch.nan
    result = smaller.numpy()
    if kind.kind != "f" and not missing.any():
        result = result.astype(np.float64).round().clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
    bands, encoded = result.shape[2], io.BytesIO()
    is_rgb = raster.colours.startswith("rgb") or (raster.alpha and bands == 4)
    more = bands - (3 if is_rgb else 1)
    extra = {"planarconfig": "contig", "extrasamples": [2] if raster.alpha else [0] * more} if more else {}
    tifffile.imwrite(
        encoded,
        result if bands > 1 else result[:, :, 0],
        photometric="rgb" if is_rgb else "minisblack",
        metadata=None,
        **extra,
    )
    return encoded.getvalue(), "tif"


def _suffix(data: bytes, path: str) -> str:
    """Other readers choose a decoder by the suffix, and expect one spelling for JPEG."""
    if data.startswith(b"\xff\xd8"):
        return "jpg"
    return os.path.splitext(path)[1][1:].lower() if kind_of(path) in (IMAGE, ARRAY) else "img"
