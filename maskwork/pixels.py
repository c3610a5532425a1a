"""The pixel profile, on which the host and the model must agree: how a file's values become the model's input."""

from __future__ import annotations

from typing import Literal, NamedTuple, Tuple

MAX_BANDS = 512
Range = Tuple[float, float]
# The samples that a profile's ranges are for, and what becomes of a deep file where they are not for it.
#   full_scale  it is scaled from 0 to 65,535, or to 1 for floats, and refused if another scale could be meant
#   8_bit       it is scaled by its own values, to the usual range that holds them
#   high_byte   it keeps its high byte
#   by_type     it is scaled by its type's range
#   deep, any   they are for it; with "deep", an 8-bit file keeps its levels
Depth = Literal["full_scale", "8_bit", "high_byte", "by_type", "deep", "any"]


class Profile(NamedTuple):
    """What a file gives depends on the profile and on that file, and never on other files."""

    channels: int = 3
    bands: tuple[int, ...] | None = None  # which of the file's; None for all of them
    ranges: tuple[Range, ...] | None = None  # for each channel, the values that become 0 and 255
    depth: Depth = "8_bit"

    @property
    def dtype(self) -> str:
        return "float16" if self.ranges else "uint8"

    @property
    def is_photographic(self) -> bool:
        """Whether it gives 8-bit colour or grey, as it is in the file."""
        return self.channels in (1, 3) and not (self.bands or self.ranges)

    @property
    def has_hue(self) -> bool:
        """Whether its channels are known to be red, green and blue."""
        return self.is_photographic and self.channels == 3

    def for_learning(self) -> Profile:
        """The other rules for deep files can lose their brightness, so only a model trained by one keeps to it."""
        return self if self.depth in ("deep", "any") else self._replace(depth="full_scale")

    @property
    def looks_at_values(self) -> bool:
        """Whether what becomes of a deep file depends on its lowest and highest values."""
        return self.depth in ("full_scale", "8_bit")

    def ranges_for(self, is_deep: bool) -> tuple[Range, ...] | None:
        return self.ranges if self.depth == "any" or is_deep == (self.depth == "deep") else None

    def takes(self, bands: int) -> bool:
        """Whether a file with so many bands can be read. Grey and colour can stand for each other."""
        if self.bands:
            return max(self.bands) < bands
        return bands == self.channels or {bands, self.channels} == {1, 3}
