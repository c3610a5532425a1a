"""The samples that `select` may offer, beside those that have labels and those that must stay unseen."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Any, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.tasks import FitConfig
from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.find import linked
from maskwork.datasets.sources.links.sets import joined, linked_to, pairs_of, sets_of
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.masks.find import paired
from maskwork.datasets.sources.reading.together import parts_of, together
from maskwork.datasets.sources.split_names import TEST, VALIDATION
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import LABEL_HEADINGS, Column, plain_heading
from maskwork.errors import UserError
from maskwork.jobs.fit.data import read_samples
from maskwork.jobs.training_record import TrainingRecord
from maskwork.notices import notices_off

_NO_COLUMNS = dict.fromkeys(["path_column", "label_column", "split_column", "group_column", "group_pattern"])


class Pool(NamedTuple):
    """The arrays have an entry for each of the `rows`, which name no file twice."""

    catalog: Catalog
    rows: np.ndarray
    sets: np.ndarray  # of linked samples
    is_labelled: np.ndarray  # and learned from
    is_held: np.ndarray  # of a validation or test split
    is_free: np.ndarray  # may be offered
    video: bool
    labels_in: list[str]  # the lists and folders that have labels


class _Part(NamedTuple):
    catalog: Catalog
    how: Reading
    has_label: np.ndarray
    is_offered: bool


def open_pool(config: FitConfig, record: TrainingRecord, video: bool) -> Pool:
    """A run's own data is read as it is now, so that labels count which were added since."""
    parts = _parts(config, record, video)
    catalog, how = _as_one([part.catalog for part in parts]), parts[0].how
    paths = list(catalog.listing.names.real_paths(catalog.listing.store.root))
    is_labelled = np.concatenate([part.has_label for part in parts])
    is_offered = np.concatenate([np.full(len(part.catalog), part.is_offered) for part in parts])
    is_held, manifest = np.isin(catalog.splits, (VALIDATION, TEST)), record.manifest if record.config else None
    if manifest:
        trained, held_out, _ = manifest.roles_in(catalog, np.arange(len(catalog)))
        of_its_test = manifest.names.take(np.flatnonzero(manifest.contents.get("splits") == TEST))
        tested = set(of_its_test.real_paths(manifest.root))
        is_labelled, is_held = is_labelled | trained, is_held | held_out | [path in tested for path in paths]
    files = sets_of(Column.of("", paths).codes, len(paths))
    is_labelled, is_held, is_offered = (linked_to(own, files) for own in (is_labelled, is_held, is_offered))
    rows = np.unique(files[is_offered | is_labelled | is_held])
    catalog = linked(catalog, how, rows)
    assert catalog.links
    sets, is_taken = joined(catalog.links.sets, pairs_of(files)), is_labelled | is_held
    if manifest and config.find_links:
        is_taken |= manifest.seen_in(catalog, trained)
    kinds = (is_labelled & ~is_held)[rows], is_held[rows], (is_offered & ~linked_to(is_taken, sets))[rows]
    labels_in = [part.catalog.listing.origin for part in parts[::-1] if part.has_label.any()]
    return Pool(catalog, rows, sets_of(sets[rows], len(rows)), *kinds, how.video, labels_in)


def _parts(config: FitConfig, record: TrainingRecord, video: bool) -> list[_Part]:
    parts: list[_Part] = []
    offered = parts_of(config.data_path)
    own = parts_of(record.config.data_path) if record.config and record.config.data_path else []
    for path in offered:
        how, catalog = _read(path, config, record, video, is_lenient=bool(parts))
        if not isinstance(catalog.listing.store, LooseFiles):
            raise UserError(f"A list cannot name the images inside {path}. Unpack them, and give their folder.")
        parts.append(_part(path, catalog, how, path in own, is_offered=True))
    for path in (path for path in own[::-1] if path not in offered):
        with contextlib.suppress(UserError), notices_off():  # its manifest still tells what the run has seen
            how, catalog = _read(path, config, record, parts[0].how.video, is_lenient=True)
            parts += [_part(path, catalog, how, True, is_offered=False)] * isinstance(catalog.listing.store, LooseFiles)
    return parts


def _read(
    path: str, config: FitConfig, record: TrainingRecord, video: bool, is_lenient: bool
) -> tuple[Reading, Catalog]:
    """With as many of the run's columns as it has. Only the first part must have those that flags name."""
    layouts: list[dict[str, Any]] = []
    for layout in record.layouts(path, config) if record.config else ():
        unlabelled = {name: value for name, value in layout.items() if name not in ("label_column", "split_column")}
        is_plain_folder = layout.get("label_column") == "label" and os.path.isdir(path)
        layouts += [unlabelled] if is_plain_folder else [layout, unlabelled]
    *others, last = (layouts or [{}]) + [_NO_COLUMNS] * is_lenient
    for layout in others:
        with contextlib.suppress(UserError):
            return read_samples(config.replace(data_path=path, **layout), video, labelled=False)
    return read_samples(config.replace(data_path=path, **last), video, labelled=False)


def _part(path: str, catalog: Catalog, how: Reading, was_learned: bool, is_offered: bool) -> _Part:
    """A pool's folders may be days or cameras, and so may a column that is filled throughout. They are no labels."""
    if how.layout.has_masks:
        return _Part(replace(catalog, label_columns=()), how, _have_masks(path, catalog, how), is_offered)
    tables = [column for column in catalog.label_columns if column.origin != "place"]
    are_meant = any(plain_heading(column.heading) in LABEL_HEADINGS or "" in column.values for column in tables)
    is_named = how.layout.label_column and (tables or how.layout.label_column == "folder")
    if not (was_learned or are_meant or is_named):
        catalog = replace(catalog, label_columns=(), spare_columns=[*catalog.spare_columns, *tables])
        return _Part(catalog, how, np.zeros(len(catalog), bool), is_offered)
    if catalog.fault:
        raise UserError(catalog.fault)
    return _Part(catalog, how, catalog.targets.labelled(), is_offered)


def _have_masks(path: str, catalog: Catalog, how: Reading) -> np.ndarray:
    how, drawn = how._replace(layout=how.layout.replace(missing_masks="skip")), set()
    with contextlib.suppress(UserError), notices_off():  # a pool need have none
        images, masks = paired(list_data(path, how, labelled=True), path, how)
        rows = masks.labelled_rows(np.zeros(len(images), np.uint8), "skip")
        drawn = set(images.names.take(np.array(rows, int)).real_paths(images.store.root))
    return np.array([file in drawn for file in catalog.listing.names.real_paths(catalog.listing.store.root)])


def _as_one(parts: Sequence[Catalog]) -> Catalog:
    """For finding links. Class folders help with that, but labels that only some samples have would mislead it."""
    first = parts[0]
    if len(parts) == 1:
        by_folder = first.targets.labelled().all() and not first.spare_columns
        return first if by_folder else replace(first, targets=Classes.none(len(first)))
    listing = together([replace(part, label_columns=()) for part in parts])
    groups = Column.join([part.groups or len(part) for part in parts]) if any(part.groups for part in parts) else None
    assert listing.splits is not None
    return Catalog(listing, Classes.none(len(listing)), listing.splits, groups, spare_columns=listing.columns)
