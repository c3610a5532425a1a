"""Which files are named as masks are. Only a look at their pixels tells whether they are masks."""

from __future__ import annotations

import re
from typing import Sequence

import numpy as np

_WORDS = "masks?|labels?|annotations?|annots?|seg|segs|segmentations?|gt|ground ?truths?|trimaps?|manual|labelids"
_MASK_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])")
_OF_EITHER = re.compile(rf"(?<![a-z])(manual\d|label ids|gt fine|left img8bit|images?|imgs?|{_WORDS})(?![a-z])")
_MAYBE = re.compile("mask|label|annot|seg|gt|truth|trimap|manual", re.IGNORECASE)
_LOSSY = ("jpg", "jpeg", "jpe", "jfif", "webp")


def _words(name: str) -> str:
    """CamVid's `trainannot` is two."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?=annot)(?:(?<=train)|(?<=val)|(?<=test))", " ", name).lower()


def has_mask_word(name: str) -> bool:
    """As `masks`, `SegmentationClass` and `7_mask.png` have."""
    return bool(_MAYBE.search(name) and _MASK_WORD.search(_words(name)))


def count_mask_words(name: str) -> int:
    return len(_MASK_WORD.findall(_words(name)))


def plain_words(name: str) -> tuple[str, ...]:
    """Without those that only say whether it is an image or a mask."""
    return tuple(_OF_EITHER.sub(" ", _words(name)).split())


def last_mask_word(name: str) -> str:
    return "".join(_MASK_WORD.findall(_words(name))[-1:])


def named_like_masks(names: Sequence[str]) -> np.ndarray:
    """For pictures of one folder: those with such a word, and those beside a JPEG or TIFF of the same stem."""
    parts = [name.rpartition(".") for name in names]
    found = np.zeros(len(names), bool)
    if _MAYBE.search("/".join(names)):
        found |= np.fromiter(map(has_mask_word, names), bool, len(names))
    if len({suffix for _, _, suffix in parts}) > 1:
        suffixes = [suffix.lower() for _, _, suffix in parts]
        ranks = [0 if suffix in _LOSSY else 2 if suffix in ("png", "gif") else 1 for suffix in suffixes]
        best: dict[str, int] = {}
        for (stem, _, _), rank in zip(parts, ranks):
            best[stem] = min(rank, best.get(stem, rank))
        found |= np.array([rank > best[stem] for (stem, _, _), rank in zip(parts, ranks)], bool)
    return found
