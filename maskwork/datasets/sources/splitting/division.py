"""Dividing the data into the samples that a model learns from and those that judge it."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.tasks import VALIDATION_SHARE
from maskwork.datasets.sources.base import Splits
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.groups import leaking_columns
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import SPLIT_NAMES, TEST, TRAIN, UNUSED, VALIDATION
from maskwork.datasets.sources.splitting.copies import Copies, find_copies
from maskwork.datasets.sources.splitting.hold_out import hold_out
from maskwork.datasets.sources.splitting.manifest import HELD_OUT, NOT_USED, TRAINED, Manifest
from maskwork.datasets.targets.cells import HOW_TO_LABEL
from maskwork.errors import UserError
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)

_USUAL = Reading()


class Division(NamedTuple):
    catalog: Catalog
    train: np.ndarray  # rows
    held: np.ndarray
    names: list[str]  # of the model's outputs
    warnings: Sequence[str] = ()  # why the score may flatter
    sizes: np.ndarray | None = None  # of the files, where labels are learned
    is_copied: bool = False  # whether all that is held out is trained on too

    def splits(self) -> Splits:
        """Validation samples whose labels do not fit the training samples' are left out."""
        held = self.catalog.source(self.held, self.names)
        is_usable = len(held) > 0 and (not self.names or held.targets.labelled().all())
        return Splits(self.catalog.source(self.train, self.names), held if is_usable else None)

    def manifest(self) -> Manifest:
        roles = np.full(len(self.catalog), NOT_USED, np.uint8)
        roles[self.held], roles[self.train] = NOT_USED if self.is_copied else HELD_OUT, TRAINED
        return Manifest.of(self.catalog, roles, self.sizes)


def divide(
    data: Any,
    how: Reading = _USUAL,
    *,
    labelled: bool = False,
    validation_share: float = VALIDATION_SHARE,
    manifest: Manifest | None = None,
) -> Division:
    """With `labelled`, labels are required, and data without a validation split gets a seeded one.

    A run that is resumed holds out what its `manifest` says.
    """
    catalog = read_catalog(data, how, labelled, manifest)
    if not labelled:
        _describe(division := as_split(catalog, None))
        return division
    if len(held := catalog.rows(VALIDATION)):
        if validation_share != VALIDATION_SHARE:
            log.info("Not used where the data has a validation split: validation_share.")
    elif manifest and manifest.has_samples_of(catalog) and HELD_OUT in manifest.roles:
        whole = _labelled(catalog, held, None)  # the model has an output for a rare label that is only held out
        train, held = (whole.train[manifest.roles[whole.train] == role] for role in (TRAINED, HELD_OUT))
        return _remove_leaks(whole._replace(train=train, held=held), how, is_seeded=False)
    return divide_labelled(catalog, how, held, validation_share)


def as_split(catalog: Catalog, share: float | None) -> Division:
    """With no search for leaks. Labels are required if there is a `share` to hold out."""
    if share is not None:
        return _labelled(catalog, catalog.rows(VALIDATION), share)
    train = _training_rows(catalog)
    return Division(catalog, train, catalog.rows(VALIDATION), catalog.targets.take(train).names_in_use())


def _training_rows(catalog: Catalog) -> np.ndarray:
    if not len(rows := catalog.rows(TRAIN)):
        raise UserError(
            f"{catalog.listing.origin} has no training split, only others ({catalog.path(0)}). "
            "Add one named `train`, or give --no_find_splits."
        )
    return rows


def divide_labelled(
    catalog: Catalog, how: Reading, held: np.ndarray, share: float | None = VALIDATION_SHARE
) -> Division:
    """It trains on the training split, less the rows that are `held`. Without any, that `share` of it is held out."""
    return _remove_leaks(_labelled(catalog, held, share), how, is_seeded=not len(held) and share is not None)


def _labelled(catalog: Catalog, held: np.ndarray, share: float | None) -> Division:
    origin, train = catalog.listing.origin, _training_rows(catalog)
    train = labelled_rows(catalog, train[~np.isin(train, held)] if len(held) else train, origin)
    learned = catalog.targets.take(train)
    learned.check_learnable(origin)
    names = learned.names_in_use()
    if len(held):
        held = labelled_rows(catalog, held, f"The {_split_of(catalog, held)} split of {origin}")
        check_names(catalog, held, names, "the training split")
    elif share is not None:
        is_held = hold_out(catalog, train, share)
        train, held = train[~is_held], train[is_held]
    return Division(catalog, train, held, names)


