"""Finding the masks: in a column of a list, of a table among the files or of Parquet, in a Dataset, or by name."""

from __future__ import annotations

import contextlib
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
from maskwork.datasets.sources.reading.masks.files import MaskFiles, loose_masks
from maskwork.datasets.sources.reading.masks.pairs import by_name
from maskwork.datasets.sources.reading.masks.recognise import are_flat, find_masks
from maskwork.datasets.targets.columns import Column
from maskwork.errors import UserError
from maskwork.notices import notices_off
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_NO_MASK = ("", "NA", "N/A", "NaN", "nan", "null", "None")
_CHECKED_TWICE = 4  # items of a Dataset


def paired(listing: Listing, data: Any, how: Reading) -> tuple[Listing, MaskFiles]:
    """The images, and their masks."""
    if isinstance(listing.store, DatasetItems):
        images, masks, rows = _in_items(listing, listing.store)
    elif _has_a_column(listing, how):
        column = _one_column(_able_columns(listing, how), listing)
        images = _without(listing, column)
        masks, rows = _in_parquet(column, data, how) if listing.lines is None else _in_a_list(column, listing, how)
    else:
        images, masks, rows = _among_files(listing, how)
    return images, MaskFiles(images.only_files(), masks.only_files(), rows)


def without_masks(listing: Listing, how: Reading) -> Listing:
    """Where labels are not wanted, data need have no masks, and only what also looks like one is left out."""
    if isinstance(listing.store, DatasetItems) or _has_a_column(listing, how) or how.layout.mask_files == "keep":
        return listing
    with contextlib.suppress(UserError), notices_off():
        images, masks, rows = _among_files(listing, how)
        if how.layout.mask_root or (rows.max() >= 0 and are_flat(masks, rows[rows >= 0])):
            return images
    return listing.without(find_masks(listing), "masks")


def _names_files(column: Column) -> bool:
    return column.origin == "paths" or any(kind_of(cell) in (IMAGE, ARRAY) for cell in column.values[:8])


def _has_a_column(listing: Listing, how: Reading) -> bool:
    return listing.books.unit == "row" and bool(how.layout.mask_column or _able_columns(listing, how))


def _able_columns(listing: Listing, how: Reading) -> list[Column]:
    if given := how.layout.mask_column:
        return [c for c in listing.columns if given.casefold() in (c.heading.casefold(), str(c.number))][:1]
    able = list(filter(_names_files, listing.columns))
    return [column for column in able if has_mask_word(column.heading)] or able


def _one_column(able: list[Column], listing: Listing) -> Column:
    if len(able) != 1:
        listed = abbreviate([column.name for column in able or listing.columns]) or "none"
        raise UserError(f"Name the column of masks with --mask_column. {listing.origin} has these: {listed}.")
    log.info("Masks: %s.", able[0].title)
    return able[0]


def _without(listing: Listing, column: Column) -> Listing:
    return replace(listing, columns=[other for other in listing.columns if other is not column])


def _in_a_list(column: Column, listing: Listing, how: Reading) -> tuple[Listing, np.ndarray]:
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
    return loose_masks(paths.root, Names.of(names)), rows


def _among_files(listing: Listing, how: Reading) -> MaskFiles:
    """By name, unless a table among the files has a column for them, as Hugging Face's `metadata.csv` may."""
    given = (how.layout.mask_column or "").casefold()
    able = [c for c in listing.columns if c.origin == "table" and _names_files(c) and not how.layout.mask_root]
    able = [c for c in able if (c.heading.casefold() == given if given else has_mask_word(c.heading))]
    return _in_a_table(_one_column(able, listing), listing) if able else by_name(listing, how)


def _in_a_table(column: Column, listing: Listing) -> MaskFiles:
    """A cell is relative to its table, which lies in the image's folder or above it."""
    row_of = {name: row for row, name in enumerate(listing.names)}
    rows = np.full(len(listing), -1)
    for row, cell in enumerate(column.per_row(column.values, "").tolist()):
        if cell not in _NO_MASK:
            folders = PurePosixPath(listing.names[row]).parents
            able = (posixpath.normpath(folder / cell.replace("\\", "/")) for folder in folders)
            if (found := next(filter(row_of.__contains__, able), None)) is None:
                raise UserError(f"The table in {listing.origin} names the mask {cell}, which is not there. Correct it.")
            rows[row] = row_of[found]
    is_mask = np.isin(np.arange(len(listing)), rows)
    rows = np.where(rows < 0, -1, is_mask.cumsum()[rows] - 1)[~is_mask]
    return MaskFiles(_without(listing, column).without(is_mask, "masks"), listing.without(~is_mask, "images"), rows)


def _in_parquet(column: Column, data: Any, how: Reading) -> tuple[Listing, np.ndarray]:
    masks = list_data(data, how._replace(layout=how.layout.replace(path_column=column.heading)), False)
    has = np.array([masks.store.size(row, "") > 0 for row in range(len(masks))])
    return masks, np.where(has, np.arange(len(has)), -1)


def _in_items(listing: Listing, store: DatasetItems) -> MaskFiles:
    has = np.array([store.mask(row) is not None for row in range(len(listing))])
    for row in np.flatnonzero(has)[:_CHECKED_TWICE].tolist() * 2:
        if not np.array_equal(np.asarray(store.mask(row)), np.asarray(store.mask(row))):
            raise UserError(
                f"{listing.path(row)} has another mask each time that it is read, so image and mask would not match. "
                "Give the data set without random transforms: maskwork crops and flips both together."
            )
    return MaskFiles(listing, listing, np.where(has, np.arange(len(has)), -1))
