"""Finding splits and classes in a tree of folders."""

from __future__ import annotations

import unicodedata
from typing import Collection, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing, Place, shared_folders
from maskwork.datasets.sources.split_names import (
    ALSO_CLASSES,
    SPLIT_NAMES,
    SPLIT_WORDS,
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    named_split,
)
from maskwork.wording import abbreviate


class _Folder:
    def __init__(self) -> None:
        self.inside: dict[str, _Folder] = {}
        self.splits: dict[str, int] | None = None  # of those inside, once they are known


class FolderLayout(NamedTuple):
    """For each place."""

    splits: list[int]
    classes: list[str]  # empty for none
    note: str  # how the splits were found, unless that is obvious

    def splits_in(self, listing: Listing) -> np.ndarray:
        """For each row. A list's folders give splits only if a training split and another are among them."""
        counts = listing.lines is None or (TRAIN in self.splits and bool({VALIDATION, TEST} & set(self.splits)))
        return np.array(self.splits, np.uint8)[listing.place_of] * counts


def read_layout(
    places: Sequence[Place], find_splits: bool = True, unwrap: bool = False, known: Collection[str] = ()
) -> FolderLayout:
    """A place's split is the first split folder on its way. Its class is the folder below that, or else at the top.

    With `unwrap`, folders that only hold the class folders are passed over, unless they are `known` to be classes.
    """
    top = _Folder()
    for place in places:
        folder = top
        for name in place:
            folder = folder.inside.setdefault(name, _Folder())
    splits, befores, afters, deciding = [], [], [], {}
    for place in places:
        split, before, after = _follow(place, top) if find_splits else (TRAIN, place, ())
        if len(before) < len(place):
            deciding[place[: len(before) + 1]] = split
        splits.append(split)
        befores.append(before)
        afters.append(after)
    above, below = (_first_folders(paths, unwrap, known) for paths in (befores, afters))
    if unwrap:
        below = _with_own_wrappers(below, afters, splits, known)
    if unwrap and deciding and len(set(above)) == 1 and above[0] not in known:  # it only holds the splits
        above = [""] * len(places)
    by_above = len({name for name, split in zip(below, splits) if split == TRAIN} - {""}) < 2 and len(set(above)) > 1
    names = [a if by_above or not (b or (deciding and not a)) else b for a, b in zip(above, below)]
    classes = [unicodedata.normalize("NFC", name) for name in names]  # macOS decomposes accents
    return FolderLayout(splits, classes, _note({place: split for place, split in deciding.items() if split != UNUSED}))


def _first_folders(paths: Sequence[Place], unwrap: bool, known: Collection[str]) -> list[str]:
    shared = shared_folders([path for path in paths if path]) if unwrap else ()
    depth = len(shared)
    if set(shared) & set(known) or len({path[depth] for path in paths if len(path) > depth}) < 2:
        depth = next((at for at, name in enumerate(shared) if name in known), 0)
    return ["".join(path[depth : depth + 1]) for path in paths]


def _with_own_wrappers(names: list[str], paths: list[Place], splits: list[int], known: Collection[str]) -> list[str]:
    """Each split may hold its class folders in a folder of its own. The training split tells which they are."""
    own = _first_folders([path if split == TRAIN else () for path, split in zip(paths, splits)], True, known)
    if len(classes := set(own) - {""}) < 2:
        return names
    return [
        trained or (name if name in classes else next((folder for folder in path if folder in classes), name))
        for trained, name, path in zip(own, names, paths)
    ]


def _follow(place: Place, folder: _Folder) -> tuple[int, Place, Place]:
    """The split, and the folders above and below the one that decides it."""
    at_top = True
    for depth in range(len(place) + 1):
        if folder.splits is None:
            folder.splits = _split_folders(folder, at_top)
        name = place[depth] if depth < len(place) else None
        if name in folder.splits:
            is_doubled = list(folder.inside[name].inside) == [name]  # as in train/train/cat
            return folder.splits[name], place[:depth], place[depth + 1 + is_doubled :]
        if TRAIN in folder.splits.values():  # what lies beside the training split is not part of it
            return UNUSED, place[:depth], ()
        if name is not None:
            at_top, folder = at_top and len(folder.inside) == 1, folder.inside[name]
    return TRAIN, place, ()


def _split_folders(parent: _Folder, at_top: bool) -> dict[str, int]:
    """Those of a folder's subfolders that are splits. Beside `bus` and `car`, a `train` is a class."""
    names = parent.inside
    named = {name: found for name in names if (found := named_split(name))}
    kinds = {found.split for found in named.values()}
    if not (TRAIN in kinds and len(kinds) > 1 and 2 * len(named) >= len(names)):
        named = {name: found for name, found in named.items() if found.is_plain}
        kinds = {found.split for found in named.values()}
    if not (TRAIN in kinds and len(kinds) > 1):
        named = {
            name: found
            for name, found in named.items()
            if found.word not in ALSO_CLASSES
            or (at_top and (len(names) == 1 or (found.split == TRAIN and names[name].inside)))
        }
    # Of `validation` and `val`, one is often a link to the other.
    validations = [name for name, found in named.items() if found.split == VALIDATION]
    spare = sorted(validations, key=lambda name: list(SPLIT_WORDS).index(named[name].word))[1:]
    return {name: UNUSED if name in spare else found.split for name, found in named.items()}


def _note(deciding: dict[Place, int]) -> str:
    is_obvious = all(place in [("train",), ("validation",), ("val",), ("test",)] for place in deciding)
    if is_obvious and (not deciding or TRAIN in deciding.values()):
        return ""
    listed = abbreviate([f"{'/'.join(place)} ({SPLIT_NAMES[split]})" for place, split in deciding.items()])
    return f"Taken for splits: {listed}. If they are classes, add --no_find_splits."
