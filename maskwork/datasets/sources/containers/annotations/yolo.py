"""YOLO's polygons, by the rules of Ultralytics.

The labels of `images/7.jpg` are in `labels/7.txt`, or beside it. An image without that file shows only the background.
A polygon includes its outline, and the smaller of two lies on top.
"""

from __future__ import annotations

import functools
import logging
import os
import re
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import yaml
from PIL import Image, ImageDraw

from maskwork.datasets.sources.containers.annotations.files import Files, endings_of, is_image, is_within
from maskwork.datasets.sources.containers.annotations.shapes import (
    BOX,
    Drawing,
    Entry,
    Shape,
    corners,
    label_of,
    of_points,
    points_in,
    reading,
)
from maskwork.datasets.sources.split_names import TEST, TRAIN, VALIDATION
from maskwork.errors import UserError
from maskwork.geometry import Size

log = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names")
_SPLITS = {"train": TRAIN, "val": VALIDATION, "validation": VALIDATION, "test": TEST}  # the first that has an image
_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.\de]+){4}")
_USUAL_SIDE = 1000
_FAR_OUTSIDE = 1  # of the side. Exports reach a little over the edge


class _Config(NamedTuple):
    file: str = ""
    names: dict[int, str] | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012 - never changed


def read_data_yaml(file: str, files: Files) -> Iterator[Entry]:
    if not (config := _from_yaml(file, files)):
        raise UserError(f"{file} is not the data.yaml of a YOLO data set: it has no `names`.")
    splits, lost = _splits(config, files, may_leave=True)
    if not (splits or lost):
        raise UserError(f"{file} names no images that exist. Correct its `path` and `train`, or give their folder.")
    yield from lost
    yield from _entries(list(splits), splits, files, config)


def read_yolo(images: Sequence[str], files: Files) -> Iterator[Entry]:
    """Nothing, unless the images have such labels."""
    paths = (path for image in images for path in _label_files(image) if files.exists(path))
    first = next((path for path in paths if files.text(path).strip()), None)
    if first and _ROW.match(files.text(first)):
        configs = filter(None, (_config_in(folder, files) for folder in _tops(os.path.dirname(first), files)))
        splits, lost = _splits(next(configs, _Config()), files, may_leave=False)
        yield from lost
        yield from _entries(images, splits, files, None)


def _label_files(image: str) -> list[str]:
    beside = f"{os.path.splitext(image)[0]}.txt"
    return list(dict.fromkeys(["/labels/".join(beside.rsplit("/images/", 1)), beside]))


def _entries(images: Sequence[str], splits: dict[str, int], files: Files, given: _Config | None) -> Iterator[Entry]:
    config_in = functools.lru_cache(None)(lambda folder: _config_in(folder, files))
    labels = {image: next(filter(files.exists, _label_files(image)), None) for image in images}
    folders = {os.path.dirname(image): os.path.dirname(file) for image, file in labels.items() if file}
    configs = {
        own: given or next(filter(None, map(config_in, _tops(own, files))), _Config()) for own in folders.values()
    }
    for image, file in labels.items():
        numbers: dict[str, int] = {}
        shapes = list(_shapes(file, files, configs[os.path.dirname(file)], numbers)) if file else []
        is_empty = os.path.dirname(image) in folders and files.how.layout.missing_masks != "skip"
        drawing = Drawing(_paint, shapes) if file or is_empty else None
        yield Entry(file or "", file or image, image, True, drawing, splits.get(image), numbers)
    for folder, own in folders.items():
        stems = {Path(path).stem for path in files.directly_in(folder) if is_image(path)}
        for file in files.directly_in(own):
            if file.endswith(".txt") and Path(file).stem not in stems and _ROW.match(files.text(file)):
                yield Entry(file, file, os.path.join(folder, f"{Path(file).stem}.*"), False, None)


