"""Predicted masks as COCO or LabelMe, to be corrected in another tool. Read again, they give the same pixels."""

from __future__ import annotations

import base64
import collections
import json
import logging
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from maskwork.datasets.sources.base import Source, Subset
from maskwork.datasets.sources.containers.annotations.files import is_image
from maskwork.datasets.sources.containers.annotations.labelme import ORDER
from maskwork.datasets.sources.containers.annotations.shapes import BACKGROUND, MAX_POINTS, NO_LABEL, checked_size
from maskwork.datasets.targets.masks.codes import are_values
from maskwork.datasets.targets.masks.outlines import outlines
from maskwork.errors import UserError
from maskwork.files import atomic_path, output_file, write_text
from maskwork.geometry import Size
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_LABELME = "5.5.0"  # the release whose files ours are like


class AnnotationOutput(ABC):
    """Its `source` has the images that need annotations."""

    def __init__(self, path: Path, source: Source, names: Sequence[str]) -> None:
        self._path, self.source = path, source
        self._labels, background = [*names, NO_LABEL], "0" if are_values(names) else BACKGROUND
        self._background = names.index(background) if background in names else None
        self._images = [os.path.abspath(source.name(index)) for index in range(len(source))]
        base = os.path.commonpath(list(map(os.path.dirname, self._images)))
        self._names = [os.path.relpath(image, base) for image in self._images]

    @property
    def rest(self) -> Source:
        """As in a `MaskFolder`."""
        return self.source

    def add(self, number: int, bands: Iterator[np.ndarray], size: Size) -> None:
        """A pixel without data has the number after the last class."""
        try:
            checked_size(size)
        except ValueError as error:
            raise UserError(f"{self.source.name(number)}: {error}. Give a folder as --output, for masks.") from None
        self._add(number, np.concatenate(list(bands)).astype(np.uint8, copy=False))

    @abstractmethod
    def _add(self, number: int, classes: np.ndarray) -> None: ...

    def finish(self, answers: Iterator[Any]) -> None:
        """`answers` adds each image as it is taken."""
        collections.deque(answers, maxlen=0)


class CocoFile(AnnotationOutput):
    """A class of an image is one object, in plain run lengths, as CVAT keeps what is painted with its brush."""

    def __init__(self, path: Path, source: Source, names: Sequence[str]) -> None:
        if os.path.lexists(output_file(path, ".json")):
            raise UserError(f"{path} exists already, and would be overwritten. Give another --output.")
        super().__init__(path, source, names)
        self._ids = {at: at + (self._background is None or at < self._background) for at in range(len(self._labels))}
        self._entries: dict[str, str] = {}  # by image. All are kept as JSON, which takes far less room
        self._objects: list[str] = []
        self._has_gaps = False

    def _add(self, number: int, classes: np.ndarray) -> None:
        (height, width), image = classes.shape, self._images[number]
        if image in self._entries:
            return
        path, own = os.path.relpath(image, os.path.abspath(self._path.parent)), len(self._entries) + 1
        entry = {"id": own, "file_name": self._names[number], "path": path, "width": width, "height": height}
        self._entries[image] = json.dumps(entry)
        for at in set(np.flatnonzero(np.bincount(classes.ravel())).tolist()) - {self._background}:
            inside = classes == at
            edges = np.flatnonzero(np.diff(inside.ravel("F"), prepend=False))
            (left, right), (top, bottom) = (np.flatnonzero(inside.any(axis))[[0, -1]].tolist() for axis in (0, 1))
            record = {"id": len(self._objects) + 1, "image_id": own, "category_id": self._ids[at], "iscrowd": 1}
            outline = {"size": [height, width], "counts": np.diff(edges, prepend=0, append=inside.size).tolist()}
            extent = {"area": int(inside.sum()), "bbox": [left, top, right + 1 - left, bottom + 1 - top]}
            self._objects.append(json.dumps({**record, **extent, "segmentation": outline}, separators=(",", ":")))
            self._has_gaps |= self._labels[at] == NO_LABEL

    def finish(self, answers: Iterator[Any]) -> None:
        super().finish(answers)
        labels = enumerate(self._labels if self._has_gaps else self._labels[:-1])
        categories = [
            json.dumps({"id": self._ids[at], "name": name, "supercategory": ""})
            for at, name in labels
            if at != self._background
        ]
        lists = {"categories": categories, "images": self._entries.values(), "annotations": self._objects}
        texts = (f'"{key}": [\n' + ",\n".join(lines) + "\n]" for key, lines in lists.items())
        write_text(self._path, '{"info": {}, "licenses": [],\n' + ",\n".join(texts) + "}\n")


