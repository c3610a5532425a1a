"""Telling masks from the pictures that they belong to. A name raises the suspicion, and a few files' pixels decide."""

from __future__ import annotations

import collections
import contextlib
import re

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.mask_names import has_mask_word, last_mask_word

_GLANCED_AT = 6  # files of a kind
_FLAT = 0.85  # of a mask's pixels are like their neighbours
_FEW_VALUES = 16
_MASK_FOLDER = re.compile("masks|labels|annotations|segmentations|gt|ground_?truths?", re.IGNORECASE)
_IMAGE_FOLDER = re.compile("images|imgs", re.IGNORECASE)


def find_masks(listing: Listing) -> np.ndarray:
    """For each row, whether it is a mask. Data that has nothing else has none."""
    is_mask = np.zeros(len(listing), bool)
    if listing.like_masks is None:
        return is_mask
    has_images = any(_IMAGE_FOLDER.fullmatch(name) for place in listing.places for name in place)
    is_flat = is_mask.copy()
    for (folder, *_), rows in _suspects(listing, listing.like_masks).items():
        if has_images and _MASK_FOLDER.fullmatch(folder):
            is_mask[rows] = True
        elif len(rows) < len(listing):
            is_flat[rows] = _are_flat(listing, rows)
    if is_flat.any() and len(rest := np.flatnonzero(~is_flat & ~is_mask)) and not _are_flat(listing, rest):
        is_mask |= is_flat
    return is_mask & ~is_mask.all()


def _suspects(listing: Listing, by_name: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
    """Rows by kind: by their folder or, where the file's own name is suspect too, by its word and suffix."""
    folders = [next(filter(has_mask_word, reversed(place)), "") for place in listing.places]
    kinds: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for row in np.flatnonzero(by_name).tolist():
        stem, _, suffix = listing.names[row].rpartition("/")[2].rpartition(".")
        kinds[folders[listing.place_of[row]], last_mask_word(stem), suffix].append(row)
    suspects = {kind: np.array(rows) for kind, rows in kinds.items()}
    for folder in set(folders) - {""}:
        if len(rows := np.flatnonzero(np.array([own == folder for own in folders])[listing.place_of] & ~by_name)):
            suspects[folder,] = rows
    return suspects


def _are_flat(listing: Listing, rows: np.ndarray) -> bool:
    votes = []
    for row in np.unique(rows[np.linspace(0, len(rows) - 1, _GLANCED_AT).astype(int)]).tolist():
        with contextlib.suppress(BadFile):
            picture = listing.store.open(row, listing.path(row))
            size = picture.height, picture.width
            values = picture.values if hasattr(picture, "values") else picture.crop(Box(0, 0, *size), size)  # type: ignore[call-arg]
            lines = values[:: 1 + len(values) // 64]
            alike = (lines[:, 1:] == lines[:, :-1]).all(2)
            votes.append(len(np.unique(lines)) <= _FEW_VALUES or alike.sum() >= _FLAT * alike.size)
    return 2 * sum(votes) > len(votes)
