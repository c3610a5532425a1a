"""Dividing the data into the samples that a model learns from and those that judge it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.tasks import VALIDATION_SHARE
from maskwork.datasets.sources.base import Source, Splits
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.find import UNDO, linked
from maskwork.datasets.sources.links.memory import Memory
from maskwork.datasets.sources.links.sets import linked_to
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import SPLIT_NAMES, TEST, TRAIN, UNUSED, VALIDATION
from maskwork.datasets.sources.splitting.hold_out import hold_out
from maskwork.datasets.sources.splitting.manifest import HELD_OUT, NOT_USED, TRAINED, Manifest
from maskwork.datasets.sources.splitting.regions import into_regions
from maskwork.datasets.targets.cells import HOW_TO_LABEL
from maskwork.errors import UserError
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)

_USUAL, _NOTHING = Reading(), Memory()


class Start(NamedTuple):
    """What is known of the weights that a run starts from."""

    manifest: Manifest | None = None
    memory: Memory = _NOTHING  # of the labels that their encoder has learned


_NO_START = Start()


class Division(NamedTuple):
    catalog: Catalog
    train: np.ndarray  # rows
    held: np.ndarray
    names: list[str]  # of the model's outputs

    def splits(self) -> Splits:
        """Validation samples whose labels do not fit the training samples' are left out."""
        held: Source = self.catalog.source(self.held, self.names)
        train: Source = self.catalog.source(self.train, self.names)
        if regions := self.catalog.regions:
            own = regions.source(train, held=True) if regions.is_held.any() else held
            train, held = regions.source(train, held=False), own
        is_usable = len(held) > 0 and (not self.names or held.targets.labelled().all())
        return Splits(train, held if is_usable else None)

    def manifest(self, earlier: Memory = _NOTHING) -> Manifest:
        roles = np.full(len(self.catalog), NOT_USED, np.uint8)
        roles[self.held], roles[self.train] = HELD_OUT, TRAINED
        return Manifest.of(self.catalog, roles, earlier)


def divide(
    data: Any,
    how: Reading = _USUAL,
    *,
    labelled: bool = False,
    validation_share: float = VALIDATION_SHARE,
    manifest: Manifest | None = None,
    start: Start = _NO_START,
) -> Division:
    """With `labelled`, labels are required, and data without a validation split gets a seeded one.

    A run that is resumed holds out what its `manifest` says.
    """
    catalog = read_catalog(data, how, labelled, manifest)
    if not labelled:
        _describe(division := as_split(catalog, None))
        return division
    if len(held := catalog.rows(VALIDATION)) and validation_share != VALIDATION_SHARE:
        log.info("Not used where the data has a validation split: validation_share.")
    whole = _labelled(catalog, held, None)  # the model has an output for a rare label that is only held out
    if manifest is None:
        return _without_leaks(whole, how, validation_share, start)
    roles = manifest.roles_by_name(catalog, whole.train)
    if roles is not None and HELD_OUT in roles:
        whole = whole._replace(train=whole.train[roles == TRAINED], held=whole.train[roles == HELD_OUT])
    elif (roles := manifest.roles_by_name(catalog, whole.held)) is not None and HELD_OUT in roles:
        whole = whole._replace(held=whole.held[roles == HELD_OUT])
    return _without_leaks(whole, how, validation_share, Start(manifest, manifest.earlier))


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
    catalog: Catalog, how: Reading, held: np.ndarray, share: float | None = VALIDATION_SHARE, start: Start = _NO_START
) -> Division:
    """It trains on the training split, less the rows that are `held`. Without any, that `share` of it is held out."""
    return _without_leaks(_labelled(catalog, held, None), how, share, start)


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


def _without_leaks(division: Division, how: Reading, share: float | None, start: Start) -> Division:
    """Nothing is held out that is linked to a training sample, or to one that the starting weights have learned."""
    catalog, train, held, names = division
    catalog = linked(catalog, how, known=start.manifest.sets_for(catalog) if start.manifest else None)
    seen, origin = np.zeros(len(catalog), bool), catalog.listing.origin
    if how.layout.find_links and (len(start.memory.digests) or len(start.memory.thumbnails) or start.memory.marks):
        catalog = replace(catalog, seen=(seen := start.memory.seen_in(catalog)))
    is_leaked = linked_to(np.isin(np.arange(len(catalog)), train), catalog.sets_of(np.arange(len(catalog)))) | seen
    for rows in (held, np.setdiff1d(catalog.rows(TEST), held)):
        if len(leaked := rows[is_leaked[rows]]):
            what, examples = _split_of(catalog, rows), abbreviate(list(catalog.listing.names.take(leaked)))
            log.warning(
                f"{len(leaked):,} of the {len(rows):,} {what} samples are linked to samples that are trained on, so "
                f"they are not scored: {examples}."
            )
    if len(held) and is_leaked[held].all() and catalog.splits[held[0]] == TEST:
        raise UserError(f"All test samples of {origin} are linked to training samples. Give others. {UNDO}")
    is_single = how.layout.has_masks and how.tiling.tile and len(train) == 1
    own = start.manifest.regions_of(catalog, train) if start.manifest and is_single else None
    if seen[train].all() and is_leaked[held].all() and not (own and own.is_held.any() and share is not None):
        raise UserError(
            f"The starting weights were fine-tuned on all of {origin}, or on samples linked to it, so nothing is left "
            "to score. Add new samples, start from other weights, or give --no_find_links to score these all the same."
        )
    held = held[~is_leaked[held]]
    if is_single and (share is None or not len(held)):
        part = 0 if len(held) else share or VALIDATION_SHARE
        own = own if own and own.is_held.any() == bool(part) else None
        catalog = replace(catalog, regions=into_regions(catalog.source(train), how.tiling, part, own))
    elif not len(held) and share is not None:
        held = train[~seen[train]]
        if len(held) > 2 * share * len(train) or len(held) == len(train):
            held = held[hold_out(catalog, held, share * (len(train) / len(held)))]
        train = train[~np.isin(train, held)]
        by = "evenly by label" if catalog.sets_of(division.train) is None else "in whole groups"
        log.info("The data has no validation split to score, so %d samples are held out, %s.", len(held), by)
    _describe(division := Division(catalog, train, held, names))
    return division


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
        count, why = pluralise(len(strays), "sample"), catalog.unused_labels
        log.warning("Leaving out %s with no label, such as %s.%s", count, catalog.path(strays[0]), why and f" {why}")
    return rows[has_label]


def check_names(catalog: Catalog, rows: np.ndarray, names: Sequence[str], owner: str) -> None:
    if unknown := catalog.targets.take(rows).names_beyond(names):
        example = next((row for row in rows.tolist() if unknown[0] in catalog.targets.text(row)), rows[0])
        found, wanted = (abbreviate([repr(name) for name in own]) for own in (unknown, names))
        raise UserError(
            f"The validation data has labels that {owner} lacks: {found} (see {catalog.path(example)}). "
            f"Labels are matched by name, so give those files one of {wanted}, or remove them."
            + catalog.targets.how_to_ignore(unknown)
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
