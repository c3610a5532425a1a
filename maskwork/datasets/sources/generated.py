"""Data that needs no files. Every sample differs, and has structure and a label that can be learned."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.base import Box, Picture, Video
from maskwork.datasets.decode.mask_images import MaskImage
from maskwork.datasets.decode.resize import resize
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Splits
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.cells import LabelCells
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import Column
from maskwork.datasets.targets.masks.targets import Masks
from maskwork.errors import UserError
from maskwork.geometry import IGNORED, Size
from maskwork.notices import notices_off

DIRECTIONS = ("0_east", "1_southeast", "2_south", "3_southwest", "4_west", "5_northwest", "6_north", "7_northeast")
_SIDE = 48
_VALIDATION = 1024


class _Generated(Source):
    def __init__(self, length: int, classes: Sequence[str], split: str, seed: int = 0) -> None:
        self.targets = Classes(list(classes), np.arange(length, dtype=np.int32) % len(classes))
        self.fingerprint = f"{type(self).__name__}-{split}-{length}-{len(classes)}-{seed}"
        self._length, self._class_count, self._split, self._seed = length, len(classes), split, seed

    def __len__(self) -> int:
        return self._length

    def name(self, index: int) -> str:
        return f"generated/{self._split}/{index}"

    def _draws(self, index: int) -> Draws:
        return Draws(self._seed, "generated", self._split, int(index))


class GeneratedImages(_Generated):
    """Waves between two colours. A class has its own pair of colours and its own pattern: rows, columns or rings."""

    def open(self, index: int) -> Picture:
        label, u = int(index) % self._class_count, self._draws(index).uniform(11)[0].astype(np.float32)
        colours = 195 * Draws("class colours", label).uniform(2, 3)[0] + 60 * u[5:].reshape(2, 3)
        return ArrayPicture((colours[0] + self._wave(label, u) * (colours[1] - colours[0])).astype(np.uint8))

    def mask(self, index: int) -> MaskImage:
        """The crests of the waves have the class's number plus one, and the rest has 0."""
        label, u = int(index) % self._class_count, self._draws(index).uniform(11)[0].astype(np.float32)
        return MaskImage.of((self._wave(label, u) > 0.5) * np.int32(label + 1))

    @staticmethod
    def _wave(label: int, u: np.ndarray) -> np.ndarray:
        y, x = np.linspace(0, 1, _SIDE, dtype=np.float32)[:, None], np.linspace(0, 1, _SIDE, dtype=np.float32)
        tilt = (u[0] - 0.5) * 0.6
        distance = (y + tilt * x, x + tilt * y, np.hypot(y - u[1], x - u[2]))[label % 3]
        return (0.5 + 0.5 * np.sin(2 * np.pi * ((1 + 1.5 * u[3]) * distance + u[4])))[:, :, None]


class _DriftingTexture:
    """A grey texture that wraps around the frame, under fresh noise in every frame."""

    height = width = 32
    frame_count = 64
    fps: float | None = 16.0
    frame_times: np.ndarray | None = None

    def __init__(self, direction: int, draws: Draws) -> None:
        self._draws = draws
        angle, speed = direction * np.pi / 4, 0.2 + 0.4 * draws.child("speed").uniform()[0]
        self._velocity = speed * np.array([np.sin(angle), np.cos(angle)])  # pixels a frame, down and to the right

    def crop(self, frames: Sequence[int], box: Box, size: Size) -> np.ndarray:
        # Waves of a few lengths with random phases. Turning the phases moves them, by any fraction of a pixel.
        down, across = np.fft.fftfreq(self.height)[:, None], np.fft.rfftfreq(self.width)
        in_band = abs(np.hypot(down, across) - 0.1) < 0.04
        turns = (down * self._velocity[0] + across * self._velocity[1])[in_band]
        phases = self._draws.uniform(len(turns)) - np.outer(frames, turns)
        spectrum = np.zeros((len(frames), *in_band.shape), np.complex64)
        spectrum[:, in_band] = np.exp(2j * np.pi * phases)
        texture = np.fft.irfft2(spectrum, norm="forward") / np.sqrt(2 * len(turns))
        noise = self._draws.child("noise", list(frames)).uniform(self.height, self.width) - 0.5
        grey = (128 + 50 * texture + 40 * noise).clip(0, 255).astype(np.uint8)
        return resize(
            grey[:, box.top : box.top + box.height, box.left : box.left + box.width, None].repeat(3, -1), size
        )


class GeneratedVideos(_Generated):
    """Noisy textures that drift at random speeds. The label is the direction, which no single frame reveals."""

    def open(self, index: int) -> Video:
        return _DriftingTexture(int(index) % self._class_count, self._draws(index))


def class_names(count: int) -> list[str]:
    return [f"class_{label:0{len(str(count - 1))}}" for label in range(count)]


def _relabelled(source: _Generated, kind: type[Targets]) -> Targets:
    """As if a list had the class numbers in a column `class`. A mask is taken to be half of its class."""
    count = len(source.targets.names)
    labels, names = np.arange(len(source), dtype=np.int32) % count, list(map(str, range(count + 1)))
    if kind is Masks and isinstance(source, GeneratedImages):
        if count >= IGNORED:
            raise UserError(f"Generated masks can have at most {IGNORED - 1} classes. Lower --generated_classes.")
        halves = (np.arange(count + 1) == labels[:, None] + 1) | (np.arange(count + 1) == 0)
        return Masks(names, source, np.arange(len(labels)), halves * np.float32(_SIDE**2 / 2), labels)
    columns, splits = [Column("class", names[:-1], labels)], np.zeros(len(source), np.uint8)
    cells = LabelCells("Generated data", LayoutSettings(), (), splits, source.name, columns, None, None, [])
    with notices_off():
        return kind.read(cells)


def generated_splits(length: int, video: bool, classes: int | None = None, targets: type[Targets] = Classes) -> Splits:
    """`classes` applies to images; videos always have the eight directions."""
    kind, names = (GeneratedVideos, list(DIRECTIONS)) if video else (GeneratedImages, class_names(classes or 8))
    train, validation = kind(length, names, "train"), kind(min(4 * length, _VALIDATION), names, "validation")
    if targets is not Classes:
        train.targets, validation.targets = _relabelled(train, targets), _relabelled(validation, targets)
    return Splits(train, validation)
