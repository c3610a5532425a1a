"""Seeing a picture or a video through a pixel profile: bands are chosen, and put on the model's scale."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskwork.datasets.decode import native
from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import BadFile, Box, Picture
from maskwork.datasets.decode.raster import Raster
from maskwork.datasets.decode.resize_floats import resize_floats
from maskwork.geometry import Size
from maskwork.pixels import Profile, Range

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
USUAL_NO_DATA = (-9999, -32767, -32768, -99999)  # left out of a range even where a file does not say so
USUAL_TOPS = (1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0)
_OVERSHOOT = 0.05  # of a usual range, as resampling leaves it
_MOST_AT_ONCE = 2**24  # pixels of a file that is read by region
_HUGE = 1e30  # larger values stand for no data, by the custom of netCDF and GDAL


def through(profile: Profile, item: Any, name: str) -> Any:
    """A Picture or Video whose crops have the profile's channels and type."""
    is_rgb = profile.has_hue
    if hasattr(item, "seen_as"):  # a folder of frames, each of which is a picture
        return item.seen_as(functools.partial(through, profile))
    if hasattr(item, "region"):
        return _ByRegion(item, profile)
    if not isinstance(item, Raster):
        check_bands(profile, 3, name)
        return item if is_rgb else _FromRgb(item, profile)
    if not (is_rgb and profile.depth == "high_byte"):
        check_bands(profile, bands_of(item, profile), name)
    if item.is_deep and profile.looks_at_values:
        item = _within(item, _scale(_extremes(item, profile), item.values.dtype, profile, name), profile)
    if is_rgb:
        return ArrayPicture(item.as_rgb(by_pillow=profile.depth == "high_byte"))
    return FromRaster(item if item.is_deep and profile.ranges_for(is_deep=True) else item.in_8_bits(), profile)


def own_range(raster: Raster, profile: Profile) -> Range:
    """The first usual range that holds the file's values, or else theirs."""
    return _range_holding(_extremes(raster, profile), raster.values.dtype)


def has_open_scale(raster: Raster, profile: Profile) -> bool:
    """Whether its values do not say what white is: those of a dark file of 12 bits suit a bright one of 10 as well."""
    return raster.is_deep and _is_open(_extremes(raster, profile), raster.values.dtype)


def _is_open(values: list[float], dtype: np.dtype) -> bool:
    return any(values) and _range_holding(values, dtype) != (0, 1 if dtype.kind == "f" else USUAL_TOPS[-1])


def _scale(values: list[float], dtype: np.dtype, profile: Profile, name: str) -> Range:
    """For a model that has no range for deep files."""
    low, high = _range_holding(values, dtype)
    if profile.depth == "full_scale" and _is_open(values, dtype):
        raise BadFile(
            f"Cannot use {name}: it is {dtype.name}, and the model has no range for deep files. Give the values of "
            f"black and white, as in --pixel_range {low:.7g} {high:.7g}."
        )
    return low, high


def _extremes(raster: Raster, profile: Profile) -> list[float]:
    colours = raster.values[:, :, : bands_of(raster, profile)]
    values = chosen_values(colours, Profile(bands=profile.bands), raster.missing)
    values = values[np.isfinite(values) & ~np.isin(values, USUAL_NO_DATA)]
    return [float(values.min()), float(values.max())] if values.size else []


def _range_holding(values: list[float], dtype: np.dtype) -> Range:
    low, high = min(values, default=0.0), max(values, default=0.0)
    tops = USUAL_TOPS if dtype.kind == "f" else USUAL_TOPS[1:]
    top = next((top for top in tops if high <= (1 + _OVERSHOOT) * top), None)
    return (0.0, top) if top and low >= -_OVERSHOOT * top else (low, high if high > low else low + abs(low))


def _within(raster: Raster, own: Range, profile: Profile) -> Raster:
    levels = _on_scale(chosen_values(raster.values, Profile(), raster.missing), (own,))
    if bands_of(raster, profile) < levels.shape[2]:
        levels[:, :, -1:] = 255 * _cover(raster.values[:, :, -1:])
    return Raster(levels.round_().to(torch.uint8).numpy(), raster.name, raster.alpha)


def _cover(alpha: np.ndarray) -> Tensor:
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return torch.from_numpy(alpha.astype(np.float32) / opaque).nan_to_num_(0.0).clamp_(0, 1)


def bands_of(raster: Raster, profile: Profile) -> int:
    """An alpha channel is data only if the profile asks for it."""
    count = raster.values.shape[2]
    return count - (raster.alpha and not profile.bands and count != profile.channels)


def check_bands(profile: Profile, count: int, name: str) -> None:
    if not profile.takes(count):
        wanted = f"bands {' '.join(map(str, profile.bands))}, counted from 0" if profile.bands else profile.channels
        raise BadFile(
            f"Cannot use {name}: it has {count} band{'s' if count > 1 else ''}, and the model takes {wanted}."
        )


