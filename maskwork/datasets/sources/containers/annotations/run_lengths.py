"""Kaggle's tables: a row for each object, with the start and the length of each run, down the columns and from 1."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from maskwork.datasets.decode.base import failing_as
from maskwork.datasets.sources.containers.annotations.files import Files
from maskwork.datasets.sources.containers.annotations.shapes import (
    Drawing,
    Entry,
    Shape,
    label_of,
    of_runs,
    paint_runs,
    reading,
)
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.lists.reader import list_rows
from maskwork.datasets.targets.columns import LABEL_HEADINGS, Column, class_name, plain_heading
from maskwork.geometry import Size

_HEADINGS = ("encodedpixels", "rle", "rlemask", "maskrle", "encoding")
_CLASS_HEADINGS = (*LABEL_HEADINGS, "classid", "categoryid")
_NOTHING = ("", "-1", "NA", "NaN", "nan")
_RUNS = re.compile(r"\d+ +\d+[ \d]*")
_LONGEST_HEADER = 2**12
_NEAR, _FEW = 2, 8  # pixels, and runs


def columns_of_runs(listing: Listing, given: str | None) -> list[Column]:
    """That of the run lengths, and any of their classes. None at all if the list has no run lengths."""
    for column in listing.columns:
        names = column.heading.casefold(), str(column.number)
        is_named = given.casefold() in names if given else plain_heading(column.heading) in _HEADINGS
        if is_named and any(map(_RUNS.fullmatch, column.values)):
            return [column, *[one for one in listing.columns if plain_heading(one.heading) in _CLASS_HEADINGS][:1]]
    return []


def read_tables(files: Files) -> Iterator[Entry]:
    """Those at the top of a folder. A sample submission has made-up masks."""
    for path in () if files.are_zipped else files.directly_in(files.root):
        if path.endswith(".csv") and "submission" not in os.path.basename(path).lower():
            with failing_as(path), open(path, encoding="utf-8", errors="ignore") as file:
                headings = re.split("[,;\t|]", file.readline(_LONGEST_HEADER))
            if set(map(plain_heading, headings)) & set(_HEADINGS):
                listing = list_rows(Path(path), files.how)
                yield from read_rows(listing, columns_of_runs(listing, files.how.layout.mask_column))


def read_rows(listing: Listing, columns: Sequence[Column]) -> Iterator[Entry]:
    entries: dict[str, tuple[str, list[Shape]]] = {}
    for row in range(len(listing)) if columns else ():
        shapes = entries.setdefault(os.path.abspath(listing.path(row)), (listing.where(row), []))[1]
        runs, label, *_ = (*(column.values[column.codes[row]] for column in columns), "1")
        if runs not in _NOTHING:
            with reading(listing.where(row)):
                shapes.append(of_runs(label_of(class_name(label)), _edges(runs)))
    for path, (where, shapes) in entries.items():
        yield Entry(listing.origin, where, path, os.path.isfile(path), Drawing(_paint, shapes))


def _edges(cell: str) -> np.ndarray:
    if not _RUNS.fullmatch(cell) or len(edges := np.array(cell.split(), np.int64)) % 2:
        raise ValueError("run lengths must be pairs of whole numbers")
    edges[::2] -= 1
    edges[1::2] += edges[::2]
    if np.diff(edges, prepend=0).min() < 0:
        raise ValueError("each run must start after the one before it, counted from 1 at the image's first pixel")
    return edges


def _paint(shapes: Sequence[Shape], values: Sequence[int], size: Size) -> np.ndarray:
    """An object's next run begins about one column later, which shows tables whose runs go along the rows."""
    objects = [np.frombuffer(shape.parts[0], np.int64) for shape in shapes]
    if any(edges[-1] > size[0] * size[1] for edges in objects):
        raise ValueError(f"a run ends beyond its image, which is {size[1]} x {size[0]} px")
    down, along = (sum(int((abs(np.diff(one[::2]) - side) <= _NEAR).sum()) for one in objects) for side in size)
    if along > _FEW * (down + 1):
        raise ValueError("its runs go along the rows, and they must go down the columns")
    return paint_runs(objects, values, size)
