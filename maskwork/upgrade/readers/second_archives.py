"""How format 2 read tar, zip and Parquet files: each by itself, and then their names."""

from __future__ import annotations

import collections
import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Callable, Sequence

import numpy as np

from maskwork.datasets.sources.containers.archives import reader
from maskwork.datasets.sources.containers.archives.contents import Contents
from maskwork.datasets.sources.containers.archives.tars import tar_members
from maskwork.datasets.sources.containers.archives.zips import zip_members
from maskwork.datasets.sources.containers.listing import Books, Listing, places_of
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.names import PARQUET, TAR, Names, kind_of, pictures_among
from maskwork.datasets.sources.reading.folder_layout import read_layout
from maskwork.datasets.sources.split_names import TRAIN, UNUSED, named_split
from maskwork.datasets.targets.columns import LABEL_HEADINGS, PATH_HEADINGS, Column, class_name
from maskwork.upgrade.readers.second_tables import as_text, labels_and_splits

_MOST_FIELDS = 8


def list_archives(root: Path, names: Sequence[str], how: Reading, labelled: bool) -> Listing:
    """With the splits, and the classes as the column `folder`."""
    parts, find_splits = [_contents(root / name, how) for name in names], how.layout.find_splits
    listing, counts = reader.list_archives(root, names, parts, find_splits), [len(part.names) for part in parts]
    labels, own = (Column.join([part.columns[at] for part in parts]) for at in range(2))
    if not any(labels.values):
        stems = [name.rpartition("/")[2].partition(".")[0] for name in names]
        by_stem = not (reader.are_shards(stems) or any(map(named_split, stems)))
        places = [(*name.split("/")[:-1], *[stem] * by_stem) for name, stem in zip(names, stems)]
        if len(set(classes := read_layout(places, find_splits).classes) - {""}) > 1:
            labels = Column("", classes, np.arange(len(parts)).repeat(counts))
    named = [next(filter(None, map(named_split, reversed(name.split("/")))), None) for name in names]
    found = [one.split if one and find_splits else None for one in named]
    by_name = np.repeat([(UNUSED if TRAIN in found else TRAIN) if one is None else one for one in found], counts)
    splits = np.maximum(own.per_row(list(map(int, own.values)), TRAIN), by_name)
    return replace(listing, columns=[Column.of_names("folder", labels.values, labels.codes)], splits=splits)


def _contents(path: Path, how: Reading) -> Contents:
    """Its two columns are the labels and the splits."""
    part = reader.contents_of(path, how, True, _scan)
    if kind_of(path.name) != PARQUET:
        return part
    from pyarrow.parquet import read_schema

    kinds = list(map(str, read_schema(path).types))
    table = part._replace(
        columns=[as_text(c, kinds[c.number - 1], how.layout.target == "labels") for c in part.columns]
    )
    labels, splits = labels_and_splits(reader.list_archives(path, [""], [table], False), how.layout)
    return part._replace(columns=_columns(labels, [TRAIN] * len(part.names) if splits is None else splits.tolist()))


def _columns(labels: Column, splits: Sequence[int]) -> list[Column]:
    return [replace(labels, heading="label"), Column.of("split", map(str, splits))]


def _scan(path: Path, how: Reading, labelled: bool, copy: Path | None) -> Contents:
    layout, is_tar = how.layout, kind_of(path.name) == TAR
    members = tar_members(path, None, follow_links=False) if is_tar else zip_members(path)
    files, read = {name: at for at, name in enumerate(members.names)}, reader.reader_of(members, path)
    names = pictures_among(list(files))
    names = _one_picture_a_sample(names, layout.path_column) if is_tar else names
    classes, splits = _by_folders(names, layout.find_splits)
    if is_tar:

        def text(name: str) -> str | None:
            return read(files[name], 2**20).decode(errors="replace") if name in files else None

        keys = [_key_and_field(name)[0] for name in names]
        classes = _fields(keys, [layout.label_column] if layout.label_column else LABEL_HEADINGS, text) or classes
        if layout.find_splits and any(parts := _fields(keys, [layout.split_column or "split"], text)):
            splits = [found.split if (found := named_split(part)) else UNUSED for part in parts]
    spans, columns = members.spans[[files[name] for name in names]], _columns(Column.of("", classes), splits)
    nothing = np.zeros(len(names), bool), Column.of("", [""] * len(names))
    return Contents(Names.of(names), spans, columns, Books("file", len(names)), *nothing, [])


def _by_folders(names: Sequence[str], find_splits: bool) -> tuple[list[str], list[int]]:
    places, place_of = places_of(names)
    layout = read_layout(places, find_splits)
    while len(set(layout.classes)) == 1 and not layout.note and len({place[:1] for place in places}) == 1:
        if not any(len(place) > 1 for place in places):
            break
        places = [place[1:] for place in places]
        layout = read_layout(places, find_splits)
    return [layout.classes[place] for place in place_of], [layout.splits[place] for place in place_of]


def _key_and_field(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, field = file.partition(".")
    return folder + slash + stem, field


def _one_picture_a_sample(names: list[str], wanted: str | None) -> list[str]:
    parts = list(map(_key_and_field, names))
    fields, samples = collections.Counter(field for _, field in parts), len({key for key, _ in parts})
    are_numbered = any(field.partition(".")[0].isdecimal() for field in fields)
    if wanted:
        chosen = [wanted.lstrip(".")]
    elif samples in (1, len(names)) or are_numbered or len(fields) > _MOST_FIELDS or 2 * min(fields.values()) < samples:
        return names
    else:
        chosen = [field for field in fields if field.partition(".")[0] in PATH_HEADINGS]
        chosen = chosen or [f for f in fields if re.fullmatch("jpe?g", f)] or [f for f in fields if "." not in f]
    return [name for name, (_, field) in zip(names, parts) if field in chosen[:1]]


def _fields(keys: list[str], fields: Sequence[str], text: Callable[[str], str | None]) -> list[str]:
    def record(key: str) -> dict[str, object]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(text(f"{key}.json") or ""), dict):
                return found
        return {}

    for field in fields:
        cells = [text(f"{key}.{field}") for key in keys]
        if any(cell is not None for cell in cells):
            return [class_name((cell or "").strip()) for cell in cells]
    first = list(map(record, keys[:16]))
    for field in fields:
        if any(field in one for one in first):
            return [
                class_name("" if value is None else str(value)) for value in (record(key).get(field) for key in keys)
            ]
    return []
