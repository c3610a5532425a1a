"""A mask as polygons which, drawn one over the other as LabelMe draws them, give every pixel back."""

from __future__ import annotations

from typing import Iterator

import numpy as np
from PIL import Image, ImageDraw


def outlines(classes: np.ndarray, background: int | None) -> Iterator[tuple[int, list[list[int]]]]:
    """The class of each connected region of `classes`, and x and y of the pixels at its outline's corners.

    A region comes before those inside it, so a hole is one more polygon, of the `background` or of another class.
    """
    canvas = Image.new("I", classes.shape[::-1], -1 if background is None else background)
    draw, padded = ImageDraw.Draw(canvas), np.pad(classes.astype(np.int16), 1, constant_values=-1)
    may_be_first = np.ones(classes.shape, bool)
    may_be_first[1:] &= classes[1:] != classes[:-1]
    may_be_first[:, 1:] &= classes[:, 1:] != classes[:, :-1]
    cells, width = padded.ravel().data, padded.shape[1]
    for y, x in np.argwhere(may_be_first).tolist():
        if canvas.getpixel((x, y)) != (number := int(classes[y, x])):
            rows, columns = np.divmod(_around(cells, width, (y + 1) * width + x + 1), width)
            points = np.stack([columns, rows], 1) - 1
            draw.polygon(points.ravel().tolist(), number, number)
            yield number, points.tolist()


def _around(cells: memoryview, width: int, first: int) -> np.ndarray:
    """Clockwise from the top edge of a region's first pixel, along the edges of its pixels. At least three places."""
    steps, own = (1, width, -1, -width), cells[first]
    places, place, heading = [first], first, 0
    while True:
        ahead, left = place + steps[heading], steps[heading - 1]
        if cells[ahead] != own:
            heading = (heading + 1) % 4
        else:
            place, heading = (ahead + left, (heading - 1) % 4) if cells[ahead + left] == own else (ahead, heading)
            places.append(place)
        if place == first and heading == 0:
            break
    moves = np.diff(places)
    turns = [at for at, turn in zip(places, (moves != np.roll(moves, 1)).tolist()) if turn] or [first]
    return np.resize(turns, max(3, len(turns)))
