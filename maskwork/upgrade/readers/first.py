"""The reader of format 1: folders and lists. It read packs as format 2 did."""

from __future__ import annotations

import os
import unicodedata
from typing import Any, Sequence

import numpy as np

from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.listing import Listing, Place
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.names import ARCHIVES, ARRAY, LABEL_FILE, LABEL_TABLE, LIST_SUFFIXES
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.split_names import TRAIN, UNUSED, VALIDATION
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import Column, class_name
from maskwork.upgrade.readers.second_tables import ascii_heading

_SPLITS = {"train": TRAIN, "training": TRAIN, "validation": VALIDATION, "val": VALIDATION, "valid": VALIDATION}
_SPLITS.update(test=UNUSED, testing=UNUSED)
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
_SPLIT_HEADINGS = ("split", "subset", "set", "partition")
_NEVER_LABELS = ("", "id", "index", "unnamed0", "caption", "note", "notes", "comment")
_SAMPLED_ROWS = 101
_NOT_READ = (ARRAY, LABEL_FILE, LABEL_TABLE, *ARCHIVES)


def is_list(data: Any) -> bool:
    return isinstance(data, (str, os.PathLike)) and os.fspath(data).lower().endswith(LIST_SUFFIXES)


def read_catalog(data: Any, how: Reading, labelled: bool) -> Catalog:
    listing = list_data(data, how._replace(ignored=_NOT_READ), labelled=False)
    if listing.lines is not None:
        return _from_columns(listing)
    tops = _split_folders(listing.places)
    rest = UNUSED if TRAIN in tops.values() else TRAIN
    splits = [tops.get("".join(place[:1]), rest) for place in listing.places]
    inner = [place[1:] if "".join(place[:1]) in tops else place * (rest == TRAIN) for place in listing.places]
    names = [unicodedata.normalize("NFC", "".join(place[:1])) for place in inner]
    classes = Classes.sorted_by_name(names, listing.place_of)
    return Catalog(listing, classes, np.array(splits, np.uint8)[listing.place_of])


def _split_folders(places: Sequence[Place]) -> dict[str, int]:
    tops = sorted({place[0] for place in places if place})
    found = {top: split for name, split in _SPLITS.items() for top in tops if top.lower() == name}
    if len(found) == 1 < len(tops) and not any(len(place) > 1 and place[0] in found for place in places):
        return {}
    return {**found, **dict.fromkeys([top for top in found if found[top] == VALIDATION][1:], UNUSED)}


def _from_columns(listing: Listing) -> Catalog:
    headed = {ascii_heading(column.heading): column for column in reversed(listing.columns)}
    label, split = (next(filter(None, map(headed.get, usual)), None) for usual in (_LABEL_HEADINGS, _SPLIT_HEADINGS))
    others = []
    for column in listing.columns:
        values = {column.values[code].lower() for code in column.codes[:_SAMPLED_ROWS]} - {""}
        if column in (label, split) or not values:
            continue
        if split is None and values <= set(_SPLITS):
            split = column
        elif not any(other.heading for other in listing.columns) or ascii_heading(column.heading) not in _NEVER_LABELS:
            others.append(column)
    empty = Column.of("", [""] * len(listing))
    label, split = label or (others[0] if len(others) == 1 else empty), split or empty
    classes = Classes.sorted_by_name(list(map(class_name, label.values)), label.codes)
    splits = [TRAIN if split is empty else _SPLITS.get(value.lower(), UNUSED) for value in split.values]
    return Catalog(listing, classes, split.per_row(splits, TRAIN).astype(np.uint8))
