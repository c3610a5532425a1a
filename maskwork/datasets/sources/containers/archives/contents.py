"""What one archive holds. Finding it out takes a pass over the file, so it is cached until the file changes."""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.sources.containers.listing import Books
from maskwork.datasets.sources.index_file import read_archive, write_archive
from maskwork.datasets.sources.names import NAME_ARRAYS, Names
from maskwork.datasets.targets.columns import Column
from maskwork.errors import UserError
from maskwork.files import file_identity
from maskwork.upgrade.indexes import CACHE

MAX_MEMBERS = 2_000_000
STORED, IN_ZIP, DEFLATED_IN_ZIP, BZIP2_IN_ZIP, LZMA_IN_ZIP = range(5)
SPAN = ("offset", "size", "form", "whole_size", "checksum")
_MOST_EXPANSION, _ALWAYS_ALLOWED = 1000, 2**25


class Members(NamedTuple):
    """Every file of a tar or zip file, in its order."""

    names: list[str]
    spans: np.ndarray  # int64, with a column for each of SPAN
    others: Books  # the members that have no bytes to give
    copy: str = ""  # the file that the spans are in, if the bytes cannot be read where they lie


class Contents(NamedTuple):
    """The samples."""

    names: Names
    spans: np.ndarray
    columns: list[Column]
    books: Books
    like_masks: np.ndarray
    folders: Column  # within the archive
    warnings: list[str]
    note: str = ""
    copy: str = ""  # the file that has the bytes, if the archive itself does not


def as_spans(spans: Sequence[Sequence[int]]) -> np.ndarray:
    """Each has the first two of SPAN, or all."""
    rows = np.zeros((len(spans), len(SPAN)), np.int64)
    if spans:
        rows[:, : len(spans[0])] = spans
    return rows


def check_members(count: int, path: Path | str) -> None:
    if count > MAX_MEMBERS:
        raise UserError(f"{path} has more than the limit of {MAX_MEMBERS:,} members. Split it into several files.")


class Expansion:
    """Counts the bytes that are about to be unpacked from a file, and refuses too many before they are."""

    def __init__(self, path: Path | str, size: int, into: Path | None = None) -> None:
        self._path, self._total, self._limit = path, 0, _ALWAYS_ALLOWED + _MOST_EXPANSION * size
        self._into = into and next(folder for folder in into.parents if folder.is_dir())
        self._free = shutil.disk_usage(self._into).free if self._into else self._limit

    def add(self, size: int) -> None:
        self._total += size
        if self._total > self._limit:
            raise UserError(
                f"{self._path} expands to more than the limit of {_MOST_EXPANSION:,} times its size. If that is "
                "meant, unpack it with another program."
            )
        if self._total > self._free:
            raise UserError(f"{self._into} has no room for what {self._path} holds. Free some, or use another place.")


def column_arrays(columns: Sequence[Column]) -> tuple[list[dict[str, Any]], np.ndarray]:
    """For an index file: what goes into its header, and all the codes."""
    described = [{name: value for name, value in vars(column).items() if name != "codes"} for column in columns]
    return described, np.concatenate([np.zeros(0, np.int32), *(column.codes for column in columns)]).astype(np.int32)


def columns_from(described: Sequence[dict[str, Any]], codes: np.ndarray, rows: int) -> list[Column]:
    columns = [Column(**one, codes=own) for one, own in zip(described, codes.reshape(len(described), rows))]
    for column in columns:
        if not all(isinstance(text, str) for text in (column.heading, *column.values, *column.class_names)):
            raise TypeError("a cell is not text")
        if rows and not -1 <= column.codes.min() <= column.codes.max() < len(column.values):
            raise ValueError("a cell is out of range")
    return [replace(column, class_names=tuple(column.class_names)) for column in columns]


def cached(path: Path, index: Path, scan: Callable[[], Contents]) -> Contents:
    stamp = file_identity(os.path.realpath(path))
    with contextlib.suppress(ValueError, KeyError, TypeError, OSError):
        wanted = {**NAME_ARRAYS, "spans": "int64", "codes": "int32", "like_masks": "bool"}
        header, arrays = read_archive(index, CACHE, wanted)
        spans, like_masks = arrays.pop("spans").reshape(-1, len(SPAN)), arrays.pop("like_masks")
        folders, *columns = columns_from(header["columns"], arrays.pop("codes"), len(spans))
        names, books = Names.from_arrays(**arrays), Books(*header["books"])
        found = Contents(names, spans, columns, books, like_masks, folders, *header["texts"])
        if header["stamp"] == stamp and (not found.copy or os.path.getsize(found.copy) >= spans[:, 1].sum()):
            return found
    found = scan()
    described, codes = column_arrays([found.folders, *found.columns])
    header = {"stamp": stamp, "columns": described, "books": found.books, "texts": found[-3:]}
    arrays = {**found.names.to_arrays(), "spans": found.spans.ravel(), "codes": codes, "like_masks": found.like_masks}
    with contextlib.suppress(OSError):  # it then only costs another scan
        write_archive(index, CACHE, header, arrays)
    return found
