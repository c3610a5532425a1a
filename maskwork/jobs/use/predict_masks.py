"""Predicted masks: the area of each class, and files in the values of the masks that the model was trained on."""

from __future__ import annotations

import collections
import io
import itertools
import logging
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.decode.images import is_tiff
from maskwork.datasets.decode.jpeg.header import ORIENTATION_TAG
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.masks.codes import stored_values
from maskwork.datasets.tiles.canvas import likeliest
from maskwork.errors import UserError
from maskwork.files import atomic_path
from maskwork.geometry import Size
from maskwork.jobs.use.inference import OutputChunk
from maskwork.tasks.mask_scores import canvas_for

log = logging.getLogger(__name__)

AREAS = "areas.csv"
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)  # GeoTIFF's, and RPC
_TILE = 256


class _Unreadable(Exception):
    """A part of the image is."""


def mask_paths(source: Source, folder: Path) -> list[Path]:
    """Each has its image's stem. Where two would be the same, all keep their folders, and those their suffixes."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"output {folder} is a file. Name a folder for the masks, or a .csv file for the areas alone.")
    images = [Path(os.path.abspath(source.name(index))) for index in range(len(source))]
    base, distinct = os.path.commonpath([image.parent for image in images]), set(images)

    def plain(image: Path, keeps_folders: bool) -> Path:
        name = image.name if image.suffix.lower() in (".tif", ".tiff") else f"{image.stem}.png"
        return folder / (image.parent.relative_to(base) if keeps_folders else "") / name

    def counts(keeps_folders: bool) -> collections.Counter[str]:
        return collections.Counter(str(plain(image, keeps_folders)).casefold() for image in distinct)

    keeps_folders = len(counts(False)) < len(distinct)
    taken, paths = counts(keeps_folders), [plain(image, keeps_folders) for image in images]
    paths = [p.with_name(i.name + p.suffix) if taken[str(p).casefold()] > 1 else p for p, i in zip(paths, images)]
    if there := next((path for path in (*paths, folder / AREAS) if os.path.lexists(path)), None):
        raise UserError(f"{there} exists already, and would be overwritten. Give another folder as --output.")
    return paths


def predicted_areas(
    parts: Iterable[OutputChunk], feed: EvaluationFeed, spec: ModelSpec, source: Source, paths: Sequence[Path] | None
) -> Iterator[tuple[str, Tensor | None]]:
    """For each image its name and, unless it is unreadable, the pixels of each class. Masks are written to `paths`."""
    views = (view for part in parts for view in zip(part.indices.tolist(), part.readable.tolist(), part.clips[:, 0]))
    for index, own in itertools.groupby(views, lambda view: view[0]):
        areas, first = torch.zeros(len(spec.outputs), dtype=torch.int64), next(own)
        try:
            if not first[1]:
                raise _Unreadable
            size = feed.size_of(index)
            bands = _bands(itertools.chain([first], own), spec, size, areas)  # noqa: B031 - it goes on after `first`
            if paths is None:
                collections.deque(bands, maxlen=0)
            elif paths[index].suffix == ".png":
                _write_png(paths[index], np.concatenate(list(bands)), spec)
            else:
                _write_tiff(paths[index], bands, size, spec, _place_on_the_map(source, index))
        except _Unreadable:
            yield source.name(index), None
        else:
            yield source.name(index), areas


def _bands(
    views: Iterable[tuple[int, bool, Tensor]], spec: ModelSpec, size: Size, areas: Tensor
) -> Iterator[np.ndarray]:
    """Rows of class numbers, which are counted into `areas`."""
    canvas = canvas_for(spec, size)
    for _, is_readable, outputs in views:
        if not is_readable:
            raise _Unreadable
        for _, logits in canvas.add(outputs):
            classes = likeliest(logits)
            areas += torch.bincount(classes.flatten(), minlength=len(areas))
            yield classes.numpy()


def _palette(spec: ModelSpec, values: np.ndarray) -> np.ndarray | None:
    """`[256, 3]`, if the training masks had one."""
    if not (names := spec.target_facts.get("palette")) or values.dtype != np.uint8:
        return None
    palette = np.zeros((256, 3), np.uint8)
    palette[values] = stored_values(names).reshape(len(names), -1)
    return palette


def _write_png(path: Path, classes: np.ndarray, spec: ModelSpec) -> None:
    values = stored_values(spec.outputs)
    if values.dtype.kind == "i":
        raise UserError(f"PNG cannot hold the classes {values.min()} to {values.max()}. Give the images as TIFF.")
    image = Image.fromarray(values[classes])
    if (palette := _palette(spec, values)) is not None:
        image.putpalette(palette.tobytes())
    with atomic_path(path) as partial:
        image.save(partial, "PNG")


def _write_tiff(path: Path, bands: Iterator[np.ndarray], size: Size, spec: ModelSpec, tags: list[Any]) -> None:
    import tifffile

    values = stored_values(spec.outputs)
    palette = _palette(spec, values)

    def tiles() -> Iterator[np.ndarray]:
        rows, left = np.zeros((0, size[1]), np.uint8), size[0]
        for band in bands:
            rows = np.concatenate([rows, band])
            while len(rows) >= min(_TILE, left) > 0:
                yield from (values[rows[:_TILE, first : first + _TILE]] for first in range(0, size[1], _TILE))
                rows, left = rows[_TILE:], left - _TILE

    with atomic_path(path) as partial:
        tifffile.imwrite(
            partial,
            tiles(),
            shape=(*size, *values.shape[1:]),
            dtype=values.dtype,
            tile=(_TILE, _TILE),
            photometric="rgb" if values.ndim > 1 else "minisblack" if palette is None else "palette",
            colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
            compression="zlib",
            bigtiff=size[0] * size[1] * values[0].nbytes > 2**31,
            extratags=tags,
            metadata=None,
            maxworkers=1,
        )


def _place_on_the_map(source: Source, index: int) -> list[Any]:
    """A TIFF's tags for it."""
    import tifffile

    name = source.name(index)
    with open(name, "rb") if os.path.isfile(name) else io.BytesIO(source.encoded(index)) as file:
        if not is_tiff(file.read(4)):
            return []
        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            tags = tiff.pages[0].tags
            found = [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in tags if tag.code in _GEO_TAGS]
            if found and tags.valueof(ORIENTATION_TAG, 1) != 1:
                log.warning("%s is turned by a tag, so its mask does not get its place on the map.", name)
                return []
            return found
