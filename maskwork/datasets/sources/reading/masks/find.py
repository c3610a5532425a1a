"""Finding the masks: in a column of a list, of a table among the files or of Parquet, in a Dataset, by name, or in
annotations.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import posixpath
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, cast

import numpy as np

from maskwork.datasets.sources.containers.annotations.drawings import Drawings
from maskwork.datasets.sources.containers.annotations.reader import with_annotations
from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.lists.paths import Paths
from maskwork.datasets.sources.containers.loose_files import existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import ARRAY, IMAGE, Names, kind_of
from maskwork.datasets.sources.reading.masks.drawn import drawn_masks
from maskwork.datasets.sources.reading.masks.files import MaskFiles, loose_masks
from maskwork.datasets.sources.reading.masks.image_sets import with_listed_splits
from maskwork.datasets.sources.reading.masks.legends import read_legend
from maskwork.datasets.sources.reading.masks.mvtec import are_good, in_ground_truth
from maskwork.datasets.sources.reading.masks.pairs import by_name
from maskwork.datasets.sources.reading.masks.recognise import are_flat, find_masks
from maskwork.datasets.targets.columns import LABEL_HEADINGS, SPLIT_HEADINGS, Column, plain_heading
from maskwork.errors import UserError
from maskwork.notices import notices_off
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_NO_MASK = ("", "NA", "N/A", "NaN", "nan", "null", "None")
_CHECKED_TWICE = 4  # items of a Dataset


def paired(listing: Listing, data: Any, how: Reading) -> tuple[Listing, MaskFiles]:
    """The images, and their masks."""
    if isinstance(listing.store, DatasetItems):
        files = _in_items(listing, listing.store)
    elif (listing.drawings or listing.lines is not None) and (annotated := with_annotations(listing, how)):
        files = drawn_masks(annotated, how)
    elif _has_a_column(listing, how):
        columns = _able_columns(listing, how)
        if listing.lines is None:
            column = _one_column(columns, listing)
            files = MaskFiles(_without(listing, column), *_in_parquet(column, data, how))
        else:
            files = _in_a_list(_numbered_alike(columns, listing, how), listing, how)
    else:
        files = _in_a_folder(listing, how)
    images = with_listed_splits(files.images, how)
    if not files.drawings:
        files = files._replace(legend=read_legend(files.masks, how))
    if in_ground_truth(listing).any() and (is_good := are_good(images)).any():
        log.info("Good images show only the class 0. Only `test` has defects, so the splits are joined.")
        files, images = files._replace(are_empty=is_good), replace(images, splits=np.zeros(len(images), np.uint8))
    return images, files._replace(images=images.only_files(), masks=files.masks.only_files())


def without_masks(listing: Listing, how: Reading) -> Listing:
    """Where labels are not wanted, data need have no masks, and only what also looks like one is left out."""
    if isinstance(listing.store, DatasetItems) or _has_a_column(listing, how) or how.layout.mask_files == "keep":
        return listing
    with contextlib.suppress(UserError), notices_off():
        files = _in_a_folder(listing, how)
        rows = files.rows[files.rows >= 0]
        if how.layout.mask_root or files.drawings or (len(rows) and are_flat(files.masks, rows)):
            return with_listed_splits(files.images, how)
    return listing.without(find_masks(listing), "masks")


def _in_a_folder(listing: Listing, how: Reading) -> MaskFiles:
    """Mask files come before annotations, unless most images lack one and the annotations cover as many."""
    may_be_drawn = not (how.layout.mask_root or how.as_written)
    try:
        files = _among_files(listing, how)
    except UserError:
        if not (may_be_drawn and (annotated := with_annotations(listing, how))):
            raise
        return drawn_masks(annotated, how)
    count = 0 if "panoptic_" in files.masks.names[0] else (files.rows >= 0).sum()  # COCO's, with a colour per object
    if may_be_drawn and 2 * count <= len(files.rows):
        with contextlib.suppress(*[UserError] * bool(how.layout.missing_masks)):
            annotated = with_annotations(listing, how)
            if annotated and cast(Drawings, annotated.drawings).filled >= count + bool(how.layout.missing_masks):
                return drawn_masks(annotated, how)
    return files


def _names_files(column: Column) -> bool:
    return column.origin == "paths" or any(
        kind_of(name) in (IMAGE, ARRAY) for cell in column.values[:8] for name in _names_in(cell)
    )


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


def _numbered_alike(able: list[Column], listing: Listing, how: Reading) -> list[Column]:
    """The column of masks, and those with further masks of the same images, as `mask_2` has beside `mask`."""

    def unnumbered(column: Column) -> str:
        return re.sub(r"[\W_]*\d+$", "", column.heading).casefold()

    if how.as_written or len(kinds := set(map(unnumbered, able))) != 1 or "" in kinds:
        return [_one_column(able, listing)]
    first = _one_column(able[:1], listing)
    if how.layout.mask_column and unnumbered(first) != first.heading.casefold():
        return [first]
    return [first, *(c for c in listing.columns if c is not first and unnumbered(c) in kinds and _names_files(c))]


def _without(listing: Listing, *columns: Column) -> Listing:
    return replace(listing, columns=[one for one in listing.columns if all(one is not other for other in columns)])


def _in_a_list(columns: list[Column], listing: Listing, how: Reading) -> MaskFiles:
    """A row that gives a further mask of an image above is no sample of its own."""
    paths = Paths(str(existing(how.layout.mask_root)) if how.layout.mask_root else listing.store.root, False)
    names: list[str] = []
    cells = []
    for column in columns:
        found = list(map(paths.name, column.values))
        has = [paths.exists(name) and bool(name) for name in found]
        for at, name in enumerate(found):
            if not has[at] and name not in _NO_MASK:
                raise UserError(
                    f"{listing.where(column.first_row(at))}: the mask {os.path.join(paths.root, name)} does not exist. "
                    "Correct the cell, or give the masks' folder as --mask_root."
                )
        cells.append(np.where(column.per_row(has, False), column.codes + len(names), -1).tolist())
        names += found
    listing, in_rows = _without(listing, *columns), list(zip(*cells))
    said = [c for c in listing.columns if plain_heading(c.heading) in (*LABEL_HEADINGS, *SPLIT_HEADINGS)]
    firsts: dict[str, int] = {}
    own: dict[int, list[int]] = {}
    is_further = np.zeros(len(listing), bool)
    for row, name in enumerate(listing.names):
        first = firsts.setdefault(os.path.normpath(name), row)
        is_further[row] = in_rows[row] != in_rows[first]
        if is_further[row] and (other := next((c for c in said if c.codes[row] != c.codes[first]), None)):
            raise UserError(
                f"{listing.where(row)}: {name} has another mask in a row above, but {other.title} differs. Make those "
                "cells equal to have the masks merged, and give each class its own value in the masks."
            )
        if numbers := [number for number in in_rows[row] if number >= 0]:
            own[first] = list(dict.fromkeys([*own.get(first, ()), *numbers]))
    kept = (~is_further).cumsum() - 1
    of_first = (own.get(firsts[os.path.normpath(name)]) for name in listing.names)
    own = {int(kept[row]): numbers for row, numbers in enumerate(of_first) if numbers and not is_further[row]}
    images = listing.without(is_further, "with a further mask of an image") if is_further.any() else listing
    return MaskFiles.of(images, loose_masks(paths.root, Names.of(names)), own)


def _among_files(listing: Listing, how: Reading) -> MaskFiles:
    """By name, unless a table among the files has a column for them, as Hugging Face's `metadata.csv` may."""
    given = (how.layout.mask_column or "").casefold()
    able = [c for c in listing.columns if c.origin == "table" and _names_files(c) and not how.layout.mask_root]
    able = [c for c in able if (c.heading.casefold() == given if given else has_mask_word(c.heading))]
    return _in_a_table(_one_column(able, listing), listing) if able else by_name(listing, how)


