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
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import LABEL_HEADINGS, class_name
from maskwork.datasets.targets.label_sets import LabelSets, Sets
from maskwork.upgrade.readers import second_archives, second_tables


def read_catalog(data: Any, how: Reading, labelled: bool) -> Catalog:
    how = how._replace(ignored=(LABEL_FILE, LABEL_TABLE))
    listing, layout = list_data(data, how, labelled, second_archives.list_archives), how.layout
    several, splits = layout.target == "labels", listing.splits
    if splits is None:
        found = read_layout(listing.places, layout.find_splits)
        classes, splits = Classes.sorted_by_name(found.classes, listing.place_of), found.splits_in(listing)
        if listing.lines is not None:
            labels, in_columns = second_tables.labels_and_splits(listing, layout)
            classes = Classes.sorted_by_name(labels.values, labels.codes)
            splits = splits if in_columns is None else in_columns
    elif listing.books.unit == "item":
        classes = _of_a_dataset(listing, layout.label_column, several)
    elif folders := [column for column in listing.columns if column.heading == "folder"]:  # of a pack, or archives
        classes = Classes.sorted_by_name(folders[0].class_names, folders[0].codes)
    else:
        classes = Classes.none(len(listing))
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
