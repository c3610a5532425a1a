"""Several lists and folders as one: `--data_path labels.csv,round2.csv`. Each keeps its own headings and splits."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.listing import Books, Listing, places_of
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.names import Names
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.split_names import TRAIN
from maskwork.datasets.targets.cells import HOW_TO_LABEL
from maskwork.datasets.targets.columns import Column, plain_heading
from maskwork.errors import UserError


def parts_of(data: Any) -> list[Any]:
    """The paths between the commas, if they all exist and the whole does not. Absolute ones may have commas too."""
    if isinstance(data, str) and not os.path.exists(os.path.expanduser(data)):
        for parts in (data.split(","), re.split(",(?=/)", data)):
            if all(os.path.exists(os.path.expanduser(part)) for part in parts):
                return parts
    return [data]


def absolute(data: str) -> str:
    return ",".join(os.path.abspath(os.path.expanduser(part)) for part in parts_of(data))


def together(parts: Sequence[Catalog], label_column: str | None = None, implied: str = "") -> Listing:
    """Their labels become one column, under the given heading or the first. Others are matched by their headings."""
    listings = [part.listing for part in parts]
    if packed := [listing.origin for listing in listings if not isinstance(listing.store, LooseFiles)]:
        raise UserError(f"{packed[0]} is no folder or list of files, so it cannot be joined to others. Unpack it.")
    headings = (column.heading for part in parts for column in part.label_columns[:1] if column.origin != "place")
    heading = label_column if label_column and not label_column.isdecimal() else next(headings, "") or "label"
    tables = [_columns_of(part, heading, implied) for part in parts]
    columns: list[Column] = []
    for key in dict.fromkeys(key for table in tables for key in table):
        column = Column.join([table.get(key, len(part)) for table, part in zip(tables, parts)])
        taken = [1, *(one.number for one in columns)]
        columns.append(column if column.number not in (0, *taken) else replace(column, number=max(taken) + 1))
    root = os.path.join(listings[0].store.root, "")
    paths = (listing.path(row) for listing in listings for row in range(len(listing)))
    names = [path[len(root) :] if path.startswith(root) else path for path in paths]
    return Listing(
        ",".join(listing.origin for listing in listings),
        listings[0].store,
        Names.of(names),
        functools.reduce(Books.plus, (listing.books for listing in listings))._replace(unit="row"),
        *places_of(names),
        columns,
        stamp=fingerprint([listing.stamp for listing in listings]),
        splits=np.concatenate([part.splits for part in parts]),
    )


def _columns_of(part: Catalog, heading: str, implied: str) -> dict[str, Column]:
    labels = list(part.label_columns)
    if len(labels) == 1:
        cells = list(map(labels[0].stands_for, labels[0].values))
        labels = [replace(labels[0], heading=heading, values=cells, origin="table", class_names=())]
    if implied and len(labels) < 2 and part.unlabelled in ("", HOW_TO_LABEL):
        own = labels[0].per_row(labels[0].values, "") if labels else np.full(len(part), "")
        is_unknown = not any(own) and (labels or part.fault)  # an empty column is still to be filled in
        if not (is_unknown or any(own[part.splits == TRAIN])):
            labels = [Column.of(heading, np.where(part.splits == TRAIN, implied, own).tolist())]
    columns = sorted([*part.spare_columns, *labels], key=lambda column: column.number)
    return {plain_heading(column.heading) or f" {column.number}": column for column in columns}
