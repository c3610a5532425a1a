"""From an opened picture or video to pixels of the model's shape. The crop is chosen before decoding."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence, cast

import numpy as np

from maskwork.datasets.decode.base import Box, Picture, Video
from maskwork.datasets.decode.resize import mirror
from maskwork.datasets.transforms.clips import Clips
from maskwork.geometry import Shape, Size, evaluation_resize

_TRIES = 10
# Flip, place in time, top, left; an area and a ratio for each try; then the vertical flip and the turn.
CROP_DRAWS = 6 + 2 * _TRIES
_MAX_SPARE = 4  # evaluation resizes the whole picture, unless it is this many times longer than the crop


def random_box(picture: Size, scale: tuple[float, float], ratio: tuple[float, float], draws: Sequence[float]) -> Box:
    """A box with a uniform share of the area and a log-uniform width over height, or a central one if none fits."""
    height, width = picture
    for for_area, for_ratio in zip(draws[2::2], draws[3::2]):
        area = height * width * (scale[0] + for_area * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** for_ratio
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return Box(int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w)
    h, w = min(height, max(1, round(width / ratio[0]))), min(width, max(1, round(height * ratio[1])))
    return Box((height - h) // 2, (width - w) // 2, h, w)


class TrainingCrop(NamedTuple):
    """A random resized crop, flips and a quarter turn. The same ones apply to a whole clip."""

    scale: tuple[float, float] = (0.2, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    hflip: float = 0.5
    clips: Clips = Clips()
    vflip: float = 0.0
    rot90: float = 0.0

    def __call__(self, item: Picture | Video, shape: Shape, draws: Sequence[float], clip: int = 0) -> np.ndarray:
        """`[(T,) H, W, C]`, from CROP_DRAWS uniform numbers."""
        turned = draws[-1] < self.rot90
        size = (shape.width, shape.height) if turned else (shape.height, shape.width)
        aspect = size[1] / size[0]
        ratio = self.ratio[0] * aspect, self.ratio[1] * aspect
        box = random_box((item.height, item.width), self.scale, ratio, draws[2:-2])
        if shape.frames:
            video = cast(Video, item)
            pixels = video.crop(self.clips.frames(video, shape.frames, clip, draws[1]), box, size)
        else:
            pixels = cast(Picture, item).crop(box, size)
        if draws[0] < self.hflip:
            pixels = mirror(pixels)
        if draws[-2] < self.vflip:
            pixels = np.flip(pixels, -3).copy()
        return np.rot90(pixels, axes=(-3, -2)).copy() if turned else pixels


def evaluation_crop(item: Picture | Video, shape: Shape, clips: Clips | None = None, clip: int = 0) -> np.ndarray:
    """Resize so that the picture covers `evaluation_resize`, and take the centre, as torchvision would."""
    cover = evaluation_resize((shape.height, shape.width))
    height = min(item.height, _MAX_SPARE * math.ceil(item.width * cover[0] / cover[1]))
    width = min(item.width, _MAX_SPARE * math.ceil(item.height * cover[1] / cover[0]))
    box = Box((item.height - height) // 2, (item.width - width) // 2, height, width)
    size = max(cover[0], cover[1] * height // width), max(cover[1], cover[0] * width // height)
    if shape.frames:
        video = cast(Video, item)
        pixels = video.crop((clips or Clips()).frames(video, shape.frames, clip, 0.5), box, size)
    else:
        pixels = cast(Picture, item).crop(box, size, exact=True)
    top, left = round((size[0] - shape.height) / 2), round((size[1] - shape.width) / 2)
    return pixels[..., top : top + shape.height, left : left + shape.width, :]
