"""Columns, folders and parts of names that may say which patient, slide or part a sample belongs to."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import replace
from typing import Iterator, NamedTuple

import numpy as np

from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.groups import group_names
from maskwork.datasets.sources.split_names import TRAIN, named_split
from maskwork.datasets.targets.columns import Column, as_number

_WORDS = "patient|subject|person|participant|case|exam|study|series|slide|lesion|video|session|scene|specimen|group"
_IN_A_PATH, _IN_A_HEADING = (  # a folder or a file called `part1` is seldom a machine's part
    re.compile(rf"(?<![a-z])({_WORDS}|animal|donor{more})s?(id|no|nr|number|name|uid)?(?![a-z])")
    for more in ("", "|part")
)
_BEGINNINGS = [re.compile(rf"(?:[\W_]*(?:\d+(?!\d)|[^\W\d_]+(?![^\W\d_]))){{{n}}}(?=.*[^\W_])") for n in range(1, 7)]
_FOLDER, _MOST_FOLDERS = "their folder", 8
_FEWEST_VALUES, _FEWEST_PAIRS, _MOST_SCHEMES = 5, 8, 3
_RESTARTED = 0.2  # of the held-out samples' names that training samples have too
_LARGEST_FAMILY = 50


class Key(NamedTuple):
    """A value for each sample, or none."""

    title: str
    column: Column
    is_named: bool = False  # whether its heading or its values say that it is a group
    rests: Column | None = None  # for a part of the path, what follows it

    @property
    def marks(self) -> list[str]:
        """Its values, as a model remembers them."""
        return [f"/{value}" for value in self.column.values] if self.rests else self.column.values


def keys_in(catalog: Catalog) -> Iterator[Key]:
    for column in catalog.spare_columns:
        numbers = map(as_number, column.values[:1000])
        if column.origin != "paths" and all(number is None or number.is_integer() for number in numbers):
            yield Key(column.title, group_names(column), _names_a_group(column.heading, _IN_A_HEADING))
    yield from _parts_of_paths(catalog)


def _names_a_group(text: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _parts_of_paths(catalog: Catalog) -> Iterator[Key]:
    """Folders that name a split are passed over, so that a patient is found on both sides."""
    if not catalog.listing.store.root:
        return
    inner = functools.lru_cache(None)(lambda folders: [name for name in folders.split("/") if not _is_split(name)])
    folders, _, files = zip(*(name.rpartition("/") for name in catalog.listing.names))
    places, stems = list(map(inner, folders)), [file.rpartition(".")[0] or file for file in files]
    depths = range(1, max(map(len, places)) + 1)
    for depth in depths[-_MOST_FOLDERS:]:
        own = Column.of("", ("/".join(place[:depth]) or None if len(place) >= depth else None for place in places))
        rests = Column.of("", ("/".join([*place[depth:], stem]) for place, stem in zip(places, stems)))
        yield Key(_FOLDER, own, all(_names_a_group(v.rpartition("/")[2], _IN_A_PATH) for v in own.values[:8]), rests)
    if any(".rf." in stem for stem in stems):
        originals = (f"{'/'.join(place)}/{stem.partition('.rf.')[0]}" for place, stem in zip(places, stems))
        yield Key("the name before .rf.", Column.of("", originals), True, Column.of("", stems))
        return
    for beginning in _BEGINNINGS:
        found = [match and match[0] for match in map(beginning.match, stems)]
        if not any(found):
            return
        own, rests = Column.of("", found), Column.of("", (stem[len(one or "") :] for stem, one in zip(stems, found)))
        for kind in _kinds_of(own):
            is_named = all(_names_a_group(value, _IN_A_PATH) and value[-1].isdigit() for value in kind.values[:8])
            yield Key("the start of their names", kind, is_named, rests)
        if len(own.values) > 0.99 * len(stems):
            return


def _kinds_of(starts: Column) -> Iterator[Column]:
    """Names from several sources follow several schemes, as `1676_` and `rust` do. The usual ones are judged apart."""
    shapes = Column.of("", (re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", value)) for value in starts.values))
    for shape in np.argsort(-shapes.counts(), kind="stable")[:_MOST_SCHEMES]:
        own = np.where(shapes.codes == shape, np.cumsum(shapes.codes == shape) - 1, -1)
        values = list(itertools.compress(starts.values, own >= 0))
        yield replace(starts, values=values, codes=starts.per_row(own.tolist(), -1).astype(np.int32))


def _is_split(name: str) -> bool:
    return bool((found := named_split(name)) and found.is_plain)


def is_a_group(key: Key, catalog: Catalog, rows: np.ndarray) -> bool:
    """Its values repeat without only renaming the label. And it is called a group, or each value goes with one label,
    or the names go on in a few ways that recur, as `7_left` and `7_right` do.
    """
    rows = rows[key.column.codes[rows] >= 0]
    if not len(rows):
        return False
    codes, strata = key.column.codes[rows], np.unique(catalog.targets.take(rows).strata(1.0), return_inverse=True)[1]
    both = np.unique(codes.astype(np.int64) * (strata.max() + 1) + strata, return_counts=True)[1]
    sizes, labels = np.bincount(codes), strata.max() + 1
    count = np.count_nonzero(sizes)
    if count in (1, len(rows)) or len(both) == labels:
        return False
    if key.is_named:
        return True
    # With about one value for each label they are the classes, even if some labels have been changed since.
    if count < max(_FEWEST_VALUES, 2 * labels) or _pairs(sizes) < _FEWEST_PAIRS:
        return False
    # The chance that two samples have one label: if they have one value, and in general.
    within, overall = _pairs(both) / _pairs(sizes), _pairs(np.bincount(strata)) / _pairs(np.array([len(rows)]))
    endings = len(np.unique(key.rests.codes[rows])) if key.rests and key.title != _FOLDER else np.inf
    return bool(within > (1 + overall) / 2 or (endings <= count and 2 * len(rows) >= count * endings))


def _pairs(sizes: np.ndarray) -> float:
    return float((sizes * (sizes - 1.0)).sum() / 2)


def holds_across_splits(key: Key, catalog: Catalog) -> bool:
    """Not where each split numbers its files afresh, or the values are too common for families, as breeds are."""
    codes, is_train = key.column.codes.astype(np.int64), catalog.splits == TRAIN
    if not key.is_named and np.median(key.column.counts()) > _LARGEST_FAMILY:
        return False
    whole = codes * len(codes) + key.rests.codes if key.rests else np.arange(len(codes))
    return bool(np.isin(whole[~is_train], whole[is_train]).sum() <= _RESTARTED * (~is_train).sum())
