"""Masks that are files among or beside the images: which belongs to which image, by their names."""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import re
import unicodedata
from pathlib import Path
from typing import Callable, Hashable, Sequence

import numpy as np

from maskwork.datasets.sources.containers.index import index_files
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.loose_files import existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.mask_names import count_mask_words, has_mask_word, plain_words
from maskwork.datasets.sources.names import are_pictures
from maskwork.datasets.sources.reading.masks.files import HOW_TO_GIVE_MASKS, MaskFiles, loose_masks
from maskwork.datasets.sources.reading.masks.recognise import MASK_FOLDER, find_masks
from maskwork.datasets.sources.split_names import named_split
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)


def by_name(listing: Listing, how: Reading) -> MaskFiles:
    ending, root = how.layout.mask_column or "", how.layout.mask_root
    has_ending = _ending_in(list(listing.names), ending) if ending else False
    if root:
        masks = _folder(existing(root), how)
        files, among = (list(one.names.real_paths(one.store.root)) for one in (listing, masks))
        is_mask = np.array(list(map(set(among).__contains__, files)))
        is_mask = _masks_among(listing) | has_ending if is_mask.all() else is_mask | _in_mask_folders(listing)
        own = set(itertools.compress(files, ~is_mask))
        masks = masks.without(np.array(list(map(own.__contains__, among)), bool), "images")
    else:
        is_mask = _masks_among(listing) | has_ending
        masks = listing.without(~is_mask, "images")
    if ending:
        masks = masks.without(~_ending_in(list(masks.names), ending), "others")
    if is_mask.all() or not len(masks):
        lacking = f"masks whose names end in {ending!r}" if ending else "masks"
        raise UserError(f"{root or listing.origin} has no {lacking} beside its images. {HOW_TO_GIVE_MASKS}")
    images = listing.without(is_mask, "masks")
    rows = _pair_up(list(images.names), list(masks.names), ending)
    if rows.max() < 0:
        raise UserError(
            f"No mask, such as {masks.path(0)}, has the name of exactly one image, such as {images.path(0)}. Name "
            "them alike, as 7.jpg and 7.png or 7_mask.png, or give a list with a column for each."
        )
    if len(spare := np.setdiff1d(np.arange(len(masks)), rows)):
        log.warning("Not used: %s without an image, such as %s.", pluralise(len(spare), "mask"), masks.path(spare[0]))
    return MaskFiles(images, masks, rows)


def _in_mask_folders(listing: Listing) -> np.ndarray:
    found = np.array([any(map(has_mask_word, place)) for place in listing.places])[listing.place_of]
    return found & ~found.all()


def _folder(root: Path, how: Reading) -> Listing:
    if not root.is_dir():
        raise UserError(f"mask_root {root} is not a folder.")
    index = index_files(root, how.cache_dir)
    return loose_masks(str(root), index.names.take(are_pictures(index.kinds)))


def _masks_among(listing: Listing) -> np.ndarray:
    """For each row, whether it is a mask, in data that is known to have some. Folders decide before file names."""
    words = np.array([sum(map(has_mask_word, place)) for place in listing.places])[listing.place_of]
    if words.min() < words.max():
        is_plain = np.array([any(map(MASK_FOLDER.fullmatch, place)) for place in listing.places])[listing.place_of]
        return (words == words.max()) | (is_plain & (words > words.min()))
    if listing.like_masks is None or not listing.like_masks.any():
        return find_masks(listing)
    if not listing.like_masks.all():
        return listing.like_masks
    counts = np.array([count_mask_words(_stem(name)) for name in listing.names])
    return counts > counts.min()


def _ending_in(names: Sequence[str], ending: str) -> np.ndarray:
    """Those whose name has that ending, with or without its suffix, as `7.mask.png` has `mask` and `mask.png`."""
    pattern = re.compile(rf"(^|[\W_]){re.escape(ending.lstrip('._'))}(\.\w+)?$", re.IGNORECASE)
    return np.array([bool(pattern.search(name)) for name in names], bool)


def _stem(name: str) -> str:
    own = unicodedata.normalize("NFC", name.rpartition("/")[2])
    return own.rpartition(".")[0] or own


@functools.lru_cache(4096)
def _said_by(folders: str) -> tuple[int, tuple[str, ...]]:
    splits = [found.split for found in map(named_split, folders.split("/")) if found]
    return splits[-1] if splits else -1, tuple(word for folder in folders.split("/") for word in plain_words(folder))