def _shapes(file: str, files: Files, config: _Config, numbers: dict[str, int]) -> Iterator[Shape]:
    """The number of each label is added to `numbers`."""
    if "kpt_shape" in config.settings:
        raise UserError(f"{config.file} describes boxes with key points, which are no masks. Export polygons.")
    for line, text in enumerate(files.text(file).split("\n"), 1):
        if not text.strip():
            continue
        with reading(f"{file}, line {line}"):
            number, *values = map(float, text.split())
            if number % 1 or number < 0 or (config.names is not None and number not in config.names):
                raise ValueError(f"{config.file or 'YOLO'} has no class {number:g}")
            label = (config.names or {}).get(int(number), f"class_{number:.0f}")
            numbers[label] = int(number)
            if len(values) < 4 or min(values) < -_FAR_OUTSIDE or max(values) > 1 + _FAR_OUTSIDE:
                raise ValueError("a class must be followed by x and y of each point, as shares of the image's sides")
            if is_box := len(values) < 6:  # whose fifth value is a confidence
                x, y, width, height = values[:4]
                values = corners(x - width / 2, y - height / 2, width, height)
            shape = of_points(label, BOX if is_box else "polygon", [values], _USUAL_SIDE)
        yield shape


def _tops(labels: str, files: Files) -> list[str]:
    """Where the names may be, the nearest first. The data may be just one split, with its names above it."""
    above = os.path.dirname(f"{labels}/".rpartition("/labels/")[0] or labels)
    folders = map(str, (Path(labels), *Path(labels).parents))
    return [folder for folder in folders if is_within(folder, files.root) or is_within(folder, above)]


def _config_in(folder: str, files: Files) -> _Config | None:
    paths = sorted(files.directly_in(folder), key=lambda path: Path(path).stem != "data")
    configs = (
        _from_yaml(path, files) for path in paths if path.endswith(YAML_SUFFIXES) and "names" in files.text(path)
    )
    if config := next(filter(None, configs), None):
        return config
    for path in (path for path in paths if os.path.basename(path) in _NAME_LISTS):
        with reading(path):
            return _Config(path, dict(enumerate(map(label_of, files.text(path).strip().split("\n")))))
    return None


def _from_yaml(file: str, files: Files) -> _Config | None:
    try:
        settings = yaml.load(files.text(file), yaml.BaseLoader)  # all is text, so a class may be called `no`
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not (isinstance(settings, dict) and isinstance(names := settings.get("names"), (list, dict))):
        return None
    with reading(f"{file}, in its names"):
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return _Config(file, {int(number): label_of(name) for number, name in pairs}, settings)


def _splits(config: _Config, files: Files, may_leave: bool) -> tuple[dict[str, int], list[Entry]]:
    """By image, and the listed images that are missing. Unless they `may_leave` it, paths stay below the root.

    A split is a folder, an image, a file that lists images, or several of those. Paths may be another machine's.
    """
    here, splits, lost = os.path.dirname(config.file), {}, []
    for key, split in _SPLITS.items():
        given = config.settings.get(key) or []
        for name in (str(one).replace("\\", "/") for one in (given if isinstance(given, list) else [given])):
            ways = [os.path.join(str(config.settings.get("path", "")), name), name, *endings_of(name)]
            paths = (os.path.abspath(os.path.join(here, way)) for way in ways)
            able = (path for path in paths if may_leave or is_within(path, files.root))
            if not (path := next((path for path in able if files.exists(path) or files.under(path)), None)):
                if may_leave:
                    log.warning("%s names %s, which is not there.", config.file, name)
                continue
            images: Sequence[str | None] = [one for one in files.under(path) or [path] if is_image(one)]
            if files.exists(path) and not images:
                lines = [line.strip() for line in files.text(path).split("\n") if line.strip()]
                images = files.images_named(lines, path)
                lost += [Entry(path, path, line, False, None) for line, image in zip(lines, images) if not image]
            splits.update({image: split for image in images if image and image not in splits})
    return splits, lost


def _paint(shapes: Sequence[Shape], values: Sequence[int], size: Size) -> np.ndarray:
    scale = np.array(size[::-1], np.float32)
    polygons = [(points_in(shape.parts[0]).astype(np.float32) * scale).astype(np.int64) for shape in shapes]
    areas = [abs(int(one[:, 0] @ (np.roll(one[:, 1], 1) - np.roll(one[:, 1], -1)))) for one in polygons]
    canvas = Image.new("L", size[::-1])
    draw = ImageDraw.Draw(canvas)
    for at in sorted(range(len(shapes)), key=lambda at: -areas[at]):
        points = polygons[at].ravel().tolist()
        draw.polygon(points, values[at])
        draw.line(points + points[:2], values[at])
    return np.asarray(canvas)
