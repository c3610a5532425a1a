"""A look at a seeded sample of the files: their bands, their types and their values."""

from __future__ import annotations

import collections
import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.profiles import USUAL_NO_DATA, bands_of, chosen_values, has_open_scale, through
from maskwork.datasets.decode.raster import Raster, is_transparency
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source
from maskwork.geometry import Size
from maskwork.pixels import Profile, Range

_MOST_FILES, _FEWEST_FILES = 128, 8
_MOST_DECODED = 2**27  # values, after which the fewest files will do
_VALUES_KEPT = 2**16  # of a file
_SIDE = 48  # of what is kept of an ordinary image
_TAIL = 0.1  # per cent of the values at each end, which a range leaves out
_FEW_BANDS = 6  # of so many, the first three are usually the visible ones


class Survey(NamedTuple):
    """Each file that could be read, thinned out to a small raster."""

    files: list[Raster]
    sizes: Sequence[Size] = ()  # that they had

    @classmethod
    def of(cls, source: Source, in_tiles: bool = False) -> Survey:
        files: list[Raster] = []
        decoded, sizes = 0, []
        order = Draws("survey").permutation(min(len(source), 2**16))[0] * len(source) // min(len(source), 2**16)
        for index in order[:_MOST_FILES].tolist():
            with contextlib.suppress(BadFile):
                regions = source.by_region(index) if in_tiles else None
                item = regions or source.open(index)
                is_video = hasattr(item, "frame_count")
                files.append(
                    _thinned(regions.sample() if regions else getattr(item, "first", item), source.name(index))
                )
                sizes.append((item.height, item.width))
                decoded += _MOST_DECODED if is_video else item.height * item.width * files[-1].values.shape[2]
            if decoded >= _MOST_DECODED and len(files) >= _FEWEST_FILES:
                break
        return cls(files, sizes)

    @property
    def is_deep(self) -> bool:
        return 2 * sum(file.is_deep for file in self.files) > len(self.files)

    @property
    def deep_part(self) -> Survey:
        return Survey([file for file in self.files if file.is_deep])

    def with_alpha_as_data(self) -> Survey:
        """Where the band that most files mark as alpha is no cut-out, it is a band like the others."""
        marked = [file for file in self.files if file.alpha]
        if 2 * len(marked) <= len(self.files) or is_transparency(marked):
            return self
        return self._replace(files=[replace(file, alpha=False) for file in self.files])

    def colours(self, profile: Profile) -> str | None:
        """The colour that each channel stands for. Where the files do not say, many bands are taken to rise in
        wavelength, and become a false-colour image: one grey would lose all differences between them.
        """
        count, said = profile.channels, [file.colours for file in self.readable(profile)]
        if count in (1, 3) or not said:
            return None
        known = collections.Counter(said).most_common(1)[0][0]
        if known and profile.bands:
            known = "".join(known[band] for band in profile.bands)
        if set(known) >= set("rgb"):
            return known
        if count > _FEW_BANDS:
            return "".join("bgr"[3 * channel // count] for channel in range(count))
        return "rb" if count == 2 else "rgb".ljust(count, "-")

    def bands(self, profile: Profile) -> int:
        """Of most files."""
        return collections.Counter(bands_of(file, profile) for file in self.files).most_common(1)[0][0]

    def readable(self, profile: Profile) -> list[Raster]:
        return [file for file in self.files if profile.takes(bands_of(file, profile))]

    def ranges(self, profile: Profile) -> tuple[Range, ...]:
        """For each channel, over all files of the commoner depth, without the rarest values at both ends."""
        parts = [
            chosen_values(file.values[:, :, : bands_of(file, profile)], profile, file.missing)
            for file in self.readable(profile)
            if file.is_deep == self.is_deep
        ]
        rows = [
            np.broadcast_to(part, (*part.shape[:2], profile.channels)).reshape(-1, profile.channels) for part in parts
        ]
        values = np.concatenate([np.zeros((0, profile.channels), np.float32), *rows])
        return tuple(_range(band[np.isfinite(band) & ~np.isin(band, USUAL_NO_DATA)]) for band in values.T)

    def levels(self, profile: Profile) -> dict[str, np.ndarray]:
        """By file, `[pixels, channels]` as the model gets them."""
        seen = {}
        for file in self.readable(profile):
            if profile.depth == "full_scale" and has_open_scale(file, profile):
                continue
            whole = Box(0, 0, file.height, file.width)
            pixels = through(profile, replace(file, quiet=True), file.name).crop(whole, (file.height, file.width))
            seen[file.name] = pixels.reshape(-1, profile.channels).astype(np.float32)
        return seen


def _thinned(item: Any, name: str) -> Raster:
    if not isinstance(item, Raster):
        whole, size = Box(0, 0, item.height, item.width), (min(item.height, _SIDE), min(item.width, _SIDE))
        is_video = hasattr(item, "frame_count")
        return Raster(item.crop([item.frame_count // 2], whole, size)[0] if is_video else item.crop(whole, size), name)
    side = math.isqrt(_VALUES_KEPT // item.values.shape[2])
    rows, columns = (np.linspace(0, n - 1, min(n, side)).round().astype(int) for n in (item.height, item.width))
    return replace(item, values=item.values[rows[:, None], columns], encoded=b"")


def _range(values: np.ndarray) -> Range:
    """A signal so sparse that it lies within the tails is kept whole."""
    if not len(values):
        return 0.0, 1.0
    low, high = np.percentile(values, [_TAIL, 100 - _TAIL], method="nearest").tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return low, high if high - low > 1e-30 else low + max(1.0, abs(low))
