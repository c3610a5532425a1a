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
from typing import Iterable, Iterator, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.catalog import Catalog, LooseFiles, number_classes
from maskwork.datasets.sources.columns import (
    MOST_VALUES,
    PATH_HEADINGS,
    Columns,
    find_columns,
    heading,
    named_column,
)
from maskwork.datasets.sources.names import ARRAY, IMAGE, OTHER, VIDEO, Names, kind_of
from maskwork.datasets.sources.splits import TEST, TRAIN, VALIDATION, read_layout
from maskwork.datasets.sources.table import Row, Table, read_table
from maskwork.errors import UserError, some

log = logging.getLogger(__name__)

LIST_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list")
_SAMPLED_ROWS = 100  # rows looked at to find the table's width, and to see that the files are where the list says


def read_list(path: Path, video: bool, layout: LayoutSettings) -> Catalog:
    """Paths are relative to the list, and its order is kept."""
    root = str(path.parent)
    table = read_table(path, functools.partial(_rate, root=root, video=video))
    if table is None:
        raise UserError(f"{path} names no {'videos' if video else 'images'}. Give one path per row, then its label.")
    header, missing = _header(table)
    column = _path_column(table, header, layout.path_column, path)

    def rows() -> Iterator[tuple[Row, str]]:
        for row in itertools.chain(missing, [table.first], table.rest()):
            name = _path(_cell(row, column), root)
            if row.cells != header and (not row.cells[0].startswith("#") or os.path.exists(os.path.join(root, name))):
                yield row, name

    width = len(header) or max((len(row.cells) for row, _ in itertools.islice(rows(), _SAMPLED_ROWS)), default=0)
    others = [other for other in range(width) if other != column and not _rating(table, other)]
    columns = find_columns(str(path), header, _values(others, (row for row, _ in rows())), layout)
    names, class_names, splits = [], [], bytearray()
    for row, name in rows():
        if problem := _problem(row, name, root, video, columns, width):
            raise UserError(f"{path}, line {row.line}: {problem}")
        names.append(name)
        class_names.append(sys.intern(columns.label_of(functools.partial(_cell, row))))
        splits.append(columns.split_of(functools.partial(_cell, row)) if columns.splits else TRAIN)
    if not any(os.path.exists(os.path.join(root, name)) for name in names[:: len(names) // _SAMPLED_ROWS + 1]):
        example = f", such as {os.path.join(root, names[0])}," if names else ""
        raise UserError(f"The files that {path} names{example} do not exist. Give paths relative to the list.")
    classes, labels = number_classes(class_names)
    _warn_of_twins(path, classes)
    for note in columns.notes:
        log.info("%s", note)
    found = np.array(splits, np.uint8) if columns.splits or not layout.find_splits else _splits_by_folder(names)
    return Catalog(LooseFiles(root, video), Names.of(names), classes, labels, found, columns.unlabelled)


def _rate(cell: str, root: str, video: bool) -> int:
    """2 for a sample that exists, 1 for what is only named like one."""
    path = os.path.join(root, _path(cell, root))
    if kind_of(cell) != OTHER or (cell and not video and os.path.isfile(path)):
        return 1 + os.path.isfile(path)
    if video and cell:
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            return 2 * any(kind_of(entry.name) in (IMAGE, ARRAY) for entry in entries)
    return 0


def _rating(table: Table, column: int) -> int:
    return table.ratings[column] if column < len(table.ratings) else 0


def _header(table: Table) -> tuple[list[str], list[Row]]:
    """The headings, and the rows between them and the first sample that was found, which must not be lost."""
    column = table.ratings.index(max(table.ratings))
    for i, row in reversed(list(enumerate(table.above))):
        if any(heading(cell) in PATH_HEADINGS for at, cell in enumerate(row.cells) if _rating(table, at)):
            return row.cells, table.above[i + 1 :]
    # A row that is written like a sample's is one, with a mistake in it.
    like_samples = itertools.takewhile(lambda row: _is_like_path(_cell(row, column)), reversed(table.above))
    missing = list(like_samples)[::-1]
    above = table.above[: len(table.above) - len(missing)]
    # Unknown headings differ from a title by standing above every column, except perhaps a first one of row numbers.
    filled = [at for at, cell in enumerate(table.first.cells) if cell and at]
    return above[-1].cells if above and all(_cell(above[-1], at) for at in [column, *filled]) else [], missing


def _is_like_path(cell: str) -> bool:
    return bool(re.search(r"\.[A-Za-z][A-Za-z0-9]{1,3}$|\S[/\\]\S*\d", cell[-256:])) and not cell.startswith("#")


def _path_column(table: Table, header: Sequence[str], given: str | None, path: Path) -> int:
    if given:
        return named_column("path_column", given, header, len(table.ratings), str(path))
    headings = [heading(cell) if _rating(table, at) else "" for at, cell in enumerate(header)]
    best = [at for at, rating in enumerate(table.ratings) if rating == max(table.ratings)]
    headed = [headings.index(name) for name in PATH_HEADINGS if name in headings]
    if headed:  # a bare file name may stand beside a path under some other heading
        same_file = [at for at in best if table.first.cells[at].endswith(table.first.cells[headed[0]])]
        return next((at for at in headed if at in best), same_file[0] if same_file else headed[0])
    if len({table.first.cells[at] for at in best}) > 1:
        listed = some([repr(header[at]) if at < len(header) else str(at + 1) for at in best])
        raise UserError(f"{path} names files in the columns {listed}. Choose one with --path_column.")
    return best[0]


def _values(columns: Sequence[int], rows: Iterable[Row]) -> dict[int, set[str]]:
    values: dict[int, set[str]] = {column: set() for column in columns}
    for row in rows if columns else ():
        for column, found in values.items():
            if len(found) < MOST_VALUES:
                found.add(_cell(row, column))
    return values


def _splits_by_folder(names: Sequence[str]) -> np.ndarray:
    """Without a column of splits, a list that takes files both from `train` and from `test` keeps them apart."""
    folders = [name.rpartition("/")[0] for name in names]
    distinct = list(dict.fromkeys(folders))
    layout = read_layout([tuple(folder.split("/")) for folder in distinct])
    if TRAIN not in layout.splits or not {VALIDATION, TEST} & set(layout.splits):
        return np.zeros(len(names), np.uint8)
    log.info("Splits: the list has no column for them, so its files' folders decide. --no_find_splits turns that off.")
    return np.fromiter(map(dict(zip(distinct, layout.splits)).__getitem__, folders), np.uint8, len(names))


def _problem(row: Row, name: str, root: str, video: bool, columns: Columns, width: int) -> str | None:
    kind = kind_of(name)
    if "\n" in name or any("\n" in _cell(row, column) for column in (columns.label, *columns.splits)):
        return "a cell runs over several lines. Check that its quotes are closed."
    if any(row.cells[width:]):
        return f"there are {len(row.cells)} cells where {width} are expected. Put quotes around cells with separators."
    if kind == (IMAGE if video else VIDEO):
        found, wanted = ("an image", "videos or folders of frames") if video else ("a video", "images")
        return f"{name} is {found}, but {wanted} are wanted. Remove the row, or use another recipe."
    if not name or (kind == OTHER and not video and not os.path.isfile(os.path.join(root, name))):
        return f"{name!r} is not the path of a sample. Correct or remove the row."
    for column, meanings in columns.splits.items():
        if _cell(row, column) not in meanings:
            return f"the split is {_cell(row, column)!r}. Use train, validation or test."
    return None


def _warn_of_twins(path: Path, classes: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if (twin := first.setdefault(name.casefold(), name)) != name:
            log.warning("In %s, %r and %r are separate classes. If they are one, spell them alike.", path, twin, name)
            return


def _cell(row: Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""


def _path(cell: str, root: str) -> str:
    """Windows writes backslashes, and macOS decomposes accents. The spelling that exists wins."""
    if cell.isascii() and "\\" not in cell:
        return cell
    slashed = cell.replace("\\", "/")
    spellings = [slashed, cell, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    spellings = [os.fsdecode(name.encode()) for name in spellings]  # file names are UTF-8 whatever the locale
    return next((name for name in spellings if os.path.exists(os.path.join(root, name))), spellings[0])
