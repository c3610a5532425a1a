"""Reading samples, classes and splits from the layout of a folder."""

from __future__ import annotations

import logging
import os
import unicodedata
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.sources.catalog import (
    SPLIT_OF_NAME,
    TRAIN,
    UNUSED,
    VALIDATION,
    Catalog,
    LooseFiles,
    number_classes,
)
from maskwork.datasets.sources.index import FileIndex, index_files
from maskwork.datasets.sources.names import IMAGE, UNSUPPORTED_IMAGE, VIDEO, Names
from maskwork.errors import UserError

log = logging.getLogger(__name__)


class _Samples(NamedTuple):
    """Samples in groups, each of which lies in one folder."""

    names: Names
    places: list[list[str]]  # per group, the folders that lead to it from the root
    counts: list[int]


def read_folder(root: Path, video: bool, cache_dir: str | Path | None) -> Catalog:
    index = index_files(root, cache_dir)
    samples = _videos_and_scenes(index) if video else _files(index, index.kinds == IMAGE)
    if not samples.counts:
        raise _nothing_found(root, index, video)
    if len(skipped := np.flatnonzero(index.kinds == UNSUPPORTED_IMAGE)):
        example = index.names[skipped[0]]
        log.warning("Leaving out %d images such as %s. To use them, convert them to JPEG.", len(skipped), example)
    return _catalog(LooseFiles(str(root), video), samples, _split_folders(samples.places))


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
    return _catalog(LooseFiles(str(root), video=False), _files(index, chosen), {})


def _catalog(store: LooseFiles, samples: _Samples, split_folders: dict[str, int]) -> Catalog:
    rest = UNUSED if TRAIN in split_folders.values() else TRAIN
    splits, class_names = [], []
    for place in samples.places:
        if place and place[0] in split_folders:
            splits.append(split_folders[place[0]])
            place = place[1:]
        else:
            splits.append(rest)
            place = place if rest == TRAIN else []
        class_names.append(unicodedata.normalize("NFC", place[0]) if place else "")  # macOS decomposes accents
    classes, labels = number_classes(class_names)
    counts = samples.counts
    return Catalog(store, samples.names, classes, labels.repeat(counts), np.array(splits, np.uint8).repeat(counts))


def _split_folders(places: Sequence[list[str]]) -> dict[str, int]:
    """The top-level folders that are splits. Beside `bus` and `car`, a `train` that is like them is a class."""
    tops = sorted({place[0] for place in places if place})
    found = {top: split for name, split in SPLIT_OF_NAME.items() for top in tops if top.lower() == name}
    has_classes = any(len(place) > 1 and place[0] in found for place in places)
    if len(found) == 1 < len(tops) and not has_classes:
        return {}
    # Of `validation` and `val`, one is often a link to the other.
    spare = [top for top in found if found[top] == VALIDATION][1:]
    return {**found, **dict.fromkeys(spare, UNUSED)}


def _files(index: FileIndex, chosen: np.ndarray) -> _Samples:
    counts = _per_folder(index, chosen)
    places = [folder.prefix.split("/")[:-1] for folder, count in zip(index.folders, counts) if count]
    return _Samples(index.names.take(slice(None) if chosen.all() else chosen), places, counts[counts > 0].tolist())


def _videos_and_scenes(index: FileIndex) -> _Samples:
    """Video files, and scenes: folders with two or more images, no video, and no samples further down."""
    is_image, is_video = index.kinds == IMAGE, index.kinds == VIDEO
    frame_keys = _per_folder(index, np.where(is_image, index.names.keys, 0)).astype(np.uint32)
    frame_counts, video_counts = _per_folder(index, is_image), _per_folder(index, is_video)
    lengths, keys, chosen = index.names.lengths.copy(), index.names.keys.copy(), is_video.copy()
    places, counts = [], []
    start, last_used = len(index.names), None
    for i, folder in reversed(list(enumerate(index.folders))):  # backwards, so subfolders come before their parent
        start -= folder.file_count
        place = folder.prefix.split("/")[:-1]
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
