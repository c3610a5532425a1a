"""What every source of samples offers: an index leads to a label and to pixels that are decoded on demand."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol, Sequence, Tuple

import numpy as np

from maskwork.errors import UserError

Size = Tuple[int, int]  # height, width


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

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        """RGB uint8 `[len(frames), *size, 3]`. `frames` never decreases, and may repeat."""


class Source(ABC):
    """Samples in a fixed order. A source is picklable, and holds no Python object per sample."""

    classes: list[str]  # sorted names; empty when there are no labels
    labels: np.ndarray  # per sample, its position in `classes`, or -1
    fingerprint: str  # changes when the samples, their order or their labels do; not when the data is moved

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call the sample in messages and results: usually its path."""

    @abstractmethod
    def open(self, index: int) -> Picture | Video:
        """Opening a sample, like cropping it, raises BadFile if it cannot be read."""


class Splits(NamedTuple):
    """A data set. Both sources have the same `classes`."""

    train: Source
    validation: Source | None
