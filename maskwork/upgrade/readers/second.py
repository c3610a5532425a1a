"""The reader of format 2."""

from __future__ import annotations

import json
import re
from typing import Any, Iterable, Sequence

import numpy as np

from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.names import LABEL_FILE, LABEL_TABLE
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.folder_layout import read_layout
from maskwork.datasets.sources.split_names import TEST, TRAIN, VALIDATION
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import LABEL_HEADINGS, class_name
from maskwork.datasets.targets.label_sets import LabelSets, Sets
from maskwork.upgrade.readers import second_archives, second_tables


def read_catalog(data: Any, how: Reading, labelled: bool) -> Catalog:
    how = how._replace(ignored=(LABEL_FILE, LABEL_TABLE))
    listing, layout = list_data(data, how, labelled, second_archives.list_archives), how.layout
    several = layout.target == "labels"
    if listing.books.unit == "item":
        classes, splits = _of_a_dataset(listing, layout.label_column, several), listing.splits
    elif listing.splits is not None:  # a pack, or archives
        folders = [
            Classes.sorted_by_name(one.class_names, one.codes) for one in listing.columns if one.heading == "folder"
        ]
        classes, splits = folders[0] if folders else Classes.none(len(listing)), listing.splits
    elif listing.lines is None:
        found = read_layout(listing.places, layout.find_splits)
        classes, splits = (
            Classes.sorted_by_name(found.classes, listing.place_of),
            np.array(found.splits)[listing.place_of],
        )
    else:
        labels, splits = second_tables.labels_and_splits(listing, layout)
        classes, found = (
            Classes.sorted_by_name(labels.values, labels.codes),
            read_layout(listing.places, layout.find_splits),
        )
        if splits is None:
            splits = np.array(found.splits)[listing.place_of]
            splits *= TRAIN in found.splits and bool({VALIDATION, TEST} & set(found.splits))
    assert splits is not None
    targets = _as_sets(classes, splits) if several and classes.names else classes
    return Catalog(listing, targets, splits.astype(np.uint8))


def _of_a_dataset(listing: Listing, given: str | None, multi_label: bool) -> Classes:
    headed = {column.heading: column for column in listing.columns}
    column = next(filter(None, map(headed.get, [given] if given else LABEL_HEADINGS)), None)
    if column is None:
        return Classes.none(len(listing))

    def name_of(label: Any) -> str:
        return (
            "" if column.class_names and str(label) == "-1" else class_name(column.stands_for(class_name(str(label))))
        )

    lists = [json.loads(cell) if cell.startswith("[") else [cell] * bool(cell) for cell in column.values]
    if not (multi_label and any(cell.startswith("[") for cell in column.values)):
        return Classes.sorted_by_name(["".join(map(name_of, one)) for one in lists], column.codes)
    if len(set(map(len, lists))) == 1 and len(lists[0]) > 1 and all(set(one) <= {0, 1} for one in lists):
        lists = [np.flatnonzero(one).tolist() for one in lists]
    return Classes.sorted_by_name([second_tables.joined(map(name_of, one)) for one in lists], column.codes)


def _as_sets(cells: Classes, splits: np.ndarray) -> LabelSets:
    is_empty = ~cells.labelled() & np.isin(splits, splits[cells.labelled()])
    sets = [*map(set, _split(cells.names)), set()]
    classes = sorted(set().union(*sets) - {""})
    return LabelSets(classes, np.where(is_empty, len(sets) - 1, cells.numbers), Sets.of(sets, classes))


def _split(cells: Sequence[str]) -> Iterable[list[str]]:
    if all(re.fullmatch(r"\[.*\]|\(.*\)", cell) for cell in cells):
        return ([part.strip(" '\"").strip() for part in cell[1:-1].split(",")] for cell in cells)
    mark = next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")
    return ([part.strip() for part in cell.split(mark)] for cell in cells)
