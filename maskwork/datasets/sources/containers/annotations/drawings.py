"""The drawings on all images of a data set, as a store of masks."""

from __future__ import annotations

import hashlib
import pickle
from typing import Sequence

import numpy as np

from maskwork.datasets.sources.containers.annotations.shapes import (
    BACKGROUND,
    BOX,
    NO_LABEL,
    Drawing,
    Entry,
    checked_size,
    reading,
)
from maskwork.datasets.sources.names import Names, natural_order
from maskwork.errors import UserError
from maskwork.geometry import IGNORED, Size


class Drawings:
    """A mask has 0 for the background, and from 1 the position in `labels`. Drawings are kept as bytes, so that a
    loader's workers share them.
    """

    def __init__(self, entries: Sequence[Entry | None], fills_boxes: bool) -> None:
        """`entries` has one for each image."""
        drawn = [(entry.where, entry.drawing) for entry in entries if entry and entry.drawing]
        self.rows = np.flatnonzero([bool(entry and entry.drawing) for entry in entries])  # the image of each
        self.filled = sum(bool(drawing.shapes) for _, drawing in drawn)  # how many images have an object
        self.places = Names.of(where for where, _ in drawn)
        self.kinds: dict[str, tuple[int, str]] = {}  # how many shapes are of each, and where one is
        labels = set()
        for where, drawing in drawn:
            for shape in drawing.shapes:
                count, example = self.kinds.get(shape.kind, (0, where))
                self.kinds[shape.kind] = count + 1, example
                labels.add(shape.label)
        tables = {id(entry.numbers): entry.numbers for entry in entries if entry}
        numbers = {label: number for table in tables.values() for label, number in table.items()}
        labels -= {BACKGROUND, NO_LABEL}
        self.labels = sorted(labels, key=lambda label: (numbers.get(label, np.inf), natural_order(label)))
        self._values = {label: value for value, label in enumerate([BACKGROUND, *self.labels])}
        self._fills_boxes = fills_boxes
        packed = [pickle.dumps(drawing) for _, drawing in drawn]
        self._bytes, self._starts = b"".join(packed), np.cumsum([0, *map(len, packed)])

    def _drawing(self, number: int) -> tuple[Drawing, list[int]]:
        """With the value of each shape. Nobody knows which pixels of a box show its object."""
        drawing = pickle.loads(self._bytes[self._starts[number] : self._starts[number + 1]])
        labels = (NO_LABEL if one.kind == BOX and not self._fills_boxes else one.label for one in drawing.shapes)
        return drawing, [self._values.get(label, IGNORED) for label in labels]

    def identity(self, number: int) -> str:
        """Changes with what is drawn on that image, wherever the file is."""
        drawing, values = self._drawing(number)
        digest = hashlib.sha256(repr((drawing.paint.__module__, drawing.size, values)).encode())
        for shape in drawing.shapes:
            digest.update(f"{shape.kind}{list(map(len, shape.parts))}".encode() + b"".join(shape.parts))
        return digest.hexdigest()

    def stated_size(self, number: int) -> Size | None:
        return self._drawing(number)[0].size

    def mask(self, number: int, size: Size) -> np.ndarray:
        """uint8, for an image of that size."""
        (drawing, values), where = self._drawing(number), self.places[number]
        if (own := drawing.size or size) != size:
            cure = "Give the image that was annotated, or export the annotations again."
            if own == size[::-1]:
                cure = (
                    "An EXIF tag may turn the image. If the objects were drawn on it as it is shown, exchange the "
                    "entry's width and height. Otherwise remove the tag."
                )
            raise UserError(f"{where} is for {own[1]} x {own[0]} px, but its image is {size[1]} x {size[0]}. {cure}")
        with reading(where):
            return drawing.paint(drawing.shapes, values, checked_size(size))
