"""LabelMe: a JSON file for each image. Its shapes are drawn as LabelMe draws them: by Pillow, the later on top."""

from __future__ import annotations

import base64
import io
import math
import os
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from PIL import Image, ImageDraw

from maskwork.datasets.decode.base import Picture, failing_as
from maskwork.datasets.decode.pillow import opened_image
from maskwork.datasets.sources.containers.annotations.files import Files
from maskwork.datasets.sources.containers.annotations.shapes import (
    Drawing,
    Entry,
    Shape,
    label_of,
    of_points,
    points_in,
    reading,
    stated_size,
)
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.files import read_json
from maskwork.geometry import Size

RECTANGLE = "rectangle"
ORDER = "maskwork_classes"  # a key that `predict` adds and LabelMe keeps, so that a model's head still fits
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_FEWEST_POINTS = {  # `rotation` is X-AnyLabeling's
    **dict.fromkeys(["polygon", "oriented_rectangle", "rotation"], 3),
    **dict.fromkeys([RECTANGLE, "circle", "mask", "line", "linestrip"], 2),
    "point": 1,
}


class WithEmbedded(LooseFiles):
    """A LabelMe file stands for the image in it, if that has no file of its own."""

    def read(self, row: int, path: str, most: int | None = None) -> bytes:
        if not is_json(path):
            return super().read(row, path, most)
        with failing_as(path):
            return base64.b64decode(read_json(Path(path), MAX_BYTES)["imageData"])

    def open(self, row: int, path: str) -> Picture:
        from maskwork.datasets.decode.images import decode_picture, open_picture  # which import torch

        return decode_picture(self.read(row, path), path) if is_json(path) else open_picture(path)

    def size(self, row: int, path: str) -> int:
        return len(self.read(row, path)) if is_json(path) else super().size(row, path)


def is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def is_labelme(record: dict[str, Any]) -> bool:
    return isinstance(record.get("shapes"), list) and ("imagePath" in record or "imageData" in record)


def read_labelme(record: dict[str, Any], file: str, files: Files, beside: Sequence[str]) -> Entry:
    """`beside` has the images that share the file's stem. Renaming both leaves `imagePath` as it was."""
    shapes, name = [], str(record.get("imagePath") or "")
    for number, shape in enumerate(record["shapes"], 1):
        with reading(f"{file}, shape {number}"):
            shapes.append(_shape(shape))
    with reading(file):
        size = stated_size(record.get("imageHeight"), record.get("imageWidth"))
        numbers = {str(label): number for number, label in enumerate(record.get(ORDER, ()))}
    image = beside[0] if len(beside) == 1 else files.images_named([name], file)[0]
    if record.get("imageData") and not (beside or files.are_zipped):
        own = image and f"{os.path.splitext(image)[0]}.json"
        image = file if not own or files.exists(own) else image
    return Entry(file, file, image or name, bool(image), Drawing(_paint, shapes, size), None, numbers)


def _shape(record: dict[str, Any]) -> Shape:
    kind = record.get("shape_type") or "polygon"
    if kind not in _FEWEST_POINTS:
        raise ValueError(f"the shape_type {kind!r} is not read")
    if np.ndim(points := record["points"]) != 2 or len(points[0]) != 2 or len(points) < _FEWEST_POINTS[kind]:
        raise ValueError(f"a {kind} needs at least {_FEWEST_POINTS[kind]} points, each with x and y")
    shape = of_points(label_of(record["label"]), kind, [points])
    return shape._replace(parts=(*shape.parts, base64.b64decode(record["mask"]))) if kind == "mask" else shape


def _paint(shapes: Sequence[Shape], values: Sequence[int], size: Size) -> np.ndarray:
    canvas = Image.new("L", size[::-1])
    draw = ImageDraw.Draw(canvas)
    for shape, value in zip(shapes, values):
        points = points_in(shape.parts[0])
        x, y = points[0].tolist()
        if shape.kind in ("circle", "point"):
            radius = math.dist(points[0], points[1]) if shape.kind == "circle" else _POINT_RADIUS
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), value, value)
        elif shape.kind == RECTANGLE:
            draw.rectangle([*points.min(0).tolist(), *points.max(0).tolist()], value, value)
        elif shape.kind in ("line", "linestrip"):
            draw.line(points.ravel().tolist(), value, _LINE_WIDTH)
        elif shape.kind == "mask":
            with opened_image(io.BytesIO(shape.parts[1]), f"the mask of a shape called {shape.label!r}") as image:
                canvas.paste(value, (int(x), int(y)), Image.fromarray(np.asarray(image) > 0))
        else:
            draw.polygon(points.ravel().tolist(), value, value)
    return np.asarray(canvas)