class LabelMeFolder(AnnotationOutput):
    """LabelMe opens the images of a folder, so each is copied beside its file. An image that has a file keeps it."""

    def __init__(self, path: Path, source: Source, names: Sequence[str]) -> None:
        if path.suffix.lower() in (".csv", ".json") or (path.exists() and not path.is_dir()):
            raise UserError(f"LabelMe has a file for each image, so output must be a folder, and not {path}.")
        super().__init__(path, source, names)
        if os.path.commonpath([here := os.path.abspath(path), *self._images]) == here:
            self._names = [os.path.relpath(image, here) for image in self._images]
        stems = collections.Counter(os.path.splitext(name)[0].casefold() for name in set(self._names))
        self._files = [
            path / f"{name if stems[stem.casefold()] > 1 else stem}.json"
            for name, (stem, _) in zip(self._names, map(os.path.splitext, self._names))
        ]
        self._rest = np.flatnonzero([not os.path.lexists(file) for file in self._files])
        if not len(self._rest):
            raise UserError(f"{path} has annotations for all these images. Give another folder as --output.")
        if kept := len(source) - len(self._rest):
            log.warning("Not predicted, since %s has their annotations: %s.", path, pluralise(kept, "image"))
        self.source = Subset(source, self._rest)

    def _add(self, number: int, classes: np.ndarray) -> None:
        index = int(self._rest[number])
        image, encoded = self._path / self._names[index], self.source.encoded(number)
        if not encoded:
            raise UserError(f"{self.source.name(number)} is no image file, which LabelMe needs. Save it as one.")
        shapes: list[dict[str, Any]] = []
        for at, points in outlines(classes, self._background):
            if len(points) > MAX_POINTS:
                raise UserError(f"A region of {image.name} has over {MAX_POINTS:,} corners. Write COCO instead.")
            label = "_background_" if at == self._background else self._labels[at]
            shapes.append({"label": label, "points": points, "group_id": None, "shape_type": "polygon", "flags": {}})
        if is_image(image.name) and not os.path.lexists(image):
            with atomic_path(image) as partial:
                partial.write_bytes(encoded)
        elif is_image(image.name) and image.read_bytes() != encoded:
            raise UserError(f"{image} exists already, and is another image. Give another folder as --output.")
        record = {"version": _LABELME, "flags": {}, "shapes": shapes, "imagePath": image.name}
        inside = None if is_image(image.name) else base64.b64encode(encoded).decode()
        size = dict(zip(("imageHeight", "imageWidth"), classes.shape))
        write_text(
            self._files[index], json.dumps({**record, "imageData": inside, **size, ORDER: self._labels[:-1]}) + "\n"
        )


def annotation_output(output: str | Path | None, format: str | None, is_dense: bool) -> type[AnnotationOutput] | None:
    """None for any other output."""
    if format is None:
        return CocoFile if is_dense and Path(output or "").suffix.lower() == ".json" else None
    if format not in ("coco", "labelme"):
        raise UserError(f"format cannot be {format!r}: it is coco or labelme.")
    if not is_dense or output is None:
        raise UserError(f"--format {format} needs a model of masks, and --output.")
    return CocoFile if format == "coco" else LabelMeFolder