def _split(name: str) -> int:
    return _said_by(name.rpartition("/")[0])[0]


def _folder_words(name: str) -> tuple[str, ...]:
    return _said_by(name.rpartition("/")[0])[1]


def _places(images: Sequence[str], masks: Sequence[str]) -> list[Callable[[str], Hashable]]:
    """What an image's folders must have in common with its mask's, from the most to nothing."""
    words = [{word for name in names for word in _folder_words(name)} for names in (images, masks)]
    shared = words[0] & words[1]
    return [
        _folder_words,
        lambda name: tuple(sorted(_folder_words(name))),
        lambda name: tuple(filter(shared.__contains__, _folder_words(name))),
        _split,
        lambda name: (),
    ]


def _plain_stem(name: str, ending: str) -> tuple[str, ...]:
    return plain_words(re.sub(rf"[\W_]{re.escape(ending)}$", "", _stem(name), flags=re.I) if ending else _stem(name))


def _without_band(images: Sequence[str], masks: Sequence[str]) -> Sequence[str]:
    """nnU-Net calls the image of `7.png` `7_0000.png`."""
    short = [re.sub(r"_0000(?=\.\w+$)", "", name) for name in images]
    stems = set(map(_stem, masks))
    return short if set(short).isdisjoint(images) and stems <= set(map(_stem, short)) else images


def _matches(
    images: Sequence[str], masks: Sequence[str], place: Callable[[str], Hashable], stem: Callable[[str], Hashable]
) -> dict[int, list[int]]:
    """By image, the masks that suit it and no other."""
    by_key: dict[Hashable, list[int]] = collections.defaultdict(list)
    for row, name in enumerate(images):
        by_key[place(name), stem(name)].append(row)
    pairs: dict[int, list[int]] = collections.defaultdict(list)
    for number, name in enumerate(masks):
        rows = by_key.get((place(name), stem(name)), ())
        if len(rows) == 1 and len({_split(name), _split(images[rows[0]])} - {-1}) < 2:
            pairs[rows[0]].append(number)
    return pairs


def _pair_up(images: Sequence[str], masks: Sequence[str], ending: str = "") -> np.ndarray:
    """For each image the number of its mask, or -1. All are matched by one rule: the strictest that suits most."""
    plain = functools.lru_cache(None)(functools.partial(_plain_stem, ending=ending.lstrip("._").partition(".")[0]))

    def numbers(name: str) -> Hashable:
        return tuple(map(int, re.findall("[0-9]{1,18}", " ".join(plain(name))))) or name

    named = _without_band(images, masks)
    best: dict[int, list[int]] = {}
    is_guess = False
    for place, stems in [*((place, (_stem, plain)) for place in _places(images, masks)), (_split, (numbers,))]:
        for stem in stems:
            if len(best) < len(images) and len(pairs := _matches(named, masks, place, stem)) > len(best):
                best, is_guess = pairs, stem is numbers
        if 2 * sum(map(len, best.values())) > len(masks):
            break
    found = np.full(len(images), -1)
    for row, (number, *others) in best.items():
        if others:
            raise _two_masks(images[row], masks[number], masks[others[0]])
        found[row] = number
    _check_spare(images, masks, found)
    if best:
        row = min(best)
        how = ", by the numbers in their names, which is a guess" if is_guess else ""
        log.info("Masks: such as %s for %s%s.", masks[found[row]], images[row], how)
    return found


def _check_spare(images: Sequence[str], masks: Sequence[str], found: np.ndarray) -> None:
    """As `7_mask_1.png` beside `7_mask.png`, which may show a second object."""
    used = {masks[number].rpartition(".")[0]: row for row, number in enumerate(found.tolist()) if number >= 0}
    for number in np.setdiff1d(np.arange(len(masks)), found).tolist():
        first = re.sub(r"[\W_]*[0-9]+\)?$", "", masks[number].rpartition(".")[0])
        if first in used and has_mask_word(first.rpartition("/")[2]):
            raise _two_masks(images[used[first]], masks[found[used[first]]], masks[number])


def _two_masks(image: str, mask: str, other: str) -> UserError:
    return UserError(
        f"{image} has the masks {mask} and {other}. Merge them into one file; or name the folder of the right ones "
        "with --mask_root, or the ending of their names with --mask_column."
    )
