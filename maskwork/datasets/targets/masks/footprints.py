"""Where an image or a mask lies on the map, and which pixels of an image have no data."""

from __future__ import annotations

import contextlib
import io
import logging
import os
from typing import IO, Any, Callable, NamedTuple

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box, failing_as
from maskwork.datasets.decode.images import is_tiff, tiled_tiff_at
from maskwork.datasets.decode.jpeg.header import ORIENTATION_TAG
from maskwork.datasets.decode.jpeg.jpeg2000 import boxes_in
from maskwork.datasets.decode.pillow import opened_image, orientation_of
from maskwork.datasets.decode.profiles import USUAL_NO_DATA, chosen_values
from maskwork.datasets.decode.raster import Raster
from maskwork.datasets.targets.masks.world_files import grid_in_gml, read_beside
from maskwork.pixels import Profile

log = logging.getLogger(__name__)

Gaps = Callable[[Box], np.ndarray]  # for each pixel of the box, whether it has no data

_SCALE, _TIE_POINTS, _MATRIX, _KEYS, _RPC = 33550, 33922, 34264, 34735, 50844
_PLACING = (_SCALE, _TIE_POINTS, _MATRIX)
_GEO_TAGS = (*_PLACING, _KEYS, 34736, 34737, _RPC)
_GEOJP2 = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_RASTER_TYPE, _GEOGRAPHIC, _PROJECTED = 1025, 2048, 3072  # among the keys
_PIXEL_IS_POINT, _USER_DEFINED, _ASCII = 2, 32767, 2


class Footprint(NamedTuple):
    name: str
    can_have_gaps: bool = False
    no_data: float | None = None
    geo_tags: tuple[Any, ...] = ()  # as tifffile writes them
    is_turned: bool = False  # by a tag, so that its place does not hold for the upright image
    to_map: np.ndarray | None = None  # `[3, 3]`, of a column, a row and 1
    system: int | None = None  # its EPSG code
    system_text: str = ""  # that system, where something other than the tags states it

    @classmethod
    def read(cls, name: str, encoded: Callable[[], bytes]) -> Footprint:
        """`encoded` gives the bytes of what is not a file of its own. An array has none."""
        is_file = os.path.isfile(name)
        with failing_as(name), open(name, "rb") if is_file else io.BytesIO(encoded()) as file:
            found = cls(name, (head := file.read(8)) == b"" or head.startswith(b"\x93NUMPY"))
            file.seek(0)
            if is_tiff(head):
                found = cls._of_tiff(name, file)
            elif head[4:] == b"jP  ":
                found = cls._of_jpeg2000(name, file)
        found = found._with_files_beside(is_tiff(head)) if is_file else found
        is_turned = found.is_turned and (bool(found.geo_tags) or found.to_map is not None)
        return found._replace(is_turned=is_turned, to_map=None if is_turned else found.to_map)

    @classmethod
    def _of_tiff(cls, name: str, file: Any) -> Footprint:
        import tifffile  # which takes a while

        from maskwork.datasets.decode.tiff.tags import ends_in_alpha, no_data

        def value_of(tag: Any) -> Any:
            """Text stays bytes, since its encoding is unknown, and the keys point into it."""
            file.seek(tag.valueoffset)
            return file.read(tag.count) if tag.dtype == _ASCII else tag.value

        with tifffile.TiffFile(file) as tiff:
            page: Any = tiff.pages[0]
            tags = tuple((t.code, t.dtype, t.count, value_of(t), True) for t in page.tags if t.code in _GEO_TAGS)
            missing, is_turned = no_data(page), page.tags.valueof(ORIENTATION_TAG, 1) != 1
            has_custom = bool(tags) and (page.dtype.kind == "i" or ends_in_alpha(page))
        can_have_gaps = missing is not None or page.dtype.kind == "f" or has_custom
        return cls(name, can_have_gaps, missing, tags, is_turned, *_place({tag[0]: tag[3] for tag in tags}))

    @classmethod
    def _of_jpeg2000(cls, name: str, file: IO[bytes]) -> Footprint:
        """GeoJP2 keeps the tags in a TIFF of one pixel, and GMLJP2 describes a grid in XML."""
        found = cls(name)
        for kind, length in boxes_in(file):
            if kind == b"uuid" and file.read(len(_GEOJP2)) == _GEOJP2:
                tiff = cls._of_tiff(name, io.BytesIO(file.read(length - len(_GEOJP2))))
                return cls(name, geo_tags=tiff.geo_tags, to_map=tiff.to_map, system=tiff.system)
            if kind == b"asoc" and (grid := grid_in_gml(file.read(length))):
                found = cls(name, to_map=grid[0], system=grid[1], system_text=f"EPSG:{grid[1]}")
        return found

    def _with_files_beside(self, is_a_tiff: bool) -> Footprint:
        to_map, text = read_beside(self.name, self.to_map)
        found = self._replace(system_text=text or self.system_text)
        if to_map is self.to_map:
            return found
        if not is_a_tiff:
            with contextlib.suppress(BadFile), open(self.name, "rb") as file, opened_image(file, self.name) as image:
                found = found._replace(is_turned=orientation_of(image) != 1)
        return found._replace(to_map=to_map, geo_tags=tuple(tag for tag in self.geo_tags if tag[0] not in _PLACING))

    def place_beyond_tags(self) -> np.ndarray | None:
        return None if any(tag[0] in _PLACING for tag in self.geo_tags) else self.to_map

    def reduced(self, down: float, across: float) -> Footprint:
        """For a level that is so many times smaller."""
        tags = tuple(tag for tag in self.geo_tags if tag[0] not in (*_PLACING, _RPC))
        if self.to_map is None:
            if len(tags) < len(self.geo_tags):
                log.warning("%s is placed by control points, which its mask gets only with --level 0.", self.name)
            return self._replace(geo_tags=())
        to_map, matrix = self.to_map @ np.diag([across, down, 1]), np.eye(4)
        if self.place_beyond_tags() is None:
            shift = 0.5 * (_keys({tag[0]: tag[3] for tag in tags}).get(_RASTER_TYPE) == _PIXEL_IS_POINT)
            matrix[np.ix_((0, 1, 3), (0, 1, 3))] = to_map @ [[1, 0, shift], [0, 1, shift], [0, 0, 1]]
            tags += ((_MATRIX, "d", 16, matrix.ravel().tolist(), True),)
        return self._replace(to_map=to_map, geo_tags=tags)

    def gaps(self, open_image: Callable[[], Any], level: int = 0) -> Gaps | None:
        """None if the image cannot have any."""
        if not self.can_have_gaps:
            return None
        if whole := tiled_tiff_at(self.name):
            regions = whole.at_level(level) if level else whole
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


def _keys(tags: dict[int, Any]) -> dict[int, int]:
    entries = tags.get(_KEYS, ())
    return {key: value for key, where, value in zip(entries[4::4], entries[5::4], entries[7::4]) if not where}


def _place(tags: dict[int, Any]) -> tuple[np.ndarray | None, int | None]:
    keys = _keys(tags)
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
