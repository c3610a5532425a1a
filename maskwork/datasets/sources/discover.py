"""Cutting the data into the sources that a command needs."""

from __future__ import annotations

import collections
import logging
import os
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

from maskwork.config.schema.tasks import SPLITS, VALIDATION_SHARE
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Splits
from maskwork.datasets.sources.catalog import Catalog
from maskwork.datasets.sources.finding import Reading, existing, files_catalog, read_catalog
from maskwork.datasets.sources.folders import read_class_folders
from maskwork.datasets.sources.splits import SPLIT_NAMES, TEST, TRAIN, UNUSED, VALIDATION
from maskwork.errors import UserError, some

log = logging.getLogger(__name__)

_USUAL = Reading()
_HOW_TO_LABEL = "Put the files in one folder per class, or give a CSV list of paths and labels."


def open_splits(
    path: Any,
    how: Reading = _USUAL,
    *,
    labelled: bool = False,
    validation_share: float = VALIDATION_SHARE,
    on_test: bool = False,
) -> Splits:
    """The training and validation samples, labelled by the training samples' classes.

    With `labelled`, labels are required, and data without a validation split gets a seeded one. Without it nothing
    is held out or refused, and a validation split whose labels do not fit the training split's is left out.
    `on_test` puts the test split in the place of the validation split.
    """
    catalog, path = read_catalog(path, how, labelled), _called(path)
    train, validation = catalog.rows(TRAIN), _rows_of(catalog, "test", path) if on_test else catalog.rows(VALIDATION)
    if not len(train):
        raise UserError(
            f"{path} has no training split, only others ({catalog.path(0)}). "
            "Add one named `train`, or give --no_find_splits."
        )
    if len(unused := catalog.rows(UNUSED)):
        log.info("Not using %d samples outside the splits, such as %s.", len(unused), catalog.path(unused[0]))
    classes = catalog.classes_in(train)
    if labelled:
        train = _labelled_rows(catalog, train, str(path))
        if len(classes) < 2:
            raise UserError(f"{path} has only one class, {classes[0]!r}, and two are needed. {_HOW_TO_LABEL}")
        if len(validation):
            validation = _labelled_rows(catalog, validation, f"The validation split of {path}")
            _check_classes(catalog, validation, classes, "the training split")
            if validation_share != VALIDATION_SHARE:
                log.info("Not used where the data has a validation split: validation_share.")
        else:
            train, validation = _hold_out(catalog, train, validation_share)
            log.info("The data has no validation split, so %d samples are held out, evenly by class.", len(validation))
    _describe(catalog, {TRAIN: train, VALIDATION: validation, TEST: catalog.rows(TEST)}, classes)
    held_out = catalog.source(validation, classes)
    usable = len(held_out) > 0 and (not classes or held_out.labels.min() >= 0)
    return Splits(catalog.source(train, classes), held_out if usable else None)


def _called(data: Any) -> str:
    return str(data) if isinstance(data, (str, os.PathLike)) else "The data set"


def _describe(catalog: Catalog, splits: dict[int, np.ndarray], classes: Sequence[str]) -> None:
    counts = ", ".join(f"{len(rows):,} {SPLIT_NAMES[split]}" for split, rows in splits.items() if len(rows))
    sizes: collections.Counter[str] = collections.Counter()
    for label, size in enumerate(np.bincount(catalog.labels[splits[TRAIN]] + 1)[1:].tolist()):
        sizes.update(dict.fromkeys(catalog.names_in(label), size))
    named = [f"{name!r} ({sizes[name]:,})" for name in classes]
    log.info("Samples: %s. %s", counts, f"Classes: {some(named)}." if classes else "No classes.")


def open_validation(
    path: Any,
    how: Reading = _USUAL,
    *,
    classes: Sequence[str],
    validation_share: float | None = None,
    trained_on: str | None = None,
    unnamed: bool = False,
    split: str | None = None,
) -> Source:
    """What to evaluate a classifier of `classes` on.

    Without a `split` that is the validation split, or else what fine-tuning held out, or else the test split. The
    seeded split is made if `validation_share` is given and, with `trained_on`, its training part has that fingerprint.
    `unnamed` classes are only numbers. Unless the data's are those numbers, they stand for its classes in sorted order.
    """
    catalog, path = read_catalog(path, how), _called(path)
    seeded = _seeded_split(catalog, classes, validation_share, trained_on)
    if split is None and not len(catalog.rows(VALIDATION)) and seeded is None:
        split = "test" if len(catalog.rows(TEST)) else "all"
        used = (
            "its test split is used"
            if split == "test"
            else "all its samples are used, whether or not they were trained on"
        )
        log.info("%s has no validation split, so %s.", path, used)
    split = split or "validation"
    rows = _labelled_rows(
        catalog, _rows_of(catalog, split, path, seeded), path if split == "all" else f"The {split} split of {path}"
    )
    if unnamed and not set(catalog.classes_in(rows)) <= set(classes):
        count = len(classes)
        classes = catalog.classes if len(catalog.classes) == count else catalog.classes_in(rows)
        if len(classes) != count:
            raise UserError(
                f"The model's {count} classes have no names, and {path} has {len(classes)}, so they cannot be paired "
                'in sorted order. Name them in a file beside the weights: FILE.json with {"classes": [...]}.'
            )
        log.info("The model's classes have no names, so they are taken in sorted order: %s.", some(classes))
    _check_classes(catalog, rows, classes, "the model")
    return catalog.source(rows, classes)


