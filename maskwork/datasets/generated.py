"""Data that needs no files. Every sample differs, and has structure and a label that can be learned."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.datasets.images import ArrayPicture
from maskwork.datasets.resize import resize
from maskwork.datasets.source import Box, Picture, Size, Source, Splits, Video

DIRECTIONS = ("0_east", "1_southeast", "2_south", "3_southwest", "4_west", "5_northwest", "6_north", "7_northeast")
_SIDE = 48
_VALIDATION = 1024


class _Generated(Source):
    def __init__(self, length: int, classes: Sequence[str], split: str, seed: int = 0) -> None:
        self.classes = list(classes)
        self.labels = np.arange(length, dtype=np.int32) % len(classes)
        self.fingerprint = f"{type(self).__name__}-{split}-{length}-{len(classes)}-{seed}"
        self._split, self._seed = split, seed

    def name(self, index: int) -> str:
        return f"generated/{self._split}/{index}"

    def _draws(self, index: int) -> Draws:
        return Draws(self._seed, "generated", self._split, int(index))


class GeneratedImages(_Generated):
    """Waves between two colours. A class has its own pair of colours and its own pattern: rows, columns or rings."""

    def open(self, index: int) -> Picture:
        label, u = int(self.labels[index]), self._draws(index).uniform(11)[0].astype(np.float32)
        y, x = np.linspace(0, 1, _SIDE, dtype=np.float32)[:, None], np.linspace(0, 1, _SIDE, dtype=np.float32)
        tilt = (u[0] - 0.5) * 0.6
        distance = (y + tilt * x, x + tilt * y, np.hypot(y - u[1], x - u[2]))[label % 3]
        wave = 0.5 + 0.5 * np.sin(2 * np.pi * ((1 + 1.5 * u[3]) * distance + u[4]))
        colours = 195 * Draws("class colours", label).uniform(2, 3)[0] + 60 * u[5:].reshape(2, 3)
        return ArrayPicture((colours[0] + wave[:, :, None] * (colours[1] - colours[0])).astype(np.uint8))


class _DriftingTexture:
    height = width = _SIDE
    frame_count = 64
    fps: float | None = 16.0

    def __init__(self, direction: int, draws: Draws) -> None:
        self._draws = draws
        angle, speed = direction * np.pi / 4, 0.25 + 0.75 * draws.child("speed").uniform()[0]
        self._velocity = speed * np.array([np.sin(angle), np.cos(angle)])  # pixels a frame, down and to the right

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        # The window passes the middle of a larger texture half-way through, so no frame tells the direction.
        side = _SIDE + self.frame_count + 2
        texture = resize(_random_bytes(self._draws, side // 6, side // 6, 3)[0], (side, side))
        corners = np.rint((side - _SIDE) / 2 - np.outer(np.array(frames) - self.frame_count / 2, self._velocity))
        clip = np.stack([texture[y : y + _SIDE, x : x + _SIDE] for y, x in corners.astype(int)])
        noise = _random_bytes(self._draws.child("noise", list(frames)), _SIDE, _SIDE, 3)
        clip = clip - (clip >> 2) + (noise >> 2)
        return resize(clip[:, box.top : box.top + box.height, box.left : box.left + box.width], size)


def _random_bytes(draws: Draws, *shape: int) -> np.ndarray:
    count = int(np.prod(shape))
    return draws.bits(-(-count // 8)).view(np.uint8)[:, :count].reshape(-1, *shape)


class GeneratedVideos(_Generated):
    """Noisy textures that drift at random speeds. The label is the direction, which no single frame reveals."""

    def open(self, index: int) -> Video:
        return _DriftingTexture(int(self.labels[index]), self._draws(index))


def class_names(count: int) -> list[str]:
    return [f"class_{label:0{len(str(count - 1))}}" for label in range(count)]


def generated_splits(length: int, video: bool, classes: int | None = None) -> Splits:
    """`classes` applies to images; videos always have the eight directions."""
    kind, names = (GeneratedVideos, list(DIRECTIONS)) if video else (GeneratedImages, class_names(classes or 8))
    return Splits(kind(length, names, "train"), kind(min(4 * length, _VALIDATION), names, "validation"))
