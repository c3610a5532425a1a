"""Which mask belongs to which image, by their names."""

from __future__ import annotations

import collections
import functools
import logging
import re
import unicodedata
from typing import Callable, Hashable, Sequence

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.mask_names import count_mask_words, has_mask_word, plain_words
from maskwork.datasets.sources.reading.masks.recognise import MASK_FOLDER, find_masks
from maskwork.datasets.sources.split_names import named_split
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def masks_among(listing: Listing) -> np.ndarray:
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


def ending_in(names: Sequence[str], ending: str) -> np.ndarray:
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


def pair_up(images: Sequence[str], masks: Sequence[str], ending: str = "") -> np.ndarray:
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
