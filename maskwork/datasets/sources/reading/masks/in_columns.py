"""Masks that a column names or holds: in a list, a table among the files, Parquet or a Dataset."""

from __future__ import annotations

import logging
import os
import posixpath
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.lists.paths import Paths
from maskwork.datasets.sources.containers.loose_files import existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import ARRAY, IMAGE, Names, kind_of
from maskwork.datasets.sources.reading.masks.files import Paired, loose_masks
from maskwork.datasets.targets.columns import Column
from maskwork.errors import UserError
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_NO_MASK = ("", "NA", "N/A", "NaN", "nan", "null", "None")
_CHECKED_TWICE = 4  # items of a Dataset


def _names_files(column: Column) -> bool:
    return column.origin == "paths" or any(kind_of(cell) in (IMAGE, ARRAY) for cell in column.values[:8])


def mask_columns(listing: Listing) -> list[Column]:
    able = list(filter(_names_files, listing.columns))
    return [column for column in able if has_mask_word(column.heading)] or able


def _mask_column(listing: Listing, how: Reading) -> Column:
    able = mask_columns(listing)
    if given := how.layout.mask_column:
        able = [c for c in listing.columns if given.casefold() in (c.heading.casefold(), str(c.number))][:1]
    if len(able) != 1:
        listed = abbreviate([column.name for column in able or listing.columns]) or "none"
        raise UserError(f"Name the column of masks with --mask_column. {listing.origin} has these: {listed}.")
    log.info("Masks: %s.", able[0].title)
    return able[0]


def _without(listing: Listing, column: Column) -> Listing:
    return replace(listing, columns=[other for other in listing.columns if other is not column])


def in_a_list(listing: Listing, data: Any, how: Reading) -> Paired:
    column = _mask_column(listing, how)
    paths = Paths(str(existing(how.layout.mask_root)) if how.layout.mask_root else listing.store.root, False)
    names = list(map(paths.name, column.values))
    has = [paths.exists(name) and bool(name) for name in names]
    for at, name in enumerate(names):
        if not has[at] and name not in _NO_MASK:
            raise UserError(
                f"{listing.where(column.first_row(at))}: the mask {os.path.join(paths.root, name)} does not exist. "
                "Correct the cell, or give the masks' folder as --mask_root."
            )
    rows = np.where(column.per_row(has, False), column.codes, -1)
    first: dict[str, int] = {}
    for row, (name, own) in enumerate(zip(listing.names, rows.tolist())):
        if first.setdefault(os.path.normpath(name), own) != own:
            raise UserError(f"{listing.where(row)}: {name} has another mask in a row above. Merge them into one file.")
    return Paired(_without(listing, column), loose_masks(paths.root, Names.of(names)), rows)


def columns_in_tables(listing: Listing, how: Reading) -> list[Column]:
    """Columns of masks in tables that lie among the files, as Hugging Face's `metadata.csv` does."""
    given = (how.layout.mask_column or "").casefold()
    able = [c for c in listing.columns if c.origin == "table" and _names_files(c) and not how.layout.mask_root]
    return [c for c in able if (c.heading.casefold() == given if given else has_mask_word(c.heading))]


def in_a_table(listing: Listing, data: Any, how: Reading) -> Paired:
    """A cell is relative to its table, which lies in the image's folder or above it."""
    if len(columns := columns_in_tables(listing, how)) > 1:
        raise UserError(f"Name the column of masks with --mask_column: {abbreviate([c.name for c in columns])}.")
    column, row_of = columns[0], {name: row for row, name in enumerate(listing.names)}
    rows = np.full(len(listing), -1)
    for row, cell in enumerate(column.per_row(column.values, "").tolist()):
        if cell not in _NO_MASK:
            folders = PurePosixPath(listing.names[row]).parents
            able = (posixpath.normpath(folder / cell.replace("\\", "/")) for folder in folders)
            if (found := next(filter(row_of.__contains__, able), None)) is None:
                raise UserError(f"The table in {listing.origin} names the mask {cell}, which is not there. Correct it.")
            rows[row] = row_of[found]
    log.info("Masks: %s.", column.title)
    is_mask = np.isin(np.arange(len(listing)), rows)
    rows = np.where(rows < 0, -1, is_mask.cumsum()[rows] - 1)[~is_mask]
    return Paired(_without(listing, column).without(is_mask, "masks"), listing.without(~is_mask, "images"), rows)


def in_parquet(listing: Listing, data: Any, how: Reading) -> Paired:
    column = _mask_column(listing, how)
    masks = list_data(data, how._replace(layout=how.layout.replace(path_column=column.heading)), False)
    has = np.array([masks.store.size(row, "") > 0 for row in range(len(masks))])
    return Paired(_without(listing, column), masks, np.where(has, np.arange(len(has)), -1))


def in_items(listing: Listing, data: Any, how: Reading) -> Paired:
    store = listing.store
    assert isinstance(store, DatasetItems)
    has = np.array([store.mask(row) is not None for row in range(len(listing))])
    for row in np.flatnonzero(has)[:_CHECKED_TWICE].tolist() * 2:
        if not np.array_equal(np.asarray(store.mask(row)), np.asarray(store.mask(row))):
            raise UserError(
                f"{listing.path(row)} has another mask each time that it is read, so image and mask would not match. "
                "Give the data set without random transforms: maskwork crops and flips both together."
            )
    return Paired(listing, listing, np.where(has, np.arange(len(has)), -1))
