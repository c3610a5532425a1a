"""The pixel profile, on which the host and the model must agree: how a file's values become the model's input."""

from __future__ import annotations

from typing import Literal, NamedTuple, Tuple

MAX_BANDS = 512
Range = Tuple[float, float]
# The samples that a profile is for. "high_byte" is 8-bit too, and marks the models of format 1.
Depth = Literal["8_bit", "deep", "high_byte"]


class Profile(NamedTuple):
    """An 8-bit file keeps its levels in a deep profile. In the others, a deep file is scaled by its type's range."""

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

    def takes(self, bands: int) -> bool:
        """Whether a file with so many bands can be read. Grey and colour can stand for each other."""
        if self.bands:
            return max(self.bands) < bands
        return bands == self.channels or {bands, self.channels} == {1, 3}
