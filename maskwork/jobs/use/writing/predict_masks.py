"""Predicted masks: the area of each class, and files in the values of the masks that the model was trained on."""

from __future__ import annotations

import collections
import itertools
import logging
from functools import partial
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.base import Source
from maskwork.datasets.targets.masks.codes import stored_values, with_no_data
from maskwork.datasets.targets.masks.footprints import Footprint, Gaps
from maskwork.datasets.targets.masks.world_files import write_beside
from maskwork.datasets.tiles.canvas import Canvas
from maskwork.errors import UserError
from maskwork.geometry import Size
from maskwork.jobs.use.predictions import Answer, Predictions
from maskwork.jobs.use.writing.annotation_output import AnnotationOutput
from maskwork.jobs.use.writing.mask_folder import MaskFolder
from maskwork.tasks.mask_scores import canvas_for
from maskwork.tasks.masks import mask_values

log = logging.getLogger(__name__)

_NO_DATA_TAG = 42113  # GDAL's
_TILE, _STRIP = 256, 4096


class _Unreadable(Exception):
    """A part of the image is."""


def predicted_areas(
    found: Predictions,
    spec: ModelSpec,
    source: Source,
    folder: MaskFolder | AnnotationOutput | None,
) -> Iterator[Answer]:
    """Each has the pixels of each class. Masks are written to `folder`."""
    parts, feed = found.in_order("Predicting"), found.feed
    views = (view for part in parts for view in zip(part.indices.tolist(), part.readable.tolist(), part.clips[:, 0]))
    for index, own in itertools.groupby(views, lambda view: view[0]):
        areas, first = torch.zeros(len(spec.outputs), dtype=torch.int64), next(own)
        try:
            if not first[1]:
                raise _Unreadable
            size, footprint = feed.size_of(index), Footprint.read(source.name(index), partial(source.encoded, index))
            gaps = footprint.gaps(partial(source.open, index), spec.encoder.level)
            if spec.encoder.level and (whole := source.by_region(index)):
                footprint = footprint.reduced(whole.height / size[0], whole.width / size[1])
            canvas = canvas_for(spec, size, feed.source, index)
            bands = _bands(itertools.chain([first], own), canvas, size, gaps, areas)  # noqa: B031 - it goes on after `first`
            if folder is None:
                collections.deque(bands, maxlen=0)
            elif isinstance(folder, AnnotationOutput):
                folder.add(index, bands, size)
            else:
                with folder.writing(index, partial(found.answer, index, areas)) as path:
                    if folder.is_png(index):
                        _write_png(path, np.concatenate(list(bands)), spec)
                    else:
                        _write_tiff(path, bands, size, spec, footprint, gaps is not None or canvas.has_gaps)
                    if footprint.is_turned:
                        log.warning("%s is turned by a tag, so its mask gets no place on the map.", footprint.name)
                    else:
                        write_beside(folder.path(index), footprint.place_beyond_tags(), footprint.system_text)
        except _Unreadable:
            yield found.answer(index, None)
        else:
            yield found.answer(index, areas)


def _bands(
    views: Iterable[tuple[int, bool, Tensor]], canvas: Canvas, size: Size, gaps: Gaps | None, areas: Tensor
) -> Iterator[np.ndarray]:
    """Rows of class numbers, which are counted into `areas`. Glass and no data have the number after the last."""
    missing = (row for top in range(0, size[0], _TILE) for row in _strip(gaps, top, size)) if gaps else None
    for _, is_readable, outputs in views:
        if not is_readable:
            raise _Unreadable
        for _, classes in canvas.classes(outputs):
            np.minimum(classes, len(areas), out=classes)
            if missing:
                classes[np.stack(list(itertools.islice(missing, len(classes))))] = len(areas)
            areas += torch.bincount(torch.from_numpy(classes).flatten(), minlength=len(areas))[: len(areas)]
            yield classes


def _strip(gaps: Gaps, top: int, size: Size) -> np.ndarray:
    """Bands may be far thinner than the file's tiles, which would then be decoded many times."""
    boxes = (
        Box(top, left, min(_TILE, size[0] - top), min(_STRIP, size[1] - left)) for left in range(0, size[1], _STRIP)
    )
    return np.hstack(list(map(gaps, boxes)))


def _palette(spec: ModelSpec, values: np.ndarray) -> np.ndarray | None:
    """`[256, 3]`, if the training masks had one."""
    if not (names := spec.target_facts.get("palette")) or values.dtype != np.uint8:
        return None
    palette = np.zeros((256, 3), np.uint8)
    palette[values] = stored_values(names).reshape(len(names), -1)
    return palette


def _write_png(path: Path, classes: np.ndarray, spec: ModelSpec) -> None:
    values = mask_values(spec)
    if values.dtype.kind == "i":
        raise UserError(f"PNG cannot hold the classes {values.min()} to {values.max()}. Give the images as TIFF.")
    stored = with_no_data(values)
    image = Image.fromarray(stored[classes])
    options: dict[str, Any] = {}
    if classes.max() == len(values) and image.mode != "RGBA":
        options["transparency"] = tuple(stored[-1].tolist()) if values.ndim > 1 else int(stored[-1])
    if (palette := _palette(spec, values)) is not None:
        image.putpalette(palette.tobytes())
    image.save(path, "PNG", **options)


def _write_tiff(
    path: Path, bands: Iterator[np.ndarray], size: Size, spec: ModelSpec, footprint: Footprint, can_have_gaps: bool
) -> None:
    import tifffile

    values = mask_values(spec)
    palette, values = _palette(spec, values), with_no_data(values)
    tags = [] if footprint.is_turned else list(footprint.geo_tags)
    if can_have_gaps:
        tags.append((_NO_DATA_TAG, "s", 0, str(values[-1].max()), True))

    def tiles() -> Iterator[np.ndarray]:
        rows, left = np.zeros((0, size[1]), np.uint8), size[0]
        for band in bands:
            rows = np.concatenate([rows, band])
            while len(rows) >= min(_TILE, left) > 0:
                yield from (values[rows[:_TILE, first : first + _TILE]] for first in range(0, size[1], _TILE))
                rows, left = rows[_TILE:], left - _TILE

    tifffile.imwrite(
        path,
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
