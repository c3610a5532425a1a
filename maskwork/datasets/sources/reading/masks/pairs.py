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

_NUMBER = r"(?:(?<!\d)[\W_]*\d+\)?)?"  # that the name of a further mask may end in
_PART = re.compile(r"(?: ?\d+|(?:^| )[a-z])$")  # the same, or a letter, among plain words


def by_name(listing: Listing, how: Reading) -> MaskFiles:
    ending, root = how.layout.mask_column or "", how.layout.mask_root
    has_ending = _ending_in(list(listing.names), ending, how) if ending else False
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
        masks = masks.without(~_ending_in(list(masks.names), ending, how), "others")
    folders = [name.rpartition("/")[0].rpartition("/")[2] for name in masks.names]
    if "SegmentationClass" in folders:  # beside which Pascal VOC has the same masks with numbered objects
        masks = masks.without(np.array(folders) == "SegmentationObject", "others")
    if is_mask.all() or not len(masks):
        lacking = f"masks whose names end in {ending!r}" if ending else "masks"
        raise UserError(f"{root or listing.origin} has no {lacking} beside its images. {HOW_TO_GIVE_MASKS}")
    images = listing.without(is_mask, "masks")
    found = MaskFiles.of(images, masks, _pair_up(list(images.names), list(masks.names), ending, how.as_written))
    if found.rows.max() < 0:
        raise UserError(
            f"No mask, such as {masks.path(0)}, has the name of exactly one image, such as {images.path(0)}. Name "
            "them alike, as 7.jpg and 7.png or 7_mask.png, or give a list with a column for each."
        )
    if len(spare := found.spare()):
        log.warning("Not used: %s without an image, such as %s.", pluralise(len(spare), "mask"), masks.path(spare[0]))
    return found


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


def _ending_in(names: Sequence[str], ending: str, how: Reading) -> np.ndarray:
    """Those whose name has that ending, with or without its suffix, as `7.mask.png` has `mask` and `mask.png`."""
    word, dot, suffix = map(re.escape, ending.lstrip("._").partition("."))
    pattern = re.compile(rf"(^|[\W_]){word}{'' if how.as_written else _NUMBER}{dot}{suffix}(\.\w+)?$", re.IGNORECASE)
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
    return plain_words(
        re.sub(rf"[\W_]{re.escape(ending)}({_NUMBER})$", r" \1", _stem(name), flags=re.I) if ending else _stem(name)
    )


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


def _best_matches(
    images: Sequence[str], masks: Sequence[str], plain: Callable[[str], tuple[str, ...]]
) -> tuple[dict[int, list[int]], bool]:
    """All are matched by one rule: the strictest that suits most. Also says whether that rule is a guess."""

    def numbers(name: str) -> Hashable:
        return tuple(map(int, re.findall("[0-9]{1,18}", " ".join(plain(name))))) or name

    named = _without_band(images, masks)
    best: dict[int, list[int]] = {}
    is_guess = False
    for place, stems in [*((place, (_stem, plain)) for place in _places(images, masks)), (_split, (numbers,))]:
        for stem in stems:
            if len(best) < len(images) and len(pairs := _matches(named, masks, place, stem)) > len(best):
                best, is_guess = dict(pairs), stem is numbers
        if 2 * sum(map(len, best.values())) > len(masks):
            break
    return best, is_guess


def _pair_up(images: Sequence[str], masks: Sequence[str], ending: str, as_written: bool) -> dict[int, list[int]]:
    """By image, the numbers of its masks."""
    plain = functools.lru_cache(None)(functools.partial(_plain_stem, ending=ending.lstrip("._").partition(".")[0]))
    own, is_guess = _best_matches(images, masks, plain)
    if several := [row for row, numbers in own.items() if len(numbers) > 1]:
        first, second = own[several[0]][:2]
        raise _two_masks(images[several[0]], masks[first], masks[second], are_kinds=len(several) == len(own))
    if len(own) < len(masks) and not as_written:
        _add_further(own, images, masks, plain)
        _check_spare(own, images, masks)
    if own:
        how = ", by the numbers in their names, which is a guess" if is_guess else ""
        log.info("Masks: such as %s for %s%s.", masks[own[min(own)][0]], images[min(own)], how)
    return own


def _spare(own: dict[int, list[int]], masks: Sequence[str]) -> list[int]:
    return sorted(set(range(len(masks))).difference(*own.values()))


def _add_further(
    own: dict[int, list[int]], images: Sequence[str], masks: Sequence[str], plain: Callable[[str], tuple[str, ...]]
) -> None:
    """As `7_mask_1.png` or `7_b.png` is of `7.png`, unless images have such names too, and its own may be missing."""

    def key(name: str) -> tuple[str, str]:
        return name[: name.rfind("/") + 1], " ".join(plain(name))

    def form(name: str) -> str:
        return re.sub(r"\d+|\b[a-z]\b", "0", key(name)[1])

    owners = {key(masks[first]): row for row, (first,) in own.items()}
    forms = {*map(form, images), *(form(masks[first]) for (first,) in own.values())}
    parts: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for number in _spare(own, masks):
        folder, words = key(masks[number])
        if _PART.search(words) and form(masks[number]) not in forms:
            parts[folder, _PART.sub("", words)].append(number)
    if rest := [whole for whole in parts if whole not in owners]:  # where the first mask has a number too
        pairs = _best_matches(images, [f"{folder}{words} mask.png" for folder, words in rest], plain)[0]
        owners.update({rest[first]: row for row, (first, *others) in pairs.items() if not (others or row in own)})
    for whole in filter(owners.__contains__, parts):
        own.setdefault(owners[whole], []).extend(parts[whole])


def _check_spare(own: dict[int, list[int]], images: Sequence[str], masks: Sequence[str]) -> None:
    """As `7_mask_left.png` beside `7_mask.png`. Where every image has such a file, it is another kind of mask."""
    used = {masks[numbers[0]].rpartition(".")[0]: row for row, numbers in own.items()}
    found: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
    for number in _spare(own, masks):
        name = masks[number].rpartition(".")[0]
        for first in filter(used.__contains__, (name[: end.start()] for end in re.finditer(r"[\W_]|(?<=\D)\d", name))):
            if has_mask_word(first.rpartition("/")[2]) or not re.search(r"\d", name[len(first) :]):
                found[name[len(first) :]].append((used[first], number))
    for (row, number), *others in found.values():
        if 1 + len(others) < len(own):
            raise _two_masks(images[row], masks[own[row][0]], masks[number], are_kinds=False)


def _two_masks(image: str, mask: str, other: str, are_kinds: bool) -> UserError:
    """Only where all images have both can one kind be chosen with nothing lost."""
    cure = (
        "If both show objects, merge them, or name the second as the first with a number, as 7_mask_2.png beside "
        "7_mask.png. Otherwise remove one."
    )
    if are_kinds:
        cure = (
            "If they show different classes, save them as one mask with a value for each class. If they are two forms "
            "of one mask, name the folder of the right ones with --mask_root, or their ending with --mask_column."
        )
    return UserError(f"{image} has the masks {mask} and {other}. {cure}")