def _in_a_table(column: Column, listing: Listing) -> MaskFiles:
    """A cell is relative to its table, which lies in the image's folder or above it."""
    row_of = {name: row for row, name in enumerate(listing.names)}

    def row_named(cell: str, image: int) -> int:
        folders = PurePosixPath(listing.names[image]).parents
        able = (posixpath.normpath(folder / cell.replace("\\", "/")) for folder in folders)
        if (found := next(filter(row_of.__contains__, able), None)) is None:
            raise UserError(f"The table in {listing.origin} names the mask {cell}, which is not there. Correct it.")
        return row_of[found]

    cells = enumerate(map(_names_in, column.per_row(column.values, "").tolist()))
    own = {row: [row_named(name, row) for name in names] for row, names in cells if names}
    is_mask = np.isin(np.arange(len(listing)), [number for numbers in own.values() for number in numbers])
    images, masks = (~is_mask).cumsum() - 1, is_mask.cumsum() - 1
    own = {int(images[row]): masks[numbers].tolist() for row, numbers in own.items() if not is_mask[row]}
    return MaskFiles.of(_without(listing, column).without(is_mask, "masks"), listing.without(~is_mask, "images"), own)


def _names_in(cell: str) -> list[str]:
    """Where several rows of a table name one image, its cell is a list."""
    names = [cell]
    with contextlib.suppress(ValueError):
        names = list(map(str, json.loads(cell))) if cell.startswith("[") else names
    return [name for name in names if name not in _NO_MASK]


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
