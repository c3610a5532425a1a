"""Reading samples, classes and splits from the layout of a folder."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

from maskwork.datasets.sources.catalog import Catalog, LooseFiles, number_classes
from maskwork.datasets.sources.index import FileIndex, index_files
from maskwork.datasets.sources.names import IMAGE, OTHER, UNSUPPORTED_IMAGE, VIDEO, Names, are_pictures
from maskwork.datasets.sources.splits import Place, read_layout
from maskwork.errors import UserError

log = logging.getLogger(__name__)


class _Samples(NamedTuple):
    """Samples in groups, each of which lies in one folder."""

    names: Names
    places: list[Place]  # per group, the folders that lead to it from the root
    counts: list[int]


def read_folder(root: Path, index: FileIndex, video: bool, find_splits: bool) -> Catalog:
    pictures, note = are_pictures(index.kinds)
    if not (video or pictures.any()):
        pictures = _dicom_without_suffixes(root, index)
    samples = _videos_and_scenes(index, pictures) if video else _files(index, pictures)
    if not samples.counts:
        raise _nothing_found(root, index, video)
    if note:
        log.info("%s", note)
    if len(skipped := np.flatnonzero(index.kinds == UNSUPPORTED_IMAGE)):
        example = index.names[skipped[0]]
        log.warning("Leaving out %d images such as %s. To use them, convert them to JPEG.", len(skipped), example)
    return _catalog(LooseFiles(str(root), video), samples, find_splits)


def read_class_folders(
    root: Path, is_valid_file: Callable[[str], bool] | None, cache_dir: str | Path | None
) -> Catalog:
    """Every top-level folder is a class, whatever its name."""
    index = index_files(root, cache_dir)
    if is_valid_file is None:
        chosen = index.kinds == IMAGE
    else:
        paths = (os.path.join(root, index.names[row]) for row in range(len(index.names)))
        chosen = np.fromiter((bool(is_valid_file(path)) for path in paths), bool)
        if not chosen.any():
            raise UserError(f"is_valid_file accepts none of the {len(chosen):,} files in {root}. Check the filter.")
    if not chosen.any():
        raise _nothing_found(root, index, video=False)
    return _catalog(LooseFiles(str(root), video=False), _files(index, chosen), find_splits=False)


def _catalog(store: LooseFiles, samples: _Samples, find_splits: bool) -> Catalog:
    layout, counts = read_layout(samples.places, find_splits), samples.counts
    if layout.note:
        log.info("%s", layout.note)
    classes, labels = number_classes(layout.classes)
    return Catalog(
        store, samples.names, classes, labels.repeat(counts), np.array(layout.splits, np.uint8).repeat(counts)
    )


def _dicom_without_suffixes(root: Path, index: FileIndex) -> np.ndarray:
    """Scanners name their files IM0001, or by a number with dots in it. One file stands for all."""
    names = (index.names[row].rpartition("/")[2] for row in range(len(index.names)))
    bare = np.fromiter((name != "DICOMDIR" and bool(re.fullmatch(r"[^.]+|.*\.\d+", name)) for name in names), bool)
    rows = np.flatnonzero(bare := bare & (index.kinds == OTHER))
    with contextlib.suppress(OSError, IndexError), open(root / index.names[rows[len(rows) // 2]], "rb") as file:
        if file.read(132)[128:] == b"DICM":
            return bare
    return np.zeros_like(bare)


def _files(index: FileIndex, chosen: np.ndarray) -> _Samples:
    counts = _per_folder(index, chosen)
    places = [tuple(folder.prefix.split("/")[:-1]) for folder, count in zip(index.folders, counts) if count]
    return _Samples(index.names.take(slice(None) if chosen.all() else chosen), places, counts[counts > 0].tolist())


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
    return _Samples(names, places[::-1], counts[::-1])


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
