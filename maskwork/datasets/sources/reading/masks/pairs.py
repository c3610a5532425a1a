"""Which mask belongs to which image, by their names."""

from __future__ import annotations

import collections
import logging
import re
import unicodedata
from typing import Callable, Hashable, Sequence

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.mask_names import count_mask_words, has_mask_word, plain_words
from maskwork.datasets.sources.reading.masks.recognise import find_masks
from maskwork.datasets.sources.split_names import named_split
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def masks_among(listing: Listing) -> np.ndarray:
    """For each row, whether it is a mask, in data that is known to have some. Folders decide before file names."""
    words = np.array([sum(map(has_mask_word, place)) for place in listing.places])[listing.place_of]
    if words.min() < words.max():
        return words == words.max()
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


def _split(name: str) -> int:
    splits = [found.split for found in map(named_split, name.split("/")[:-1]) if found]
    return splits[-1] if splits else -1


def _keys(ending: str) -> list[Callable[[str], Hashable]]:
    """From the strictest to the loosest."""

    def stem(name: str) -> tuple[str, ...]:
        return plain_words(re.sub(rf"[\W_]{re.escape(ending)}$", "", _stem(name)) if ending else _stem(name))

    def folders(name: str) -> tuple[str, ...]:
        return tuple(sorted(word for folder in name.split("/")[:-1] for word in plain_words(folder)))

    return [
        lambda name: (folders(name), _stem(name)),
        lambda name: (folders(name), stem(name)),
        lambda name: (_split(name), _stem(name)),
        lambda name: (_split(name), stem(name)),
        _stem,
        stem,
        lambda name: (_split(name), tuple(map(int, re.findall("[0-9]{1,18}", " ".join(stem(name))))) or name),
    ]


def pair_up(images: Sequence[str], masks: Sequence[str], ending: str = "") -> np.ndarray:
    """For each image the number of its mask, or -1. All are matched by one rule: the strictest that suits most."""
    best: dict[int, list[int]] = {}
    is_guess = False
    keys = _keys(ending.lstrip("._").partition(".")[0])
    for key in keys:
        by_key: dict[Hashable, list[int]] = collections.defaultdict(list)
        for row, name in enumerate(images):
            by_key[key(name)].append(row)
        pairs: dict[int, list[int]] = collections.defaultdict(list)
        for number, name in enumerate(masks):
            rows = by_key.get(key(name), ())
            if len(rows) == 1 and len({_split(name), _split(images[rows[0]])} - {-1}) < 2:
                pairs[rows[0]].append(number)
        if len(pairs) > len(best):
            best, is_guess = pairs, key is keys[-1]
        if 2 * sum(map(len, best.values())) > len(masks):
            break
    found = np.full(len(images), -1)
    for row, (number, *others) in best.items():
        if others:
            raise UserError(
                f"{images[row]} has the masks {masks[number]} and {masks[others[0]]}. Name the folder of the right "
                "ones with --mask_root, or the ending of their names with --mask_column."
            )
        found[row] = number
    if best:
        row = min(best)
        how = ", by the numbers in their names, which is a guess" if is_guess else ""
        log.info("Masks: such as %s for %s%s.", masks[found[row]], images[row], how)
    return found
