"""Token arithmetic on which the host and the device must agree."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, Tuple

from maskwork.errors import UserError

Size = Tuple[int, int]  # height, width
Grid = Tuple[int, ...]  # (rows, columns), or (slices, rows, columns) for video

IGNORED = 255  # among the class numbers of a mask, for a pixel that has no label
MAX_TOKENS = 2**17  # in one sample
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
Glass = Literal["auto", "skip", "keep"]  # what becomes of tiles of empty glass; "auto" skips those of slides


class Tiling(NamedTuple):
    """How a model cuts an image. Without a `tile`, it does not."""

    tile: int | None = None
    level: int = 0  # of a pyramid
    glass: Glass | None = None  # None keeps it


class Shape(NamedTuple):
    """What is fixed within one optimiser step: the size of a sample, and how many there are over all replicas."""

    height: int
    width: int
    frames: int  # 0 for still images
    batch: int

    @property
    def axes(self) -> tuple[int, ...]:
        """Of one sample's pixels, apart from the channels."""
        return (self.frames, self.height, self.width) if self.frames else (self.height, self.width)

    def __str__(self) -> str:
        return "x".join(map(str, self.axes))


class Step(NamedTuple):
    epoch: int
    position: int  # of its first sample in the epoch
    shape: Shape
    progress: float  # the share of the run's samples that came before


def token_grid(size: tuple[int, int], patch_size: int, frames: int = 0, tubelet_size: int | None = None) -> Grid:
    plane = (size[0] // patch_size, size[1] // patch_size)
    return (frames // tubelet_size, *plane) if tubelet_size else plane


def kept_tokens(tokens: int, mask_ratio: float) -> int:
    """How many tokens MAE's encoder sees. The tolerance stops 100 * (1 - 0.9) from flooring to 9."""
    kept = math.floor(tokens * (1 - mask_ratio) + 1e-9)
    if not 1 <= kept < tokens:
        raise UserError(
            f"mask_ratio {mask_ratio} keeps {kept} of {tokens} patches, and at least one must be kept and one hidden. "
            "Change mask_ratio, or use a larger input_size or a smaller patch_size."
        )
    return kept


def evaluation_resize(size: tuple[int, int]) -> tuple[int, int]:
    """The size that a picture is resized to cover, before its centre is cropped to `size`."""
    return size if min(size) > 224 else (size[0] * 8 // 7, size[1] * 8 // 7)
