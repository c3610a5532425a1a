"""Listing the samples in a folder."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path

import numpy as np

from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.index import FileIndex
from maskwork.datasets.sources.containers.listing import Books, Listing
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.own_output import with_own_output
from maskwork.datasets.sources.containers.trees import HIDDEN, Tree, count_the_rest, sort_files
from maskwork.datasets.sources.names import (
    IMAGE,
    LIST,
    OTHER,
    OWN_OUTPUT,
    VIDEO,
    Names,
    are_pictures,
    are_pictures_or_masks,
)
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def list_folder(root: Path, index: FileIndex, how: Reading, labelled: bool) -> Listing:
    pictures = are_pictures(index.kinds)
    if how.layout.has_masks:
        pictures = are_pictures_or_masks(index.kinds, index.names)
    if not (how.video or pictures.any()):
        pictures = _dicom_without_suffixes(root, index)
    names, chosen, scenes = _videos_and_scenes(index, pictures) if how.video else (index.names, pictures, set())
    if not chosen.any():
        raise _nothing_found(root, index, how.video)
    tree = _tree(root, index)._replace(names=names)
    found = sort_files(tree, chosen, how, labelled, is_shard=False)
    for warning in found.warnings:
        log.warning("%s", warning)
    counts, lists = _per_folder(index, found.is_sample), np.flatnonzero(index.kinds == LIST)[:1].tolist()
    prefixes = [folder.prefix for folder, count in zip(index.folders, counts) if count]
    places = [tuple(prefix.split("/")[: -2 if prefix in scenes else -1]) for prefix in prefixes]  # a scene is no place
    return Listing(
        str(root),
        LooseFiles(str(root), how.video),
        names if found.is_sample.all() else names.take(found.is_sample),
        _with_litter(found.books, index),
        places,
        np.arange(len(places), dtype=np.int32).repeat(counts[counts > 0]),
        found.columns,
        None if how.video else index.like_masks[found.is_sample],
        stamp=fingerprint(str([folder.stamp for folder in index.folders])),
        hint="".join(f"If {root / index.names[row]} has them, give that as --data_path." for row in lists),
    )


def without_own_output(root: Path, index: FileIndex) -> FileIndex:
    """Those files get a kind of their own, so that they are only counted."""
    return index._replace(kinds=with_own_output(_tree(root, index)))


def files_beside(root: Path, index: FileIndex, archives: np.ndarray) -> Books:
    """Of a folder whose `archives` are read."""
    books = count_the_rest(
        Books("file", int((~archives).sum())), _tree(root, index), ~archives & (index.kinds != IMAGE)
    )
    return _with_litter(books.with_files("loose images", index.names, index.kinds == IMAGE), index)


def _tree(root: Path, index: FileIndex) -> Tree:
    def read(file: int, most: int) -> bytes:
        path = root / index.names[file]
        with open(path, "rb") as opened:
            return opened.read(min(most, path.stat().st_size))

    return Tree(str(root), index.names, index.kinds, read)


def _with_litter(books: Books, index: FileIndex) -> Books:
    count = sum(folder.litter_count for folder in index.folders)
    example = next((folder.prefix + folder.litter for folder in index.folders if folder.litter_count), "")
    return books.plus(Books("file", count).with_others(HIDDEN, count, example))


def _dicom_without_suffixes(root: Path, index: FileIndex) -> np.ndarray:
    """Scanners name their files IM0001, or by a number with dots in it. One file stands for all."""
    names = (name.rpartition("/")[2] for name in index.names)
    bare = np.fromiter((name != "DICOMDIR" and bool(re.fullmatch(r"[^.]+|.*\.\d+", name)) for name in names), bool)
    rows = np.flatnonzero(bare := bare & (index.kinds == OTHER))
    with contextlib.suppress(OSError, IndexError), open(root / index.names[rows[len(rows) // 2]], "rb") as file:
        if file.read(132)[128:] == b"DICM":
            return bare
    return np.zeros_like(bare)


def _videos_and_scenes(index: FileIndex, is_image: np.ndarray) -> tuple[Names, np.ndarray, set[str]]:
    """The names, which of them are samples, and the scenes' prefixes.

    A scene is a folder with two or more images, no video, and no samples further down. It takes the row of its first
    file, whose name begins with the scene's.
    """
    chosen, lengths, keys = index.kinds == VIDEO, index.names.lengths.copy(), index.names.keys.copy()
    frame_keys = _per_folder(index, np.where(is_image, keys, 0)).astype(np.uint32)
    frame_counts, video_counts = _per_folder(index, is_image), _per_folder(index, chosen)
    start, last_used, scenes = len(index.names), None, set()
    for i, folder in reversed(list(enumerate(index.folders))):  # backwards, so subfolders come before their parent
        start -= folder.file_count
        if video_counts[i]:
            last_used = folder.prefix
        elif frame_counts[i] > 1 and (last_used is None or not last_used.startswith(folder.prefix)):
            chosen[start], lengths[start], keys[start] = True, len(os.fsencode(folder.prefix[:-1])), frame_keys[i]
            scenes.add(last_used := folder.prefix)
    return Names(index.names.text, index.names.starts, lengths, keys), chosen, scenes


def _per_folder(index: FileIndex, values: np.ndarray) -> np.ndarray:
    """Sum a value per file over each folder."""
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    return np.diff(totals[np.cumsum([0, *(folder.file_count for folder in index.folders)])])


def _nothing_found(root: Path, index: FileIndex, video: bool) -> UserError:
    wanted, other_kind = ("videos or folders of frames", IMAGE) if video else ("images", VIDEO)
    others = np.flatnonzero(index.kinds == other_kind)
    if len(others):
        found, recipe = ("single images", "mae_tiny") if video else ("videos", "vjepa_tiny")
        return UserError(
            f"{root} holds no {wanted}, only {found} such as {index.names[others[0]]}. "
            f"Give a folder of {wanted}, or use a recipe for these files, such as {recipe}."
        )
    if len(own := np.flatnonzero(index.kinds == OWN_OUTPUT)):
        return UserError(
            f"{root} holds no {wanted} but what maskwork wrote, such as {index.names[own[0]]}. Give the folder of the "
            "data. To read a pack, give its own folder."
        )
    if len(index.names):
        return UserError(
            f"{root} holds no {wanted}, only other files such as {index.names[0]}. "
            "Unpack or convert them, or give another folder."
        )
    return UserError(f"{root} is empty. Give a folder that holds {wanted}.")
