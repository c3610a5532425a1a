"""Listing one archive, or several as the tree that they give when they are unpacked."""

from __future__ import annotations

import collections
import functools
import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Callable, Sequence

import numpy as np

from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.archives.contents import SPAN, Contents, Members, cached
from maskwork.datasets.sources.containers.archives.members import ArchivedFiles
from maskwork.datasets.sources.containers.archives.parquet import scan_parquet
from maskwork.datasets.sources.containers.archives.tars import tar_members
from maskwork.datasets.sources.containers.archives.zips import zip_members
from maskwork.datasets.sources.containers.listing import Books, Listing, Place, like_masks_in, shared_folders
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.own_output import with_own_output
from maskwork.datasets.sources.containers.trees import Tree, sort_files
from maskwork.datasets.sources.names import (
    PARQUET,
    TAR,
    Names,
    are_pictures,
    are_pictures_or_masks,
    kind_of,
    kinds_of_paths,
)
from maskwork.datasets.sources.split_names import SPLIT_NAMES, TRAIN, named_split
from maskwork.datasets.targets.cells import HOW_TO_LABEL
from maskwork.datasets.targets.columns import Column
from maskwork.errors import UserError
from maskwork.files import cache_folder, file_identity

log = logging.getLogger(__name__)

Scan = Callable[[Path, Reading, bool, "Path | None"], Contents]


def scan_tree(path: Path, how: Reading, labelled: bool, copy: Path | None) -> Contents:
    is_tar = kind_of(path.name) == TAR
    members = tar_members(path, copy) if is_tar else zip_members(path)
    tree = Tree(str(path), Names.of(members.names), kinds_of_paths(members.names), reader_of(members, path))
    kinds = tree.kinds if how.as_written else with_own_output(tree)
    pictures = are_pictures_or_masks(kinds, members.names) if how.layout.has_masks else are_pictures(kinds)
    found = sort_files(tree._replace(kinds=kinds), pictures, how, labelled, is_shard=is_tar)
    names = [members.names[file] for file in np.flatnonzero(found.is_sample).tolist()]
    folders = Column.of("", (name.rpartition("/")[0] for name in names))
    books, like_masks = found.books.plus(members.others), like_masks_in(names, folders.codes)
    texts = found.warnings, found.note, members.copy
    spans = members.spans[found.is_sample]
    return Contents(Names.of(_made_unique(names)), spans, found.columns, books, like_masks, folders, *texts)


def reader_of(members: Members, path: Path) -> Callable[[int, int], bytes]:
    store = ArchivedFiles("", [members.copy or str(path)], np.zeros(len(members.names), np.int32), members.spans)

    def read(member: int, most: int) -> bytes:
        if members.spans[member, SPAN.index("whole_size")] > most:
            raise UserError(
                f"{members.names[member]} in {path} is larger than the limit of {most >> 20} MiB for labels."
            )
        return store.read(member, f"{path}/{members.names[member]}", most)

    return read


def _made_unique(names: Sequence[str]) -> list[str]:
    """Shards that were joined may use a key again."""
    seen: collections.Counter[str] = collections.Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f" ({seen[name]})".join(os.path.splitext(name)))
    return unique


def contents_of(path: Path, how: Reading, labelled: bool, scan: Scan = scan_tree) -> Contents:
    """What cannot be read where it lies is copied into `how.scratch`, or refused if there is none."""
    is_table, cache = kind_of(path.name) == PARQUET, cache_folder(how.cache_dir)
    columns = [value for name, value in how.layout if name.endswith("_column")]
    of_a_tree = columns, labelled, scan.__name__, how.layout.has_masks, how.as_written
    key = os.path.realpath(path), how.layout.path_column if is_table else of_a_tree
    name = f"members-{hashlib.sha256(os.fsencode(repr(key))).hexdigest()[:32]}"
    if is_table:
        work = functools.partial(scan_parquet, path, how.layout.path_column, cache / f"{name}.bin")
    else:
        work = functools.partial(scan, path, how, labelled, how.scratch and how.scratch / f"{name}.bin")
    try:
        return cached(path, cache / f"{name}.npz", work)
    except OSError as error:
        cure = f" If {cache} has no room for a copy, choose another place with --cache_dir." if is_table else ""
        raise UserError(f"Cannot read {path}: {error.strerror or error}.{cure}") from None


