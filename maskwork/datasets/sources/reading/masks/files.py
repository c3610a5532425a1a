"""Where the masks are, in each kind of container."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Callable, NamedTuple

import numpy as np

from maskwork.datasets.decode.images import tiled_tiff_at
from maskwork.datasets.decode.mask_images import MaskImage, as_mask
from maskwork.datasets.feature_store import key_of
from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.index import index_files
from maskwork.datasets.sources.containers.listing import Books, Listing
from maskwork.datasets.sources.containers.lists.paths import Paths
from maskwork.datasets.sources.containers.loose_files import LooseFiles, existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import ARRAY, IMAGE, Names, are_pictures, kind_of
from maskwork.datasets.sources.reading.masks.pairs import ending_in, masks_among, pair_up
from maskwork.datasets.sources.reading.masks.recognise import are_flat, find_masks
from maskwork.datasets.targets.columns import Column
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.geometry import Size
from maskwork.notices import notices_off
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)

HOW_TO_GIVE_MASKS = (
    "Put a mask for each image in a folder such as `masks` beside `images`, under the same name; or name their "
    "folder with --mask_root, or a list's column with --mask_column."
)
_NO_MASK = ("", "NA", "N/A", "NaN", "nan", "null", "None")
_CHECKED_TWICE = 4  # items of a Dataset


@dataclass
class ListedMasks:
    images: Listing
    masks: Listing
    rows: np.ndarray  # for each image its row among the masks, or -1
    has: np.ndarray  # an image that has no such row has an empty mask
    cache: Path | None

    def name(self, row: int) -> str:
        is_own = self.rows[row] >= 0 and self.masks.path(self.rows[row]) != self.images.path(row)
        return self.masks.path(self.rows[row]) if is_own else f"of {self.images.path(row)}"

    def open(self, row: int) -> MaskImage:
        if (own := int(self.rows[row])) < 0:
            return MaskImage.of(np.broadcast_to(np.uint8(0), (*self.image_size(row), 1)))
        store, path = self.masks.store, self.masks.path(own)
        if isinstance(store, DatasetItems):
            return as_mask(store.mask(own), self.name(row))
        return as_mask(path if os.path.isfile(path) else store.read(own, path), self.name(row))

    def is_assumed(self, row: int) -> bool:
        return bool(self.rows[row] < 0)

    def image_size(self, row: int) -> Size:
        path = self.images.path(row)
        image = tiled_tiff_at(path) or self.images.store.open(row, path)
        return image.height, image.width

    def identity(self, row: int) -> str | None:
        own, image = int(self.rows[row]), self.images.store.identity(row, self.images.path(row))
        mask = "empty" if own < 0 else self.masks.store.identity(own, self.masks.path(own))
        return image and mask and image + mask


class Paired(NamedTuple):
    images: Listing
    masks: Listing
    rows: np.ndarray

    def files(self, splits: np.ndarray, how: Reading) -> ListedMasks:
        """A split in which no image has a mask, as a test split may be, has no labels."""
        has = self.rows >= 0
        if not has.any():
            raise UserError(f"{self.images.origin} has no masks. {HOW_TO_GIVE_MASKS}")
        lacks = ~has & np.isin(splits, splits[has])
        if lacks.any() and not how.layout.missing_masks:
            raise UserError(
                f"{pluralise(lacks.sum(), 'image')} of {self.images.origin} without a mask, such as "
                f"{self.images.path(int(lacks.argmax()))}. Add the masks; or give --missing_masks skip to leave such "
                "images out, or --missing_masks empty if they show only the class 0."
            )
        if how.layout.missing_masks == "empty":
            _check_none_is_mislaid(self, lacks)
        images, masks = (replace(one, columns=[]) for one in self[:2])
        cache = cache_folder(how.cache_dir) / f"masks-{key_of(images.origin, masks.origin)}.json"
        return ListedMasks(images, masks, self.rows, has | (lacks & (how.layout.missing_masks == "empty")), cache)


def _check_none_is_mislaid(found: Paired, lacks: np.ndarray) -> None:
    spare = np.setdiff1d(np.arange(len(found.masks)), found.rows)
    if lacks.any() and len(spare) and found.images.books.unit == "file":
        raise UserError(
            f"--missing_masks empty would say that {found.images.path(int(lacks.argmax()))} shows nothing, but the "
            f"mask {found.masks.path(spare[0])} has no image. Name such masks as their images, or remove them."
        )


def paired(listing: Listing, data: Any, how: Reading, labelled: bool) -> Paired:
    """Unless it is wanted `labelled`, data need have no masks, and only what also looks like one is left out."""
    way: Callable[[Listing, Any, Reading], Paired] = _by_name
    if isinstance(listing.store, DatasetItems):
        way = _in_items
    elif listing.books.unit == "row" and (how.layout.mask_column or _mask_columns(listing)):
        way = _in_a_list if listing.lines is not None else _in_parquet
    elif _in_tables(listing, how):
        way = _in_a_table
    if labelled:
        return way(listing, data, how)
    if way in (_by_name, _in_a_table) and how.layout.mask_files != "keep":
        with contextlib.suppress(UserError), notices_off():
            found = way(listing, data, how)
            used = found.rows[found.rows >= 0]
            if how.layout.mask_root or (len(used) and are_flat(found.masks, used)):
                return found
        listing = listing.without(find_masks(listing), "masks")
    return Paired(listing, listing, np.full(len(listing), -1))


def _by_name(listing: Listing, data: Any, how: Reading) -> Paired:
    ending, root = how.layout.mask_column or "", how.layout.mask_root
    if root:
        masks = _folder(existing(root), how)
        files, among = _whole_paths(listing), _whole_paths(masks)
        is_mask = np.array(list(map(set(among).__contains__, files)))
        is_mask = _named_as_masks(listing, ending) if is_mask.all() else is_mask | _in_mask_folders(listing)
        own = set(itertools.compress(files, ~is_mask))
        masks = masks.without(np.array(list(map(own.__contains__, among)), bool), "images")
    else:
        is_mask = _named_as_masks(listing, ending)
        masks = listing.without(~is_mask, "images")
    if ending:
        masks = masks.without(~ending_in(list(masks.names), ending), "others")
    if is_mask.all() or not len(masks):
        lacking = f"masks whose names end in {ending!r}" if ending else "masks"
        raise UserError(f"{root or listing.origin} has no {lacking} beside its images. {HOW_TO_GIVE_MASKS}")
    images = listing.without(is_mask, "masks")
    rows = pair_up(list(images.names), list(masks.names), ending)
    if rows.max() < 0:
        raise UserError(
            f"No mask, such as {masks.path(0)}, has the name of exactly one image, such as {images.path(0)}. Name "
            "them alike, as 7.jpg and 7.png or 7_mask.png, or give a list with a column for each."
        )
    if len(spare := np.setdiff1d(np.arange(len(masks)), rows)):
        log.warning("Not used: %s without an image, such as %s.", pluralise(len(spare), "mask"), masks.path(spare[0]))
    return Paired(images, masks, rows)


def _named_as_masks(listing: Listing, ending: str) -> np.ndarray:
    return masks_among(listing) | (ending_in(list(listing.names), ending) if ending else False)


def _whole_paths(listing: Listing) -> list[str]:
    """Through links to folders, but not those to files."""
    real = functools.lru_cache(None)(os.path.realpath)
    parts = (os.path.split(listing.path(row)) for row in range(len(listing)))
    return [os.path.join(real(folder), name) for folder, name in parts]


def _in_mask_folders(listing: Listing) -> np.ndarray:
    found = np.array([any(map(has_mask_word, place)) for place in listing.places])[listing.place_of]
    return found & ~found.all()


def _loose(root: str, names: Names) -> Listing:
    return Listing(
        root, LooseFiles(root, False), names, Books("file", len(names)), [()], np.zeros(len(names), np.int32)
    )


def _folder(root: Path, how: Reading) -> Listing:
    if not root.is_dir():
        raise UserError(f"mask_root {root} is not a folder.")
    index = index_files(root, how.cache_dir)
    return _loose(str(root), index.names.take(are_pictures(index.kinds)))


def _names_files(column: Column) -> bool:
    return column.origin == "paths" or any(kind_of(cell) in (IMAGE, ARRAY) for cell in column.values[:8])


def _mask_columns(listing: Listing) -> list[Column]:
    able = list(filter(_names_files, listing.columns))
    return [column for column in able if has_mask_word(column.heading)] or able


def _mask_column(listing: Listing, how: Reading) -> Column:
    able = _mask_columns(listing)
    if given := how.layout.mask_column:
        able = [c for c in listing.columns if given.casefold() in (c.heading.casefold(), str(c.number))][:1]
    if len(able) != 1:
        listed = abbreviate([column.name for column in able or listing.columns]) or "none"
        raise UserError(f"Name the column of masks with --mask_column. {listing.origin} has these: {listed}.")
    log.info("Masks: %s.", able[0].title)
    return able[0]


def _without(listing: Listing, column: Column) -> Listing:
    return replace(listing, columns=[other for other in listing.columns if other is not column])


def _in_a_list(listing: Listing, data: Any, how: Reading) -> Paired:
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
    return Paired(_without(listing, column), _loose(paths.root, Names.of(names)), rows)


def _in_tables(listing: Listing, how: Reading) -> list[Column]:
    """Columns of masks in tables that lie among the files, as Hugging Face's `metadata.csv` does."""
    given = (how.layout.mask_column or "").casefold()
    able = [c for c in listing.columns if c.origin == "table" and _names_files(c) and not how.layout.mask_root]
    return [c for c in able if (c.heading.casefold() == given if given else has_mask_word(c.heading))]


def _in_a_table(listing: Listing, data: Any, how: Reading) -> Paired:
    """A cell is relative to its table, which lies in the image's folder or above it."""
    if len(columns := _in_tables(listing, how)) > 1:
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


def _in_parquet(listing: Listing, data: Any, how: Reading) -> Paired:
    column = _mask_column(listing, how)
    masks = list_data(data, how._replace(layout=how.layout.replace(path_column=column.heading)), False)
    has = np.array([masks.store.size(row, "") > 0 for row in range(len(masks))])
    return Paired(_without(listing, column), masks, np.where(has, np.arange(len(has)), -1))


def _in_items(listing: Listing, data: Any, how: Reading) -> Paired:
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
