"""What the model sees of a picture or a video. The view is chosen first, and only then is that part decoded."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence, cast

import numpy as np

from maskwork.datasets.decode.base import Box, Picture, Video
from maskwork.datasets.decode.resize import mirror
from maskwork.datasets.tiles.grid import TileGrid
from maskwork.datasets.transforms.clips import Clips
from maskwork.geometry import Shape, Size, evaluation_resize

_TRIES = 10
# Flip, place in time, top, left; an area and a ratio for each try; then the vertical flip and the turn.
CROP_DRAWS = 6 + 2 * _TRIES
_MAX_SPARE = 4  # evaluation resizes the whole picture, unless it is this many times longer than the crop


class View(NamedTuple):
    """A part of a sample at the model's size. The same view of a picture and of its mask keeps them aligned."""

    box: Box
    size: Size  # that the box is resized to
    window: Box | None = None  # that is then cut out of that
    frames: Sequence[int] = ()  # of a video
    hflip: bool = False
    vflip: bool = False
    turned: bool = False  # by a quarter, after the flips
    exact: bool = False  # whether decoding at a reduced scale is forbidden
    padded: Size | None = None  # to which a tile of a smaller picture is filled up in the end, below and to the right
    margins: tuple[int, int, int, int] | None = None  # above, below, left and right: there the edge's pixels go on

    def of(self, item: Picture | Video, fill: int | None = None) -> np.ndarray:
        """`[(T,) H, W, C]`. Padding is the value `fill`, or else a mirror image."""
        if self.frames:
            pixels = cast(Video, item).crop(self.frames, self.box, self.size)
        else:
            pixels = cast(Picture, item).crop(self.box, self.size, self.exact)
        if self.window:
            top, left, height, width = self.window
            pixels = pixels[..., top : top + height, left : left + width, :]
        if self.hflip:
            pixels = mirror(pixels)
        if self.vflip:
            pixels = np.flip(pixels, -3).copy()
        if self.turned:
            pixels = np.rot90(pixels, axes=(-3, -2)).copy()
        if self.padded and self.padded != pixels.shape[:2]:
            more = [(0, self.padded[0] - pixels.shape[0]), (0, self.padded[1] - pixels.shape[1]), (0, 0)]
            pixels = np.pad(pixels, more, "symmetric") if fill is None else np.pad(pixels, more, constant_values=fill)
        if self.margins:
            more = [*[(0, 0)] * (pixels.ndim - 3), self.margins[:2], self.margins[2:], (0, 0)]
            pixels = np.pad(pixels, more, "edge") if fill is None else np.pad(pixels, more, constant_values=fill)
        return pixels

    def share_of(self, picture: Size) -> float:
        """How much of a picture of that size is in view."""
        cut = self.window.height * self.window.width / math.prod(self.size) if self.window else 1
        return cut * self.box.height * self.box.width / math.prod(picture)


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


def tile_size(size: Size, zoom: float) -> Size:
    """In a picture's own pixels, for an input of that size."""
    return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))


def _share_of_input(box: Box, size: Size, zoom: float) -> Size:
    """All of it, unless the picture is smaller than a tile."""
    tile = tile_size(size, zoom)
    return max(1, round(size[0] * box.height / tile[0])), max(1, round(size[1] * box.width / tile[1]))


class TrainingViews(NamedTuple):
    """A random resized crop or a tile, flips and a quarter turn. The same ones apply to a whole clip."""

    scale: tuple[float, float] = (0.2, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    hflip: float = 0.5
    clips: Clips = Clips()
    vflip: float = 0.0
    rot90: float = 0.0
    whole: bool = False  # whether evaluation stretches the whole picture, so that `ratio` is relative to the picture's
    zoom: float = 0.0  # for tiles: how many of the picture's pixels lie along one of the input
    shrink: float = 0.0  # the most that each side loses, to leave room for a random place in the input

    def choose(self, item: Picture | Video, shape: Shape, draws: Sequence[float], clip: int = 0) -> View:
        """From CROP_DRAWS uniform numbers."""
        turned = draws[-1] < self.rot90
        size = (shape.width, shape.height) if turned else (shape.height, shape.width)
        hflip, vflip = draws[0] < self.hflip, draws[-2] < self.vflip
        if self.zoom:
            h, w = map(min, tile_size(size, self.zoom), (item.height, item.width))
            box = Box(int(draws[2] * (item.height - h + 1)), int(draws[3] * (item.width - w + 1)), h, w)
            size = _share_of_input(box, size, self.zoom)
            return View(box, size, None, (), hflip, vflip, turned, True, (shape.height, shape.width))
        aspect = item.width / item.height if self.whole else size[1] / size[0]
        ratio = self.ratio[0] * aspect, self.ratio[1] * aspect
        box = random_box((item.height, item.width), self.scale, ratio, draws[2:-2])
        frames = self.clips.frames(cast(Video, item), shape.frames, clip, draws[1]) if shape.frames else ()
        if not self.shrink:
            return View(box, size, None, frames, hflip, vflip, turned)
        # The last two tries' draws, on which the box hardly ever depends.
        rows, columns = (int(side * self.shrink * draw) for side, draw in zip(shape[:2], draws[-6:-4]))
        top, left = int(draws[-4] * (rows + 1)), int(draws[-3] * (columns + 1))
        size = (size[0] - columns, size[1] - rows) if turned else (size[0] - rows, size[1] - columns)
        return View(box, size, None, frames, hflip, vflip, turned, margins=(top, rows - top, left, columns - left))


class EvaluationViews(NamedTuple):
    """Tiles; or the `whole` picture, stretched to the shape; or its centre, as torchvision would resize and crop it."""

    shape: Shape
    clips: Clips = Clips()
    whole: bool = False
    zoom: float = 0.0  # as in training

    def grid(self, picture: Size) -> TileGrid:
        return TileGrid(picture, tile_size(self.shape[:2], self.zoom) if self.zoom else picture)

    def choose(self, item: Picture | Video, number: int = 0) -> View:
        """That clip of a video, or that tile."""
        frames = self.shape.frames
        numbers = self.clips.frames(cast(Video, item), frames, number, 0.5) if frames else ()
        return self.for_size((item.height, item.width), number)._replace(frames=numbers)

    def for_size(self, picture: Size, tile: int = 0) -> View:
        wanted = self.shape.height, self.shape.width
        if self.zoom:
            box = self.grid(picture).box(tile)
            return View(box, _share_of_input(box, wanted, self.zoom), exact=True, padded=wanted)
        if self.whole:
            return View(Box(0, 0, *picture), wanted, exact=True)
        cover = evaluation_resize(wanted)
        height = min(picture[0], _MAX_SPARE * math.ceil(picture[1] * cover[0] / cover[1]))
        width = min(picture[1], _MAX_SPARE * math.ceil(picture[0] * cover[1] / cover[0]))
        box = Box((picture[0] - height) // 2, (picture[1] - width) // 2, height, width)
        size = max(cover[0], cover[1] * height // width), max(cover[1], cover[0] * width // height)
        window = Box(round((size[0] - wanted[0]) / 2), round((size[1] - wanted[1]) / 2), *wanted)
        return View(box, size, window, exact=True)
