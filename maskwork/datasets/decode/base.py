"""What every decoder offers: a size that is known at once, and pixels that are decoded on demand."""

from __future__ import annotations

from typing import NamedTuple, Protocol, Sequence

import numpy as np

from maskwork.errors import UserError
from maskwork.geometry import Size


class BadFile(UserError):
    """One sample cannot be read. The message names the file and the reason."""


class Box(NamedTuple):
    """A region of the upright picture, in pixels."""

    top: int
    left: int
    height: int
    width: int


class Picture(Protocol):
    """An image whose upright size is known, so that a crop can be chosen before anything is decoded."""

    height: int
    width: int

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        """RGB uint8 `[*size, 3]`: the box, resized bicubically. `exact` forbids decoding at a reduced scale."""


class Video(Protocol):
    """A video whose upright size and length are known."""

    height: int
    width: int
    frame_count: int
    fps: float | None  # None for a folder of frames
    frame_times: np.ndarray | None  # ascending seconds from the first frame; None unless the rate varies

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        """RGB uint8 `[len(frames), *size, 3]`. `frames` never decreases, and may repeat."""
