"""LabelMe: a JSON file for each image. Its shapes are drawn as LabelMe draws them: by Pillow, the later on top."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import os
from pathlib import Path
from typing import IO, Any, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from maskwork.datasets.decode.base import BadFile, Picture, failing_as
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
_THUMBNAIL, _MOST_NOISE = (16, 16), 8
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


class LabelMeFiles:
    """Reads them, and finds each one's image. Renaming or moving both leaves `imagePath` as it was."""

    def __init__(self, files: Files, images: Sequence[str]) -> None:
        self._files = files
        self._by_stem: dict[str, list[str]] = {}
        for image in images:
            self._by_stem.setdefault(os.path.splitext(image)[0], []).append(image)
        self._with_images = set(map(os.path.dirname, images))
        self._are_alike: dict[tuple[str, str], bool] = {}  # by the folders of a file and of its image

    def read(self, record: dict[str, Any], file: str) -> Entry:
        shapes, name = [], str(record.get("imagePath") or "")
        for number, shape in enumerate(record["shapes"], 1):
            with reading(f"{file}, shape {number}"):
                shapes.append(_shape(shape))
        with reading(file):
            size = stated_size(record.get("imageHeight"), record.get("imageWidth"))
            numbers = {str(label): number for number, label in enumerate(record.get(ORDER, ()))}
        image = self._image_of(file, name, None if self._files.are_zipped else record.get("imageData"))
        return Entry(file, file, image or name, bool(image), Drawing(_paint, shapes, size), None, numbers)

    def _image_of(self, file: str, name: str, inside: str | None) -> str | None:
        """Another folder may have another image of that name."""
        if len(beside := self._by_stem.get(os.path.splitext(file)[0], [])) == 1:
            return beside[0]
        folder, image = os.path.dirname(file), self._files.images_named([name], file)[0]
        stated = os.path.abspath(os.path.join(folder, os.path.dirname(name.replace("\\", "/"))))
        if image and stated in self._with_images and not self._files.how.layout.image_root:
            image = image if os.path.dirname(image) == stated else None
        if beside or not inside:
            return image
        if not image or self._files.exists(f"{os.path.splitext(image)[0]}.json"):
            return file
        if (folders := (folder, os.path.dirname(image))) not in self._are_alike:
            self._are_alike[folders] = _shows_the_same(image, inside)
        return image if self._are_alike[folders] else file


def _shows_the_same(path: str, inside: str) -> bool:
    """LabelMe encodes its copy anew."""

    def small(file: IO[bytes]) -> np.ndarray:
        with opened_image(file, path) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB").resize(_THUMBNAIL), int)

    with contextlib.suppress(BadFile), failing_as(path), open(path, "rb") as file:
        return bool(abs(small(file) - small(io.BytesIO(base64.b64decode(inside)))).max() <= _MOST_NOISE)
    return False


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
