"""Where an image or a mask lies on the map, and which pixels of an image have no data."""

from __future__ import annotations

import io
import os
from typing import Any, Callable, NamedTuple

import numpy as np

from maskwork.datasets.decode.base import Box, failing_as
from maskwork.datasets.decode.images import is_tiff, tiled_tiff_at
from maskwork.datasets.decode.jpeg.header import ORIENTATION_TAG
from maskwork.datasets.decode.profiles import USUAL_NO_DATA, chosen_values
from maskwork.datasets.decode.raster import Raster
from maskwork.pixels import Profile

Gaps = Callable[[Box], np.ndarray]  # for each pixel of the box, whether it has no data

_SCALE, _TIE_POINTS, _MATRIX, _KEYS = 33550, 33922, 34264, 34735
_GEO_TAGS = (_SCALE, _TIE_POINTS, _MATRIX, _KEYS, 34736, 34737, 50844)  # GeoTIFF's, and RPC
_RASTER_TYPE, _GEOGRAPHIC, _PROJECTED = 1025, 2048, 3072  # among the keys
_PIXEL_IS_POINT, _USER_DEFINED, _ASCII = 2, 32767, 2


class Footprint(NamedTuple):
    name: str
    can_have_gaps: bool = False
    no_data: float | None = None
    geo_tags: tuple[Any, ...] = ()  # as tifffile writes them
    is_turned: bool = False  # by a tag, so that the geo tags do not hold for the upright image
    to_map: np.ndarray | None = None  # `[3, 3]`, of a column, a row and 1
    system: int | None = None  # its EPSG code

    @classmethod
    def read(cls, name: str, encoded: Callable[[], bytes]) -> Footprint:
        """`encoded` gives the bytes of what is not a file of its own. An array has none."""
        with failing_as(name), open(name, "rb") if os.path.isfile(name) else io.BytesIO(encoded()) as file:
            if not is_tiff(head := file.read(6)):
                return cls(name, head in (b"", b"\x93NUMPY"))
            import tifffile  # which takes a while

            from maskwork.datasets.decode.tiff.tags import ends_in_alpha, no_data

            def value_of(tag: Any) -> Any:
                """Text stays bytes, since its encoding is unknown, and the keys point into it."""
                file.seek(tag.valueoffset)
                return file.read(tag.count) if tag.dtype == _ASCII else tag.value

            file.seek(0)
            with tifffile.TiffFile(file) as tiff:
                page: Any = tiff.pages[0]
                tags = tuple((t.code, t.dtype, t.count, value_of(t), True) for t in page.tags if t.code in _GEO_TAGS)
                missing, is_turned = no_data(page), page.tags.valueof(ORIENTATION_TAG, 1) != 1
                has_custom = bool(tags) and (page.dtype.kind == "i" or ends_in_alpha(page))
            place = _place({} if is_turned else {tag[0]: tag[3] for tag in tags})
            return cls(
                name, missing is not None or page.dtype.kind == "f" or has_custom, missing, tags, is_turned, *place
            )

    def gaps(self, open_image: Callable[[], Any]) -> Gaps | None:
        """None if the image cannot have any."""
        if not self.can_have_gaps:
            return None
        if regions := tiled_tiff_at(self.name):
            return lambda box: self._gaps_in((raster := regions.region(box)).values, raster)
        image = open_image()
        if isinstance(image, Raster) and (image.is_deep or image.missing or self.geo_tags):
            return lambda box: self._gaps_in(box.of(image.values), image)
        return None

    def _gaps_in(self, values: np.ndarray, raster: Raster) -> np.ndarray:
        """Where no band has data. On a map, the usual stand-ins count too, as does transparent black or white."""
        colours = values[:, :, : values.shape[2] - raster.alpha]
        gaps = np.ones(values.shape[:2], bool)
        for band in np.moveaxis(colours, 2, 0):
            is_missing = np.isnan(chosen_values(band[:, :, None], Profile(), raster.missing)[:, :, 0])
            if self.geo_tags and values.dtype.kind in "if":
                is_missing |= np.isin(band, USUAL_NO_DATA)
            if self.geo_tags and raster.alpha and values.dtype.kind == "u":
                is_missing |= (values[:, :, -1] == 0) & ((band == 0) | (band == np.iinfo(values.dtype).max))
            gaps &= is_missing
        return gaps


def _place(tags: dict[int, Any]) -> tuple[np.ndarray | None, int | None]:
    entries = tags.get(_KEYS, ())
    keys = {key: value for key, where, value in zip(entries[4::4], entries[5::4], entries[7::4]) if not where}
    if len(tags.get(_MATRIX, ())) == 16:
        to_map = np.reshape(tags[_MATRIX], (4, 4))[np.ix_((0, 1, 3), (0, 1, 3))].astype(float)
    elif _SCALE in tags and len(tags.get(_TIE_POINTS, ())) == 6:
        (across, down, *_), (column, row, _, east, north, _) = tags[_SCALE], tags[_TIE_POINTS]
        to_map = np.array([[across, 0, east - column * across], [0, -down, north + row * down], [0, 0, 1]], float)
    else:
        return None, None
    # Programs write the identity for a file that has no place.
    if np.array_equal(np.abs(to_map), np.eye(3)) or not (np.isfinite(to_map).all() and np.linalg.det(to_map)):
        return None, None
    if keys.get(_RASTER_TYPE) == _PIXEL_IS_POINT:
        to_map[:2, 2] -= to_map[:2, :2].sum(1) / 2
    system = keys.get(_PROJECTED) or keys.get(_GEOGRAPHIC)
    return to_map, None if system == _USER_DEFINED else system
