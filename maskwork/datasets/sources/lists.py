"""CSV lists of samples: a column of paths, and optionally one of labels and one of splits."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import re
import sys
import unicodedata
from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from maskwork.datasets.sources.catalog import SPLIT_OF_NAME, TRAIN, Catalog, LooseFiles, number_classes
from maskwork.datasets.sources.names import IMAGE, OTHER, VIDEO, Names, kind_of
from maskwork.datasets.sources.table import Row, Table, read_table
from maskwork.errors import UserError

log = logging.getLogger(__name__)

LIST_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list")
# Headings in order of preference, without case, spaces or punctuation.
_PATH_HEADINGS = ("path", "filepath", "imagepath", "videopath", "filename", "file", "image", "video", "scene")
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
_SPLIT_HEADINGS = ("split", "subset", "set", "partition")
_NEVER_LABELS = ("", "id", "index", "unnamed0", "caption", "note", "notes", "comment")
_SAMPLED_ROWS = 100  # rows looked at to tell columns apart, and to see that the files are where the list says


class _Columns(NamedTuple):
    path: int
    label: int | None
    split: int | None


def read_list(path: Path, video: bool) -> Catalog:
    """Paths are relative to the list, and its order is kept."""
    root = str(path.parent)
    table = read_table(path, functools.partial(_rate, root=root, video=video))
    if table is None:
        raise UserError(f"{path} names no {'videos' if video else 'images'}. Give one path per row, then its label.")
    header, missing = _header(table)
    sample = [*missing, table.first, *itertools.islice(table.rest, _SAMPLED_ROWS)]
    columns = _columns(path, table.path_column, header, sample)
    width = len(header) or max(len(row.cells) for row in sample)

    names, class_names, splits = [], [], bytearray()
    for row in itertools.chain(sample, table.rest):
        name = _path(_cell(row, columns.path), root)
        if row.cells == header or (row.cells[0].startswith("#") and not os.path.exists(os.path.join(root, name))):
            continue
        if problem := _problem(row, name, root, video, columns, width):
            raise UserError(f"{path}, line {row.line}: {problem}")
        names.append(name)
        class_names.append(_class_name(_cell(row, columns.label)))
        splits.append(SPLIT_OF_NAME.get(_cell(row, columns.split).lower(), TRAIN))
    if not any(os.path.exists(os.path.join(root, name)) for name in names[:: len(names) // _SAMPLED_ROWS + 1]):
        example = f", such as {os.path.join(root, names[0])}," if names else ""
        raise UserError(f"The files that {path} names{example} do not exist. Give paths relative to the list.")
    classes, labels = number_classes(class_names)
    _warn_of_twins(path, classes)
    return Catalog(LooseFiles(root, video), Names.of(names), classes, labels, np.array(splits, np.uint8))


def _rate(cell: str, root: str, video: bool) -> int:
    """2 for a sample that exists, 1 for what is only named like one."""
    path = os.path.join(root, _path(cell, root))
    if kind_of(cell) != OTHER:
        return 1 + os.path.isfile(path)
    if video and cell:
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            return 2 * any(kind_of(entry.name) == IMAGE for entry in entries)
    return 0


def _header(table: Table) -> tuple[list[str], list[Row]]:
    """The headings, and the rows between them and the first sample that was found, which must not be lost."""
    for i, row in reversed(list(enumerate(table.above))):
        if _heading(_cell(row, table.path_column)) in _PATH_HEADINGS:
            return row.cells, table.above[i + 1 :]
    # Unknown headings differ from a title by standing above every column, except perhaps a first one of row numbers.
    filled = [column for column, cell in enumerate(table.first.cells) if cell and column]
    if table.above and all(_cell(table.above[-1], column) for column in [table.path_column, *filled]):
        return table.above[-1].cells, []
    return [], []


def _columns(path: Path, path_column: int, header: Sequence[str], sample: Sequence[Row]) -> _Columns:
    """By heading where that is known, and otherwise by content."""
    headings = [_heading(cell) for cell in header]
    label, split = (
        next((headings.index(name) for name in names if name in headings), None)
        for names in (_LABEL_HEADINGS, _SPLIT_HEADINGS)
    )
    others = []
    for column in range(len(header) or max(len(row.cells) for row in sample)):
        values = {_cell(row, column).lower() for row in sample if not row.cells[0].startswith("#")} - {""}
        if column in (path_column, label, split) or not values:
            continue
        if split is None and values <= set(SPLIT_OF_NAME):
            split = column
        elif not header or headings[column] not in _NEVER_LABELS:
            others.append(column)
    if label is None and len(others) == 1:
        label = others[0]
    elif label is None and others:
        log.warning("%s has several columns that could be labels, so none is used. Give one the heading `label`.", path)
    return _Columns(path_column, label, split)


def _problem(row: Row, name: str, root: str, video: bool, columns: _Columns, width: int) -> str | None:
    kind = kind_of(name)
    if any("\n" in _cell(row, column) for column in columns):
        return "a cell runs over several lines. Check that its quotes are closed."
    if any(row.cells[width:]):
        return f"there are {len(row.cells)} cells where {width} are expected. Put quotes around cells with separators."
    if kind == (IMAGE if video else VIDEO):
        found, wanted = ("an image", "videos or folders of frames") if video else ("a video", "images")
        return f"{name} is {found}, but {wanted} are wanted. Remove the row, or use another recipe."
    if not name or (kind == OTHER and not video and not os.path.isfile(os.path.join(root, name))):
        return f"{name!r} is not the path of a sample. Correct or remove the row."
    if columns.split is not None and (split := _cell(row, columns.split)).lower() not in SPLIT_OF_NAME:
        return f"the split is {split!r}. Use train, validation or test."
    return None


def _warn_of_twins(path: Path, classes: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if (twin := first.setdefault(name.casefold(), name)) != name:
            log.warning("In %s, %r and %r are separate classes. If they are one, spell them alike.", path, twin, name)
            return


def _cell(row: Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""


def _heading(cell: str) -> str:
    return re.sub(r"[^a-z0-9]", "", cell.lower())


def _path(cell: str, root: str) -> str:
    """Windows writes backslashes, and macOS decomposes accents. The spelling that exists wins."""
    if cell.isascii() and "\\" not in cell:
        return cell
    slashed = cell.replace("\\", "/")
    spellings = [slashed, cell, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    spellings = [os.fsdecode(name.encode()) for name in spellings]  # file names are UTF-8 whatever the locale
    return next((name for name in spellings if os.path.exists(os.path.join(root, name))), spellings[0])


def _class_name(cell: str) -> str:
    """Spreadsheets and pandas write the label 3 as 3.0."""
    if cell.endswith("0") and (number := re.fullmatch(r"(-?[0-9]+)[.,]00?", cell)):
        cell = number[1]
    return sys.intern(unicodedata.normalize("NFC", cell))
