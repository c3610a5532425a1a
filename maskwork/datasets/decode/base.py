"""What every decoder offers: a size that is known at once, and pixels that are decoded on demand."""

from __future__ import annotations

import contextlib
from typing import Iterator, NamedTuple, Protocol, Sequence

import numpy as np

from maskwork.errors import UserError
from maskwork.geometry import Size

MAX_FILE_BYTES = 2 * 10**9


class BadFile(UserError):
    """One sample cannot be read. The message names the file and the reason."""


@contextlib.contextmanager
def failing_as(name: str) -> Iterator[None]:
    """Decoders raise many kinds of error for a damaged file."""
    try:
        yield
    except BadFile:
        raise
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise BadFile(f"Cannot read {name}: {reason or type(error).__name__}.") from None


class Box(NamedTuple):
    """A region of the upright picture, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def within(self, outer: Box) -> Box:
        """For a box that was measured from the corner of the `outer` one."""
        return self._replace(top=self.top + outer.top, left=self.left + outer.left)

    def scaled(self, old: Size, new: Size) -> Box:
        """The same place, after the image is resized."""
        top, left = (start * n // o for start, o, n in zip(self[:2], old, new))
        bottom, right = (-(-(start + length) * n // o) for start, length, o, n in zip(self[:2], self[2:], old, new))
        return Box(top, left, bottom - top, right - left)

    def cut(self, side: int) -> list[list[Box]]:
        """Rows of pieces."""
        down, across = (
            [(at, min(side, start + length - at)) for at in range(start, start + length, side)]
            for start, length in zip(self[:2], self[2:])
        )
        return [[Box(top, left, height, width) for left, width in across] for top, height in down]


class Picture(Protocol):
    """An image whose upright size is known, so that a crop can be chosen before anything is decoded."""

    height: int
    width: int

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        """`[*size, C]`: the box, resized bicubically. `exact` forbids decoding at a reduced scale.

        It is RGB uint8, unless the picture is seen through a pixel profile.
        """

    def held(self) -> Picture:
        """One that gives the same crops with nothing left to decode, and can be pickled."""


class Video(Protocol):
    """A video whose upright size and length are known."""

    height: int
    width: int
    frame_count: int
    fps: float | None  # None for a folder of frames
    frame_times: np.ndarray | None  # ascending seconds from the first frame; None unless the rate varies

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        """RGB uint8 `[len(frames), *size, 3]`. `frames` never decreases, and may repeat."""
