"""What people call their splits, and finding splits and classes in a tree of folders."""

from __future__ import annotations

import collections
import re
import unicodedata
from typing import Dict, NamedTuple, Sequence, Tuple

from maskwork.errors import some

TRAIN, VALIDATION, UNUSED, TEST = range(4)
SPLIT_NAMES = {TRAIN: "train", VALIDATION: "validation", TEST: "test", UNUSED: "unused"}
_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], TRAIN),
    **dict.fromkeys(["validation", "val", "valid", "validate", "dev", "development"], VALIDATION),
    **dict.fromkeys(["test", "testing", "tst", "holdout", "heldout", "eval", "evaluation"], TEST),
}
_ALSO_CLASSES = {"train", "training", "trn", "valid", "dev", "development", "eval", "evaluation", "tst"}
_FILLERS = "s|sets?|data|dataset|images?|imgs?|pics|pictures|photos|videos?|files|samples|split|public|private"
_SPLIT_WORD = re.compile(f"({'|'.join(_WORDS)})(?:{_FILLERS})?")

Place = Tuple[str, ...]  # the folders that lead to a sample
_Tree = Dict[Place, Dict[str, None]]  # each folder's subfolders, in order


class Named(NamedTuple):
    split: int
    word: str
    is_plain: bool  # whether it says nothing else, as `Test set 2` does not, and `test_tube` does


def named_split(name: str) -> Named | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"\b(hold|held)[ _-]out", r"\1out", spaced))
    found = [match[1] for match in map(_SPLIT_WORD.fullmatch, words) if match]
    splits = {_WORDS[word] for word in found}
    if not splits or {TRAIN, TEST} <= splits:
        return None
    rest = [word for word in words if not (_SPLIT_WORD.fullmatch(word) or re.fullmatch(_FILLERS, word))]
    return Named(TRAIN if TRAIN in splits else max(splits), found[0], not rest)


class Layout(NamedTuple):
    """For each place."""

    splits: list[int]
    classes: list[str]  # empty for none
    note: str  # how the splits were found, unless that is obvious


def read_layout(places: Sequence[Place], find_splits: bool = True) -> Layout:
    """A place's split is the first split folder on its way. Its class is the folder below that, or else at the top."""
    tree: _Tree = collections.defaultdict(dict)
    for place in places:
        for depth, name in enumerate(place):
            tree[place[:depth]][name] = None
    found = {parent: _split_folders(tree, parent) for parent in tree} if find_splits else {}
    splits, above, below, deciding = [], [], [], {}
    for place in places:
        split, before, after = _follow(place, found)
        if len(before) < len(place):
            deciding[(*before, place[len(before)])] = split
            if after and list(tree[place[: len(before) + 1]]) == [place[len(before)]]:  # as in train/train/cat
                after = after[1:]
        splits.append(split)
        above.append(before[0] if before else "")
        below.append(after[0] if after else "")
    by_above = len({name for name, split in zip(below, splits) if split == TRAIN} - {""}) < 2 and len(set(above)) > 1
    names = [a if by_above or not (b or (deciding and not a)) else b for a, b in zip(above, below)]
    classes = [unicodedata.normalize("NFC", name) for name in names]  # macOS decomposes accents
    return Layout(splits, classes, _note({place: split for place, split in deciding.items() if split != UNUSED}))


def _follow(place: Place, found: dict[Place, dict[str, int]]) -> tuple[int, Place, Place]:
    """The split, and the folders above and below the one that decides it."""
    for depth in range(len(place) + 1):
        here = found.get(place[:depth], {})
        if depth < len(place) and place[depth] in here:
            return here[place[depth]], place[:depth], place[depth + 1 :]
        if TRAIN in here.values():  # what lies beside the training split is not part of it
            return UNUSED, place[:depth], ()
    return TRAIN, place, ()


def _split_folders(tree: _Tree, parent: Place) -> dict[str, int]:
    """Those of a folder's subfolders that are splits. Beside `bus` and `car`, a `train` is a class."""
    names = tree[parent]
    named = {name: found for name in names if (found := named_split(name))}
    kinds = {found.split for found in named.values()}
    if not (TRAIN in kinds and len(kinds) > 1 and 2 * len(named) >= len(names)):
        named = {name: found for name, found in named.items() if found.is_plain}
        kinds = {found.split for found in named.values()}
    if not (TRAIN in kinds and len(kinds) > 1):
        at_top = all(len(tree[parent[:depth]]) == 1 for depth in range(len(parent)))
        named = {
            name: found
            for name, found in named.items()
            if found.word not in _ALSO_CLASSES
            or (at_top and (len(names) == 1 or (found.split == TRAIN and (*parent, name) in tree)))
        }
    # Of `validation` and `val`, one is often a link to the other.
    validations = [name for name, found in named.items() if found.split == VALIDATION]
    spare = sorted(validations, key=lambda name: list(_WORDS).index(named[name].word))[1:]
    return {name: UNUSED if name in spare else found.split for name, found in named.items()}


def _note(deciding: dict[Place, int]) -> str:
    is_obvious = all(place in [("train",), ("validation",), ("val",), ("test",)] for place in deciding)
    if is_obvious and (not deciding or TRAIN in deciding.values()):
        return ""
    listed = some([f"{'/'.join(place)} ({SPLIT_NAMES[split]})" for place, split in deciding.items()])
    return f"Taken for splits: {listed}. If they are classes, add --no_find_splits."