def chosen_values(values: np.ndarray, profile: Profile, missing: Range | None = None) -> np.ndarray:
    """A float32 copy of the profile's bands, with NaN for no data. One band may stand for three."""
    if profile.bands:
        values = values[..., list(profile.bands)]
    with np.errstate(over="ignore", invalid="ignore"):
        floats = values.astype(np.float32, order="C")
        if missing:
            floats[(np.float32(missing[0]) <= floats) & (floats <= np.float32(missing[1]))] = np.nan
        if values.dtype.kind == "f":
            floats[np.abs(floats) > _HUGE] = np.nan
    return (floats * _LUMA).sum(-1, keepdims=True) if floats.shape[-1] == 3 and profile.channels == 1 else floats


@functools.lru_cache(maxsize=64)
def _line(ranges: tuple[Range, ...]) -> np.ndarray:
    """Each channel's low end, and its gain."""
    low, high = np.array(ranges).T
    return np.array([low, 255 / (high - low)], np.float32)


def _on_scale(values: np.ndarray, ranges: tuple[Range, ...] | None) -> Tensor:
    """What has no data becomes black."""
    levels = torch.from_numpy(values)
    if not ranges:
        return levels
    low, gain = torch.from_numpy(_line(ranges[:1] if len(set(ranges)) == 1 else ranges))
    return (levels - low).mul_(gain).nan_to_num_(0.0).clamp_(0, 255)


def _finished(levels: Tensor, profile: Profile) -> np.ndarray:
    levels = levels.clamp_(0, 255) if profile.ranges else levels.round_().clamp_(0, 255)
    result = torch.empty(*levels.shape[:-1], profile.channels, dtype=getattr(torch, profile.dtype))
    return result.copy_(levels).numpy()


class FromRaster:
    def __init__(self, raster: Raster, profile: Profile) -> None:
        self._raster, self._profile, self.height, self.width = raster, profile, raster.height, raster.width

    def held(self) -> Picture:
        return FromRaster(self._raster.held(), self._profile)

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        raster, profile = self._raster, self._profile
        region, count = box.of(raster.values), bands_of(raster, profile)
        ranges = profile.ranges_for(raster.is_deep)
        if native.levels and ranges and count == region.shape[2] and (count > 1 or len(set(ranges)) == 1):
            return self._by_kernel(region, ranges, size)
        levels = _on_scale(chosen_values(region[:, :, :count], profile, raster.missing if ranges else None), ranges)
        if count < region.shape[2]:
            cover = _cover(region[:, :, count:])
            levels = levels * cover + 255 * (1 - cover)
        return _finished(resize_floats(levels, size), profile)

    def _by_kernel(self, region: np.ndarray, ranges: tuple[Range, ...], size: Size) -> np.ndarray:
        profile, missing, bands = self._profile, self._raster.missing, region.shape[2]
        is_interleaved = region[0].flags.c_contiguous and region.dtype in (np.uint16, np.float32)
        if profile.bands or missing or bands > profile.channels or not is_interleaved:
            region = chosen_values(region, profile, missing)
        result = np.empty((*size, region.shape[2]), np.float16)
        assert native.levels
        native.levels(region, _line(ranges[: region.shape[2]]), result, *size)
        return result if result.shape[2] == profile.channels else np.concatenate([result] * profile.channels, 2)


class _ByRegion:
    """A file that is read by region. A region gives what it would as a part of the whole file."""

    def __init__(self, file: Any, profile: Profile) -> None:
        self.file, self._profile, self.height, self.width = file, profile, file.height, file.width
        through(profile, file.region(Box(0, 0, 1, 1)), file.name)  # which refuses other bands

    @functools.cached_property
    def _own_range(self) -> Range:
        extremes = [value for part in self.file.parts() for value in _extremes(part, self._profile)]
        return _scale(extremes, self.file.page.dtype, self._profile, self.file.name)

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        """A very large box, as for a thumbnail, is thinned out first, or taken from a smaller level of a slide."""
        file, step = self.file, 1
        if box.height * box.width > _MOST_AT_ONCE:
            file = file.reduced(min(box.height / size[0], box.width / size[1])) if file.is_slide else file
            box = box.scaled((self.height, self.width), (file.height, file.width))
            step = max(1, min(box.height // size[0], box.width // size[1]) // 2)
        raster = file.region(box, step)
        if raster.is_deep and self._profile.looks_at_values:
            raster = _within(raster, self._own_range, self._profile)
        return through(self._profile, raster, raster.name).crop(Box(0, 0, raster.height, raster.width), size)


class _FromRgb:
    """An 8-bit picture or video keeps its own fast crop, and only the result is converted."""

    def __init__(self, item: Any, profile: Profile) -> None:
        self._item, self._profile = item, profile

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._item, name)

    def held(self) -> Picture:
        return _FromRgb(self._item.held(), self._profile)

    def crop(self, *arguments: Any, **options: Any) -> np.ndarray:
        profile, pixels = self._profile, self._item.crop(*arguments, **options)
        return _finished(_on_scale(chosen_values(pixels, profile), profile.ranges_for(is_deep=False)), profile)
