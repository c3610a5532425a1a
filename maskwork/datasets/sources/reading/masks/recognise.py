"""Telling masks from the pictures that they belong to. Names raise the suspicion, and a few files' pixels decide."""

from __future__ import annotations

import collections
import contextlib
import re
from typing import Collection, Iterator

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.mask_names import has_mask_word, last_mask_word

_GLANCED_AT = 6  # files of a kind
_FLAT = 0.85  # of a mask's pixels are like their neighbours
_FEW_VALUES = 16
_MOST_ALIKE = 3  # folders with the same file names. More are classes whose files are numbered
MASK_FOLDER = re.compile("masks|labels|annotations|segmentations|gt|ground_?truths?", re.IGNORECASE)
_NUMBERED_CLASS = re.compile(r"label[ _-]?\d+", re.IGNORECASE)
_IMAGE_FOLDER = re.compile("images|imgs", re.IGNORECASE)


def find_masks(listing: Listing, known: Collection[str] = ()) -> np.ndarray:
    """For each row, whether it is a mask. Data that has nothing else has none, nor has a folder of a `known` class."""
    is_mask = np.zeros(len(listing), bool)
    if listing.like_masks is None:
        return is_mask
    has_images = any(_IMAGE_FOLDER.fullmatch(name) for place in listing.places for name in place)
    is_flat = is_mask.copy()
    for (folder, *_), rows in _suspects(listing, listing.like_masks, known).items():
        if has_images and MASK_FOLDER.fullmatch(folder):
            is_mask[rows] = True
        elif len(rows) < len(listing):
            is_flat[rows] = are_flat(listing, rows)
    if is_flat.any() and len(rest := np.flatnonzero(~is_flat & ~is_mask)) and not are_flat(listing, rest):
        is_mask |= is_flat
    for alike in () if is_mask.any() else _mirrored_folders(listing, known):
        drawn = [rows for rows in alike if are_flat(listing, rows, strictly=True)]
        if drawn and not all(are_flat(listing, rows) for rows in alike):
            is_mask[np.concatenate(drawn)] = True
    return is_mask & ~is_mask.all()


def _suspects(listing: Listing, by_name: np.ndarray, known: Collection[str]) -> dict[tuple[str, ...], np.ndarray]:
    """Rows by kind: by their folder or, where the file's own name is suspect too, by its word and suffix."""
    names = {name for place in listing.places for name in place} - set(known)
    names = {name for name in names if has_mask_word(name) and not _NUMBERED_CLASS.fullmatch(name)}
    folders = [next(filter(names.__contains__, reversed(place)), "") for place in listing.places]
    kinds: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for row in np.flatnonzero(by_name).tolist():
        stem, _, suffix = listing.names[row].rpartition("/")[2].rpartition(".")
        kinds[folders[listing.place_of[row]], last_mask_word(stem), suffix].append(row)
    for row in np.flatnonzero(np.array(list(map(bool, folders)))[listing.place_of] & ~by_name).tolist():
        kinds[folders[listing.place_of[row]],].append(row)
    return {kind: np.array(rows) for kind, rows in kinds.items()}


def _mirrored_folders(listing: Listing, known: Collection[str]) -> Iterator[list[np.ndarray]]:
    """The rows under folders such as `img` and `ann`, which hold equally many files with the same numbers in them."""
    sizes = np.bincount(listing.place_of, minlength=len(listing.places)).tolist()
    places: dict[str, list[int]] = collections.defaultdict(list)
    for at, place in enumerate(listing.places):
        for name in dict.fromkeys(place):
            places[name].append(at)
    by_count: dict[int, list[str]] = collections.defaultdict(list)
    for name in (name for name in places if name not in known and not _NUMBERED_CLASS.fullmatch(name)):
        by_count[sum(sizes[at] for at in places[name])].append(name)
    largest = sorted(count for count, names in by_count.items() if count > 1 and 1 < len(names) <= _MOST_ALIKE)
    for count in largest[-_GLANCED_AT:]:
        by_files: dict[tuple[str, ...], list[np.ndarray]] = collections.defaultdict(list)
        for name in by_count[count]:
            rows = np.flatnonzero(np.isin(np.arange(len(sizes)), places[name])[listing.place_of])
            stems = (listing.names[row].rpartition("/")[2].rpartition(".")[0] for row in _glanced_at(rows))
            by_files[tuple("".join(re.findall(r"\d", stem)) or stem for stem in stems)].append(rows)
        yield from (alike for alike in by_files.values() if len(alike) > 1)


def _glanced_at(rows: np.ndarray) -> list[int]:
    return np.unique(rows[np.linspace(0, len(rows) - 1, _GLANCED_AT).astype(int)]).tolist()


def are_flat(listing: Listing, rows: np.ndarray, strictly: bool = False) -> bool:
    """Whether most have few values or, unless `strictly`, large areas of one."""
    votes = []
    for row in _glanced_at(rows):
        with contextlib.suppress(BadFile):
            picture = listing.store.open(*listing.at(row))
            size = picture.height, picture.width
            values = picture.values if hasattr(picture, "values") else picture.crop(Box(0, 0, *size), size)  # type: ignore[call-arg]
            lines = values[:: 1 + len(values) // 64]
            alike = (lines[:, 1:] == lines[:, :-1]).all(2)
            votes.append(len(np.unique(lines)) <= _FEW_VALUES or (not strictly and alike.sum() >= _FLAT * alike.size))
    return 2 * sum(votes) > len(votes)
