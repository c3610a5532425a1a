"""Sorting the files of a tree, be it a folder or an archive, into pictures, labels and the rest."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple

import numpy as np

from maskwork.datasets.sources import names as kind
from maskwork.datasets.sources.containers.fields import group_fields, read_fields
from maskwork.datasets.sources.containers.label_tables import read_label_tables
from maskwork.datasets.sources.containers.listing import Books
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.names import Names
from maskwork.datasets.targets.columns import Column

HIDDEN, OTHER_KINDS = "hidden or left by the system", "of other kinds"
_REASONS = {
    kind.LITTER: HIDDEN,
    kind.OWN_OUTPUT: "written by maskwork",
    kind.IMAGE: "further images of a sample",
    kind.VIDEO: "videos",
    kind.UNSUPPORTED_IMAGE: "in a format that is not read",
    kind.ARRAY: ".npy or DICOM, among more ordinary images",
    **dict.fromkeys(kind.ARCHIVES, "archives"),
}


class Tree(NamedTuple):
    origin: str
    names: Names
    kinds: np.ndarray
    read: Callable[[int, int], bytes]  # a file, up to so many bytes


class Sorted(NamedTuple):
    is_sample: np.ndarray
    columns: list[Column]
    books: Books
    warnings: list[str]
    note: str = ""


def sort_files(tree: Tree, is_sample: np.ndarray, how: Reading, labelled: bool, is_shard: bool) -> Sorted:
    """Outside shards, members such as `.cls` are read only where there are some, and labels are wanted."""
    layout = how.layout
    columns: list[Column] = []
    warnings: list[str] = []
    is_read, note = tree.kinds == kind.LABEL_TABLE, ""
    tables = np.flatnonzero(is_read).tolist()
    if is_shard or (labelled and not how.video and (tree.kinds == kind.LABEL_FILE).any()):
        files = np.flatnonzero(~np.isin(tree.kinds, (kind.LITTER, kind.OWN_OUTPUT)) & ~is_read)
        samples = group_fields(list(tree.names.take(files)), is_sample[files], layout, tree.origin)
        given = (*(layout.label_column or "").split(","), layout.split_column, layout.group_column)
        named = [name for name in given if name]
        columns, used = read_fields(samples, lambda file, most: tree.read(files[file], most), named, labelled)
        is_sample, note = np.zeros_like(is_sample), samples.note
        is_sample[files[samples.pictures]] = is_read[files[used]] = True
    if tables:
        readers = [(tree.names[table], functools.partial(tree.read, table)) for table in tables]
        are_needed = labelled and not how.as_written and layout.label_column != "folder"
        columns += read_label_tables(readers, list(tree.names.take(is_sample)), warnings, are_needed)
    books = Books("file", len(tree.names)).with_files("with labels or other cells", tree.names, is_read)
    if (unsupported := tree.kinds == kind.UNSUPPORTED_IMAGE).any():
        example = tree.names[int(unsupported.argmax())]
        warnings.append(f"Leaving out {unsupported.sum()} images such as {example}. To use them, convert them to JPEG.")
    return Sorted(is_sample, columns, count_the_rest(books, tree, ~is_sample & ~is_read), warnings, note)


def count_the_rest(books: Books, tree: Tree, rest: np.ndarray) -> Books:
    for found in np.unique(tree.kinds[rest]).tolist():
        books = books.with_files(_REASONS.get(found, OTHER_KINDS), tree.names, rest & (tree.kinds == found))
    return books
