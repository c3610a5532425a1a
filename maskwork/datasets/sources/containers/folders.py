"""Listing the samples in a folder."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.index import FileIndex
from maskwork.datasets.sources.containers.listing import Books, Listing, Place
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.trees import HIDDEN, Sorted, Tree, count_the_rest, sort_files
from maskwork.datasets.sources.names import (
    IMAGE,
    LIST,
    OTHER,
    VIDEO,
    Names,
    are_pictures,
    are_pictures_or_masks,
)
from maskwork.errors import UserError

log = logging.getLogger(__name__)


class _Samples(NamedTuple):
    """Samples in runs, each of which lies in one folder."""

    names: Names
    places: list[Place]  # per run, the folders that lead to it from the root
    counts: list[int]
    chosen: np.ndarray  # among the index's files: the samples, or their first frames


def list_folder(root: Path, index: FileIndex, how: Reading, labelled: bool) -> Listing:
    pictures = are_pictures(index.kinds)
    if how.layout.has_masks:
        pictures = are_pictures_or_masks(index.kinds, index.names)
    if not (how.video or pictures.any()):
        pictures = _dicom_without_suffixes(root, index)
    samples = _videos_and_scenes(index, pictures) if how.video else _files(index, pictures)
    if not samples.counts:
        raise _nothing_found(root, index, how.video)
    tree = _tree(root, index)
    if how.video:  # a folder of frames stands in the place of its first file
        lengths = tree.names.lengths.copy()
        lengths[samples.chosen] = samples.names.lengths
        tree = tree._replace(names=Names(tree.names.text, tree.names.starts, lengths, tree.names.keys))
    found = sort_files(tree, samples.chosen, how.layout, labelled and not how.video, is_shard=False)
    for warning in found.warnings:
        log.warning("%s", warning)
    return _listing(root, index, samples if how.video else _files(index, found.is_sample), found, how.video)


def list_class_folders(root: Path, index: FileIndex, is_valid_file: Callable[[str], bool] | None) -> Listing:
    """As torchvision does. `is_valid_file` gets each path, and replaces the test of its suffix."""
    if is_valid_file is None:
        chosen = index.kinds == IMAGE
    else:
        chosen = np.fromiter((bool(is_valid_file(os.path.join(root, name))) for name in index.names), bool)
        if not chosen.any():
            raise UserError(f"is_valid_file accepts none of the {len(chosen):,} files in {root}. Check the filter.")
    if not chosen.any():
        raise _nothing_found(root, index, video=False)
    books = count_the_rest(Books("file", len(chosen)), _tree(root, index), ~chosen)
    return _listing(root, index, _files(index, chosen), Sorted(chosen, [], books, []), video=False)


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


def _listing(root: Path, index: FileIndex, samples: _Samples, found: Sorted, video: bool) -> Listing:
    lists = np.flatnonzero(index.kinds == LIST)[:1].tolist()
    return Listing(
        str(root),
        LooseFiles(str(root), video),
        samples.names,
        _with_litter(found.books, index),
        samples.places,
        np.arange(len(samples.counts), dtype=np.int32).repeat(samples.counts),
        found.columns,
        None if video else index.like_masks[samples.chosen],
        stamp=fingerprint(str([folder.stamp for folder in index.folders])),
        hint="".join(f"If {root / index.names[row]} has them, give that as --data_path." for row in lists),
    )


def _dicom_without_suffixes(root: Path, index: FileIndex) -> np.ndarray:
    """Scanners name their files IM0001, or by a number with dots in it. One file stands for all."""
    names = (name.rpartition("/")[2] for name in index.names)
    bare = np.fromiter((name != "DICOMDIR" and bool(re.fullmatch(r"[^.]+|.*\.\d+", name)) for name in names), bool)
    rows = np.flatnonzero(bare := bare & (index.kinds == OTHER))
    with contextlib.suppress(OSError, IndexError), open(root / index.names[rows[len(rows) // 2]], "rb") as file:
        if file.read(132)[128:] == b"DICM":
            return bare
    return np.zeros_like(bare)


def _files(index: FileIndex, chosen: np.ndarray) -> _Samples:
    counts = _per_folder(index, chosen)
    places = [tuple(folder.prefix.split("/")[:-1]) for folder, count in zip(index.folders, counts) if count]
    return _Samples(
        index.names.take(slice(None) if chosen.all() else chosen), places, counts[counts > 0].tolist(), chosen
    )


def _videos_and_scenes(index: FileIndex, is_image: np.ndarray) -> _Samples:
    """Video files, and scenes: folders with two or more images, no video, and no samples further down."""
    is_video = index.kinds == VIDEO
    frame_keys = _per_folder(index, np.where(is_image, index.names.keys, 0)).astype(np.uint32)
    frame_counts, video_counts = _per_folder(index, is_image), _per_folder(index, is_video)
    lengths, keys, chosen = index.names.lengths.copy(), index.names.keys.copy(), is_video.copy()
    places, counts = [], []
    start, last_used = len(index.names), None
    for i, folder in reversed(list(enumerate(index.folders))):  # backwards, so subfolders come before their parent
        start -= folder.file_count
        place = tuple(folder.prefix.split("/")[:-1])
        is_leaf = last_used is None or not last_used.startswith(folder.prefix)
        if video_counts[i]:
            places.append(place)
            counts.append(int(video_counts[i]))
        elif frame_counts[i] > 1 and is_leaf:
            # The scene takes the row of its first file, whose name begins with the scene's.
            chosen[start], lengths[start], keys[start] = True, len(os.fsencode(folder.prefix[:-1])), frame_keys[i]
            places.append(place[:-1])
            counts.append(1)
        else:
            continue
        last_used = folder.prefix
    names = Names(index.names.text, index.names.starts, lengths, keys).take(chosen)
    return _Samples(names, places[::-1], counts[::-1], chosen)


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
    if len(index.names):
        return UserError(
            f"{root} holds no {wanted}, only other files such as {index.names[0]}. "
            "Unpack or convert them, or give another folder."
        )
    return UserError(f"{root} is empty. Give a folder that holds {wanted}.")
