"""What one container holds. Finding it out takes a pass over the file, so it is cached until the file changes."""

from __future__ import annotations

import contextlib
import itertools
import os
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.sources.archive import read_archive, write_archive
from maskwork.datasets.sources.names import NAME_ARRAYS, Names
from maskwork.datasets.sources.splits import read_layout
from maskwork.errors import UserError

VERSION = 1
MAX_MEMBERS = 2_000_000
STORED, IN_ZIP, DEFLATED_IN_ZIP = range(3)
_FIELDS = ("offset", "size", "form", "whole_size", "checksum", "label", "split")


class Contents(NamedTuple):
    names: Names
    rows: np.ndarray  # int64, with a column for each of _FIELDS. `label` is a position in `classes`, or -1
    classes: list[str]
    notes: list[str]
    unlabelled: str = ""  # why there are no labels, if the user can settle it
    copy: str = ""  # the file that has the bytes, if they cannot be read where they lie

    def column(self, field: str) -> np.ndarray:
        return self.rows[:, _FIELDS.index(field)]


def contents_of(
    names: Sequence[str],
    spans: Sequence[Sequence[int]],
    classes: Sequence[str],
    splits: Sequence[int],
    notes: list[str],
) -> Contents:
    """A span has the first two of _FIELDS, or the first five."""
    known = {name: number for number, name in enumerate(dict.fromkeys(name for name in classes if name))}
    rows = np.zeros((len(names), len(_FIELDS)), np.int64)
    if names:
        rows[:, : len(spans[0])], rows[:, -2], rows[:, -1] = spans, [known.get(name, -1) for name in classes], splits
    return Contents(Names.of(names), rows, list(known), [note for note in notes if note])


def by_folders(names: Sequence[str], find_splits: bool) -> tuple[list[str], list[int], str]:
    """Each member's class and split, as if it were unpacked. A folder that only wraps the others is passed over."""
    runs = [(folder, len(list(run))) for folder, run in itertools.groupby(name.rpartition("/")[0] for name in names)]
    places = [tuple(folder.split("/")) if folder else () for folder, _ in runs]
    layout = read_layout(places, find_splits)
    while len(set(layout.classes)) == 1 and not layout.note and len({place[:1] for place in places}) == 1:
        if not any(len(place) > 1 for place in places):
            break
        places = [place[1:] for place in places]
        layout = read_layout(places, find_splits)
    counts = [count for _, count in runs]
    classes = [name for name, count in zip(layout.classes, counts) for _ in range(count)]
    return classes, np.repeat(layout.splits, counts).tolist(), layout.note


def check_members(count: int, path: Path) -> None:
    if count > MAX_MEMBERS:
        raise UserError(f"{path} has more than the limit of {MAX_MEMBERS:,} members. Split it into several files.")


def cached(path: Path, index: Path, scan: Callable[[], Contents]) -> Contents:
    status = os.stat(path)
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    with contextlib.suppress(ValueError, KeyError, TypeError, OSError):
        header, arrays = read_archive(index, VERSION, {**NAME_ARRAYS, "rows": "int64"})
        rows = arrays.pop("rows").reshape(-1, len(_FIELDS))
        found = Contents(Names.from_arrays(**arrays), rows, *(header[name] for name in Contents._fields[2:]))
        if header["stamp"] == stamp and (not found.copy or os.path.getsize(found.copy) >= found.column("size").sum()):
            return found
    found = scan()
    header = {"stamp": stamp, **dict(zip(found._fields[2:], found[2:]))}
    with contextlib.suppress(OSError):  # it then only costs another scan
        write_archive(index, VERSION, header, {**found.names.to_arrays(), "rows": found.rows.ravel()})
    return found