def list_archives(root: Path, names: Sequence[str], parts: Sequence[Contents], find_splits: bool) -> Listing:
    """`names` are relative to `root`, which is itself the archive if the one name is empty."""
    counts = [len(part.names) for part in parts]
    if not sum(counts):
        raise UserError(f"{root / names[0]} holds no images. Give other data.")
    books = Books(parts[0].books.unit, 0)
    for name, part in zip(names, parts):
        books = books.plus(part.books, name)
    for note in dict.fromkeys(part.note for part in parts if part.note):
        log.info("%s", note)
    for warning in dict.fromkeys(warning for part in parts for warning in part.warnings):
        log.warning("%s", warning)
    which = np.arange(len(parts), dtype=np.int32).repeat(counts)
    files = [part.copy or str(root / name) for name, part in zip(names, parts)]
    found = [{(column.origin, column.heading): column for column in part.columns} for part in parts]
    keys = dict.fromkeys(key for own in found for key in own)
    columns = [Column.join([own.get(key, count) for own, count in zip(found, counts)]) for key in keys]
    if len(parts) > 1:
        stems = Column.of("", map(stem_of, names))
        columns.append(Column.of_names("archive", stems.values, stems.codes[which], origin="place"))
    inner = [[tuple(filter(None, folder.split("/"))) for folder in part.folders.values] for part in parts]
    if len(parts) > 1:
        inner = _without_own_folders(names, inner)
    outer = _unpacked_into(names, inner, bool(keys), find_splits)
    starts = np.cumsum([0, *map(len, inner)])
    return Listing(
        str(root),
        ArchivedFiles(str(root), files, which, np.concatenate([part.spans for part in parts])),
        Names.of(os.path.join(name, member) for name, part in zip(names, parts) for member in part.names),
        books,
        [above + place for above, places in zip(outer, inner) for place in places],
        np.concatenate([part.folders.codes + start for part, start in zip(parts, starts)]),
        columns,
        np.concatenate([part.like_masks for part in parts]),
        stamp=fingerprint(str(file_identity(*(root / name for name in names)))),
        hint=f"{HOW_TO_LABEL} If each archive is a class, give --label_column archive." * (len(parts) > 1),
    )


def stem_of(name: str) -> str:
    return re.sub(r"(?i)(\.tar)?\.\w+$", "", name.rpartition("/")[2])


def are_shards(stems: Sequence[str]) -> bool:
    """Whether the names differ only in their numbers. Those of ImageNet's classes do too."""
    numbered = len({re.sub(r"\d", "", stem) for stem in stems}) == 1
    return numbered and not all(re.fullmatch(r"n\d{8}", stem) for stem in stems)


def _without_own_folders(names: Sequence[str], inner: list[list[Place]]) -> list[list[Place]]:
    """Where `part1.zip` holds `part1/cat` and `part2.zip` holds `part2/cat`, the parts are no classes."""
    stems = list(map(stem_of, names))
    are_wrapped = all(len(place) > 1 and place[0] == stem for stem, places in zip(stems, inner) for place in places)
    if are_wrapped and are_shards(stems) and not named_split(stems[0]) and not stems[0].isdecimal():
        below = [[place[1:] for place in places] for places in inner]
        return below if len({place[0] for places in below for place in places}) > 1 else inner
    return inner


def _unpacked_into(
    names: Sequence[str], inner: Sequence[list[Place]], has_cells: bool, find_splits: bool
) -> list[Place]:
    """An archive is unpacked where it lies. It gets a folder of its own if its name says its split, as that of
    `train-001.tar` does, or if it has no folders to tell it from the others, as `cat.zip` may not.
    """
    stems = list(map(stem_of, names))
    named = [named_split(stem) if find_splits else None for stem in stems]
    is_alike = len({place for places in inner for place in places}) == 1
    others = [stem for stem, split in zip(stems, named) if not split]
    by_name = not (has_cells or are_shards(others if len(others) > 1 else stems))
    folders: list[str | int | None] = []
    for stem, split, places in zip(stems, named, inner):
        is_flat = is_alike or () in places
        inside = [found.split for found in map(named_split, shared_folders(places)) if found]
        if inside and not (split and split.split > max(inside)):  # what is held out by either name stays so
            folders.append(None)
        elif split and (split.is_plain or has_cells or not is_flat or all(named) or stem[-1].isdigit()):
            folders.append(split.split)
        else:
            folders.append(stem if is_flat and by_name else None)
    splits = {folder for folder in folders if isinstance(folder, int)}
    rest = ("train",) if splits and TRAIN not in splits else ()
    return [
        (*name.split("/")[:-1], *([SPLIT_NAMES[own]] if isinstance(own, int) else [*rest, *filter(None, [own])]))
        for name, own in zip(names, folders)
    ]