def _remove_leaks(division: Division, how: Reading, is_seeded: bool) -> Division:
    catalog, train, held = division[:3]
    is_held = np.zeros(len(catalog), bool)
    is_held[held] = True
    test = np.flatnonzero((catalog.splits == TEST) & ~is_held)
    copies = find_copies(catalog.listing, train, np.concatenate([held, test]), how.cache_dir)
    if is_seeded:
        train, held = _with_copies_together(catalog, train, held, copies)
    warnings, is_copied = [], False
    for rows in (held, test):
        check_groups(catalog, train, rows)
        copied, originals = _copies_among(rows, train, copies)
        if len(copied):
            pairs = [_pair(catalog, *pair) for pair in zip(copied, originals)]
            warnings.append(
                f"{len(copied):,} of the {len(rows):,} {_split_of(catalog, rows)} samples are also in the training "
                f"split, by path or by content: {abbreviate(pairs)}."
            )
        if len(copied) and rows is held:
            # A copy with another label does not flatter, and shows a mistake that the user should see.
            same = copied[[catalog.targets.text(a) == catalog.targets.text(b) for a, b in zip(copied, originals)]]
            is_copied = len(same) == len(held)
            held = held if is_copied else held[~np.isin(held, same)]
            warnings[-1] += (
                " So validation says nothing of new samples."
                if is_copied
                else f" The {len(same):,} that have the same label there are not scored."
            )
    if catalog.groups is None:
        warnings += leaking_columns(catalog, train, np.concatenate([held, test]))
    for warning in warnings:
        log.warning("%s", warning)
    if is_seeded:
        by = "in whole groups" if catalog.groups else "evenly by label"
        log.info("The data has no validation split, so %d samples are held out, %s.", len(held), by)
    _describe(division := Division(catalog, train, held, division.names, warnings, copies.sizes, is_copied))
    return division


def _pair(catalog: Catalog, copy: int, original: int) -> str:
    first, second = catalog.listing.names[copy], catalog.listing.names[original]
    return first if first == second else f"{first} is {second}"


def _copies_among(rows: np.ndarray, train: np.ndarray, copies: Copies) -> tuple[np.ndarray, np.ndarray]:
    """Those of `rows` that are trained on too, and a training row for each."""
    twin = np.full(len(copies.firsts), -1)
    twin[copies.firsts[train]] = train
    originals = twin[copies.firsts[rows]]
    return rows[originals >= 0], originals[originals >= 0]


def _with_copies_together(
    catalog: Catalog, train: np.ndarray, held: np.ndarray, copies: Copies
) -> tuple[np.ndarray, np.ndarray]:
    """Copies go to the side of the first of them. Groups stay as they are, and no side is emptied."""
    copied = _copies_among(held, train, copies)[0]
    if catalog.groups or not len(copied):
        return train, held
    rows = np.sort(np.concatenate([train, held]))
    _, first, which = np.unique(copies.firsts[rows], return_index=True, return_inverse=True)
    is_held = np.isin(rows, held)[first][which]
    if is_held.all() or not is_held.any():
        is_held = which == which[np.isin(rows, held)][0]
    if is_held.all():
        return train, held
    log.warning("The data repeats files, such as %s. Each stays on one side with its repeats.", catalog.path(copied[0]))
    return rows[~is_held], rows[is_held]


def check_groups(catalog: Catalog, train: np.ndarray, others: np.ndarray) -> None:
    if catalog.groups and len(shared := np.intersect1d(catalog.groups.codes[train], catalog.groups.codes[others])):
        # Without splits, folders called `train` and `test` would be the classes. A pack's splits are fixed.
        afresh = catalog.listing.splits is None and all(column.origin != "place" for column in catalog.label_columns)
        cure = "give --no_find_splits" if afresh else "put the data together without splits,"
        raise UserError(
            f"{catalog.listing.origin} has {pluralise(len(shared), 'group')} in the training split and in the "
            f"{_split_of(catalog, others)} split: {abbreviate([catalog.groups.values[group] for group in shared])}. "
            f"Move each to one side, or {cure} to split it afresh by its groups."
        )


def _split_of(catalog: Catalog, rows: np.ndarray) -> str:
    return "test" if catalog.splits[rows[0]] == TEST else "validation"


def labelled_rows(catalog: Catalog, rows: np.ndarray, what: str) -> np.ndarray:
    if catalog.fault:
        raise UserError(catalog.fault)
    has_label = catalog.targets.labelled()[rows]
    strays = rows[~has_label]
    if len(strays) == len(rows):
        how = catalog.unlabelled or HOW_TO_LABEL
        raise UserError(f"{what} has no labels: files such as {catalog.path(rows[0])} have none. {how}")
    if len(strays):
        log.warning(
            "Leaving out %s with no label, such as %s.", pluralise(len(strays), "sample"), catalog.path(strays[0])
        )
    return rows[has_label]


def check_names(catalog: Catalog, rows: np.ndarray, names: Sequence[str], owner: str) -> None:
    if unknown := catalog.targets.take(rows).names_beyond(names):
        example = next((row for row in rows.tolist() if unknown[0] in catalog.targets.text(row)), rows[0])
        found, wanted = (abbreviate([repr(name) for name in own]) for own in (unknown, names))
        raise UserError(
            f"The validation data has labels that {owner} lacks: {found} (see {catalog.path(example)}). "
            f"Labels are matched by name, so give those files one of {wanted}, or remove them."
        )


def _describe(division: Division) -> None:
    """Every sample is counted once."""
    catalog, train, held = division[:3]
    rest = np.ones(len(catalog), bool)
    rest[train] = rest[held] = False
    left = np.bincount(catalog.splits[rest], minlength=len(SPLIT_NAMES))
    counts = {"train": len(train), "validation": 0, "test": left[TEST]}
    counts[_split_of(catalog, held) if len(held) else "validation"] += len(held)
    counts.update({"left out": left[TRAIN] + left[VALIDATION], "outside the splits": left[UNUSED]})
    if left[UNUSED]:
        log.info(
            "Not using %d samples outside the splits, such as %s.", left[UNUSED], catalog.path(catalog.rows(UNUSED)[0])
        )
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    log.info("Samples: %s. %s", listed, catalog.targets.take(train).with_names(division.names).describe())