def _seeded_split(
    catalog: Catalog, classes: Sequence[str], share: float | None, trained_on: str | None
) -> tuple[np.ndarray, np.ndarray] | None:
    rows = catalog.rows(TRAIN)
    if share is None or len(catalog.rows(VALIDATION)) or not len(rows := rows[catalog.labels[rows] >= 0]):
        return None
    train, held = _hold_out(catalog, rows, share)
    return (train, held) if trained_on in (None, catalog.source(train, classes).fingerprint) else None


def _rows_of(
    catalog: Catalog, split: str, path: str, seeded: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    if split not in SPLITS:
        raise UserError(f"split cannot be {split!r}: it is one of {', '.join(SPLITS)}.")
    found = {name: catalog.rows(number) for number, name in SPLIT_NAMES.items() if name in SPLITS}
    found["all"] = np.arange(len(catalog))
    if seeded is not None:
        found["train"], found["validation"] = seeded
        if split == "validation":
            log.info(
                "%s has no validation split, so the %d samples that fine-tuning held out are used.",
                path,
                len(seeded[1]),
            )
    if not len(found[split]):
        has = " or ".join(name for name, rows in found.items() if len(rows))
        raise UserError(f"{path} has no {split} split. Give --split {has}.")
    return found[split]


def open_split(
    path: Any,
    how: Reading,
    split: str,
    *,
    classes: Sequence[str] = (),
    validation_share: float | None = None,
    trained_on: str | None = None,
) -> Source:
    """One split, whether or not it has labels. The other arguments are those of `open_validation`."""
    share = validation_share if split in ("train", "validation") else None
    catalog = read_catalog(path, how, labelled=share is not None)
    rows = _rows_of(catalog, split, _called(path), _seeded_split(catalog, classes, share, trained_on))
    return catalog.source(rows, catalog.classes_in(rows))


def open_all(path: Any, how: Reading = _USUAL) -> Source:
    """Every sample of every split. A single image or video file works too."""
    return _whole(read_catalog(path, how, labelled=False))


def open_files(paths: Sequence[str], *, video: bool = False) -> Source:
    """Those files in that order, without labels. With `video`, a folder of frames counts as a file."""
    return _whole(files_catalog([os.fspath(path) for path in paths], video))


def index_folder(
    root: str | Path, *, is_valid_file: Callable[[str], bool] | None = None, cache_dir: str | Path | None = None
) -> Source:
    """Images whose class is their top-level folder. `is_valid_file` gets each path, and replaces the suffix test."""
    return _whole(read_class_folders(existing(root), is_valid_file, cache_dir))


def _whole(catalog: Catalog) -> Source:
    return catalog.source(np.arange(len(catalog)), catalog.classes)


def _labelled_rows(catalog: Catalog, rows: np.ndarray, what: str) -> np.ndarray:
    has_label = catalog.labels[rows] >= 0
    strays = rows[~has_label]
    if len(strays) == len(rows):
        how = catalog.unlabelled or _HOW_TO_LABEL
        raise UserError(f"{what} has no labels: files such as {catalog.path(rows[0])} have no class. {how}")
    if len(strays):
        log.warning("Leaving out %d samples that have no class, such as %s.", len(strays), catalog.path(strays[0]))
    return rows[has_label]


def _check_classes(catalog: Catalog, rows: np.ndarray, classes: Sequence[str], owner: str) -> None:
    unknown = sorted(set(catalog.classes_in(rows)) - set(classes))
    if unknown:
        example = next(row for row in rows if unknown[0] in catalog.names_in(catalog.labels[row]))
        found, wanted = (some([repr(name) for name in names]) for names in (unknown, classes))
        raise UserError(
            f"The validation data has classes that {owner} lacks: {found} (see {catalog.path(example)}). "
            f"Classes are matched by name, so sort those files into {wanted}, or remove them."
        )


def _hold_out(catalog: Catalog, rows: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Split each class, leaving a sample on both sides where it has two.

    Samples are ranked by a hash of their names, so adding a file moves at most one other across the split.
    """
    if not 0 < share < 1:
        raise UserError(f"validation_share is {share}, but must lie between 0 and 1. Try 0.1.")
    labels = catalog.labels[rows]
    if catalog.sets is not None:  # the sets of labels that are too rare to split are split together
        labels = np.where(np.bincount(labels)[labels] * share < 1, len(catalog.sets), labels)
    draws = Draws("validation split", 0, catalog.names.keys[rows]).bits() >> np.uint64(32)
    order = np.argsort(labels.astype(np.uint64) << np.uint64(32) | draws, kind="stable")
    sizes = np.bincount(labels)
    quotas = np.minimum(np.maximum(np.round(sizes * share), 1), sizes - 1)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = np.empty(len(rows), bool)
    held[order] = rank < np.repeat(quotas, sizes)
    if not held.any():
        raise UserError("There is no validation split, and no class has a second sample to hold out. Add more data.")
    return rows[~held], rows[held]
