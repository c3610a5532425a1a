"""COCO's instances: polygons, which pycocotools fills, and run lengths, plain or compressed.

The format has no rule for overlaps, and tools save objects in any order, so the smaller lies on top. A crowd has its
class, since CVAT marks every brushed mask as one.
"""

from __future__ import annotations

import os
import re
from typing import Any, Iterator, Sequence

import numpy as np

from maskwork.datasets.sources.containers.annotations.files import Files
from maskwork.datasets.sources.containers.annotations.shapes import (
    BOX,
    Drawing,
    Entry,
    Shape,
    corners,
    label_of,
    of_points,
    of_runs,
    paint_runs,
    reading,
    stated_size,
)
from maskwork.datasets.sources.split_names import named_split
from maskwork.geometry import Size

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")


def without_other_tasks(paths: Sequence[str]) -> list[str]:
    """Beside `instances_train2017.json` lie files such as `person_keypoints_train2017.json`, for the same images."""
    parts = list(map(os.path.split, paths))
    folders = {folder for folder, name in parts if name.startswith("instances_")}
    return [path for path, (folder, name) in zip(paths, parts) if not (folder in folders and _OTHER_TASKS.match(name))]


def is_coco(record: dict[str, Any]) -> bool:
    return isinstance(record.get("images"), list) and ("annotations" in record or "categories" in record)


def read_coco(record: dict[str, Any], file: str, files: Files) -> Iterator[Entry]:
    """An image without annotations shows only the background, unless no image has any."""
    with reading(f"{file}, in its lists of images and categories"):
        images = {str(image["id"]): image for image in record["images"]}
        if len(images) < len(record["images"]):
            raise ValueError("two images have the same id")
        names = [str(image["file_name"]) for image in images.values()]
        categories = {str(one["id"]): one for one in record.get("categories") or ()}
        annotations = [one for one in record.get("annotations") or () if {"segmentation", "bbox"} & one.keys()]
    sizes: dict[str, Size | None] = {}
    for (key, image), name in zip(images.items(), names):
        with reading(f"{file}, image {key} ({name})"):
            sizes[key] = stated_size(image.get("height"), image.get("width"))
    shapes: dict[str, list[Shape]] = {key: [] for key in images}
    numbers: dict[str, int] = {}
    for at, one in enumerate(annotations):
        with reading(f"{file}, annotation {one.get('id', at)}"):
            key, category = str(one["image_id"]), categories.get(str(one["category_id"]))
            if key not in images or category is None:
                kind = "category" if key in images else "image"
                raise ValueError(f"the file has no {kind} with the id {one[f'{kind}_id']}")
            shape, sizes[key] = _shape(label_of(category["name"]), one, sizes[key])
            shapes[key].append(shape)
            if isinstance(category["id"], int):
                numbers[shape.label] = category["id"]
    in_name = named_split(os.path.basename(file))
    split = files.split_of(file) if files.split_of(file) is not None else in_name and in_name.split
    for key, name, path in zip(images, names, _paths(list(images.values()), names, file, files)):
        drawing = Drawing(_paint, shapes[key], sizes[key]) if annotations else None
        yield Entry(file, f"{file}, image {key} ({name})", path or name, bool(path), drawing, split, numbers)


def _paths(images: list[dict[str, Any]], names: list[str], file: str, files: Files) -> Sequence[str | None]:
    """`predict` and some tools add each image's `path`."""
    paths = [os.path.abspath(os.path.join(os.path.dirname(file), str(image.get("path")))) for image in images]
    return (
        paths if all(map(files.exists, paths)) and not files.how.layout.image_root else files.images_named(names, file)
    )


def _shape(label: str, annotation: dict[str, Any], size: Size | None) -> tuple[Shape, Size | None]:
    """Also gives the image's size, which run lengths state too."""
    outline = annotation.pop("segmentation", None)  # so that a large file is not held twice
    if not (outline and any(outline)):
        return of_points(label, BOX, [corners(*map(float, annotation["bbox"]))]), size
    if isinstance(outline, list):
        parts = [outline] if all(np.size(part) <= 2 for part in outline) else outline  # of numbers, or of points
        return of_points(label, "polygon", [part for part in parts if np.size(part) > 4]), size
    own, counts = stated_size(*outline["size"]), outline["counts"]
    counts = _expanded(counts.encode()) if isinstance(counts, str) else np.array(counts, np.int64)
    if own is None or own != (size or own):
        raise ValueError(f"its run lengths have the size {outline['size']}, and their image has another")
    if not 0 <= counts.min() <= counts.max() <= own[0] * own[1] == counts.sum():
        raise ValueError("its run lengths do not add up to the pixels of their image")
    return of_runs(label, _edges(counts)), own


def _expanded(text: bytes) -> np.ndarray:
    """A character has 5 bits of a signed number, and one that says that more follow. From the fourth on, a number is
    the difference to the last but one. pycocotools only expands to whole masks, and trusts the text.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its compressed run lengths are damaged")
    ends = np.flatnonzero(codes < 32) + 1
    starts = np.append(0, ends[:-1])
    counts = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(ends - starts)), starts)
    counts -= (codes[ends - 1] >> 4) << 5 * (ends - starts)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _edges(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum()[: len(counts) // 2 * 2]


def _paint(shapes: Sequence[Shape], values: Sequence[int], size: Size) -> np.ndarray:
    from pycocotools.mask import frPyObjects

    def edges(shape: Shape) -> np.ndarray:
        if shape.kind == "runs" or not shape.parts:
            return np.frombuffer(b"".join(shape.parts), np.int64)
        filled = frPyObjects([np.frombuffer(part) for part in shape.parts], *size)
        return np.concatenate([_edges(_expanded(part["counts"])) for part in filled])

    return paint_runs(list(map(edges, shapes)), values, size)
