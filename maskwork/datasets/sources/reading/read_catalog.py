"""From any data to its catalog. The same files and cells mean the same in every container."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.folder_layout import read_layout
from maskwork.datasets.sources.reading.groups import read_groups
from maskwork.datasets.sources.reading.masks.mvtec import in_ground_truth
from maskwork.datasets.sources.reading.masks.recognise import find_masks
from maskwork.datasets.sources.reading.predictions import without_predictions
from maskwork.datasets.sources.reading.roles import Roles, find_roles, splits_in_columns
from maskwork.datasets.sources.reading.together import parts_of, together
from maskwork.datasets.sources.split_names import named_split
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.cells import HOW_TO_LABEL, LabelCells, NoLabels
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import Column, class_name, in_class_order, plain_heading
from maskwork.errors import UserError
from maskwork.notices import notices_off
from maskwork.wording import abbreviate, pluralise

if TYPE_CHECKING:
    from maskwork.datasets.sources.reading.masks.files import MaskFiles
    from maskwork.datasets.sources.splitting.manifest import Manifest

log = logging.getLogger(__name__)

_CAPTIONS = ("text", "prompt", "description", "objects")
_HOW_TO_MASK = "Give each a mask under the same name, with some pixels that are not ignored."


def read_catalog(data: Any, how: Reading, labelled: bool = True, manifest: Manifest | None = None) -> Catalog:
    """What is wrong with the labels is only noted in the catalog, since not every command needs them.

    If the data lists as it did for a run, that run's `manifest` has the catalog.
    """
    if len(parts := parts_of(data)) > 1 and not how.layout.has_masks:
        listing = together([_part(one, how, labelled) for one in parts], how.layout.label_column, how.targets.implied)
    else:
        listing = list_data(data, how, labelled)
    if manifest and (stored := manifest.catalog_in(listing, how.targets)):
        log.info("The data has not changed, so its labels, splits and groups are taken from the run.")
        return stored
    listed, masks = listing.fingerprint(), None
    if how.layout.has_masks:
        from maskwork.datasets.sources.reading.masks.find import paired, without_masks  # which imports torch

        if labelled:
            listing, masks = paired(listing, data, how)
        else:
            listing = without_masks(listing, how)
    return replace(catalog_of(listing, how, masks), listed=listed)


@notices_off()
def _part(data: str, how: Reading, labelled: bool) -> Catalog:
    """A column or a label that a flag names need not be in every part."""
    layout = how.layout.replace(group_column=None, group_pattern=None, good_label=None)
    with contextlib.suppress(UserError):
        return read_catalog(data, how._replace(layout=layout), labelled)
    layout = layout.replace(path_column=None, label_column=None, split_column=None)
    return read_catalog(data, how._replace(layout=layout), labelled)


def catalog_of(listing: Listing, how: Reading, masks: MaskFiles | None = None) -> Catalog:
    how = how._replace(layout=listing.with_own_settings(how.layout))
    mask = ""
    if how.layout.mask_files != "keep" and not how.layout.has_masks:
        if (is_mask := in_ground_truth(listing)).any():
            listing = listing.without(is_mask, "masks")
        elif (is_mask := find_masks(listing, how.known)).any():
            mask, listing = listing.path(int(is_mask.argmax())), listing.without(is_mask, "masks")
    listing, splits = _with_folders(listing, how)
    listing, predicted = (listing, "") if how.as_written else without_predictions(listing, how.layout.label_column)
    roles = find_roles(listing, how.layout)
    if roles.splits:
        in_columns = splits_in_columns(listing, roles)
        splits = np.maximum(splits, in_columns) if listing.lines is None else in_columns
    elif listing.lines is not None and splits.any():
        log.info(
            "Splits: the list has no column for them, so its files' folders decide. --no_find_splits turns that off."
        )
    cells = _label_cells(listing, roles, splits, how)
    cells = replace(cells, masks=masks, cache_dir=how.cache_dir, as_written=how.as_written, had_answers=bool(predicted))
    targets: Targets = Classes.none(len(listing))
    is_repeat, unlabelled, fault = np.zeros(len(listing), bool), "", ""
    try:
        targets, is_repeat = _with_repeats(how.targets.read(cells), listing, cells)
        unlabelled = _HOW_TO_MASK if masks else ""
    except NoLabels as error:
        unlabelled = listing.hint if listing.hint and str(error) == HOW_TO_LABEL else str(error)
    except UserError as error:
        fault = str(error)
    if mask and how.layout.mask_files == "auto" and not any(c.origin in ("member", "key") for c in cells.used):
        fault = _masks_are_no_classes(mask, listing, targets)
    read = (*cells.used, *roles.splits, roles.group)
    spare = [at for at, column in enumerate(listing.columns) if column not in read and column.origin != "place"]
    groups = read_groups(listing, roles.group, how.layout.group_pattern)
    if is_repeat.any():
        kept, listing = np.flatnonzero(~is_repeat), listing.without(is_repeat, "with a further label of a sample")
        targets, splits, groups = targets.take(kept), splits[kept], groups and groups.take(kept)
        texts = (f"{targets.text(row)}|" if has else "NA" for row, has in enumerate(targets.labelled().tolist()))
        merged = Column.of(cells.used[0].heading, texts, number=cells.used[0].number)  # for a pack to keep
        listing = replace(listing, columns=[merged if c.number == merged.number else c for c in listing.columns])
    log.info("%s", listing.books.balanced(len(listing)))
    if mask and how.layout.mask_files == "auto":
        log.info("Masks are left out. If those files are ordinary images, give --mask_files keep.")
    if spare:
        log.info("Columns that are not used: %s.", abbreviate([listing.columns[at].name for at in spare]))
    unused = [listing.columns[at] for at in spare]
    return Catalog(listing, targets, splits, groups, cells.used, unused, predicted or unlabelled, fault)


def _with_folders(listing: Listing, how: Reading) -> tuple[Listing, np.ndarray]:
    """The splits that folders give and, unless it is a list, their classes as a column."""
    if listing.splits is not None:
        return listing, listing.splits
    layout = read_layout(listing.places, how.layout.find_splits, unwrap=True, known=how.known)
    if listing.lines is None and layout.note:
        log.info("%s", layout.note)
    if listing.lines is None and (classes := in_class_order(layout.classes)):
        codes = Classes(layout.classes, listing.place_of).with_names(classes).numbers
        folders = Column.of_names("folder", classes, codes, origin="place")
        listing = replace(listing, columns=[*listing.columns, folders])
    return listing, layout.splits_in(listing)


def _label_cells(listing: Listing, roles: Roles, splits: np.ndarray, how: Reading) -> LabelCells:
    folders = next((c for c in listing.columns if (c.origin, c.heading) == ("place", "folder")), None)
    headed = roles.headed
    # A table among pictures often holds captions.
    others = [c for c in roles.others if listing.books.unit != "file" or plain_heading(c.heading) not in _CAPTIONS]
    says_little = folders and (len(folders.class_names) < 2 or all(map(named_split, folders.class_names)))
    if says_little and others and not how.known:
        folders = None
    is_numbered = headed and not headed.class_names and all(class_name(cell).isdecimal() for cell in headed.values)
    if folders and headed and headed.origin == "table" and is_numbered:
        pairs = np.unique(np.stack([folders.codes, headed.codes])[:, headed.codes >= 0], axis=1)
        if pairs.shape[1] == len(set(pairs[0])) == len(set(pairs[1])) > 1:  # they agree, and folders have names
            headed = None
    columns = roles.named, headed, folders, others
    return LabelCells(listing.origin, how.layout, how.known, splits, listing.where, *columns, table=listing.columns)


def _with_repeats(targets: Targets, listing: Listing, cells: LabelCells) -> tuple[Targets, np.ndarray]:
    """Also gives the rows that have become part of an earlier one. A list can name a file twice, as can its pack."""
    rows, firsts = np.arange(len(listing)), np.arange(len(listing))
    if not any(column.origin == "table" for column in cells.used):
        return targets, rows < 0
    able = rows
    if listing.lines is None:  # a list may spell a path in two ways; elsewhere, equal hashes narrow the search
        keys = np.sort(listing.names.keys)
        able = rows[np.isin(listing.names.keys, keys[1:][keys[1:] == keys[:-1]])]
    first: dict[tuple[str, int], int] = {}
    files = zip(map(os.path.normpath, listing.names.take(able)), cells.splits[able].tolist())
    firsts[able] = [first.setdefault(file, row) for row, file in zip(able.tolist(), files)]
    targets, merged = targets.with_repeats(firsts, listing.where) if len(first) < len(able) else (targets, False)
    if merged and len(cells.used) > 1:
        row = int((firsts != rows).argmax())
        raise UserError(f"{listing.where(row)}: the file has a row above too, and such rows differ. Keep one for each.")
    return targets, (firsts != rows) & merged


def _masks_are_no_classes(mask: str, listing: Listing, targets: Targets) -> str:
    can_skip, masks = len(targets.names_in_use()) > 1, pluralise(listing.books.others["masks"][0], "mask")
    return (
        f"{listing.origin} has {masks}, such as {mask}, and masks are not "
        f"classes. To learn them, give --target mask. {'To leave them out, give --mask_files skip. ' * can_skip}If "
        "they are ordinary images, give --mask_files keep."
    )
