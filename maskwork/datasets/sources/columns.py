"""Which columns of a table hold the labels and the splits. A flag wins over a heading, and a heading over a guess."""

from __future__ import annotations

import re
import sys
import unicodedata
from typing import Callable, Collection, Mapping, NamedTuple, Sequence

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.splits import TEST, TRAIN, UNUSED, named_split
from maskwork.datasets.sources.tags import joined
from maskwork.errors import UserError, some

# Headings in order of preference, without case, spaces or punctuation.
PATH_HEADINGS = ["path", "filepath", "imagepath", "imgpath", "videopath", "filename", "file", "imagefile"]
PATH_HEADINGS += ["image", "img", "imagename", "video", "scene"]
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "cls")
_SPLIT_HEADINGS = ("split", "subset", "set", "partition")
_NEVER_LABELS = ("", "id", "index", "unnamed0", "caption", "note", "notes", "comment", "fold", "kfold")
_ANSWERS = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "f", ""], False),
}
MOST_VALUES = 64  # that are collected of a column, to see what it is


class Columns(NamedTuple):
    label: int | None
    splits: Mapping[int, Mapping[str, int]]  # by column, the split that each of its values stands for
    notes: list[str]  # what was taken, and what was guessed
    unlabelled: str  # why there are no labels, if the user can settle it
    flags: Mapping[int, str] = {}  # in place of `label`: columns of 0 and 1, with their classes

    def label_of(self, cell: Callable[[int], str]) -> str:
        if self.flags:
            return joined(name for column, name in self.flags.items() if _ANSWERS[cell(column).lower()])
        return "" if self.label is None else class_name(cell(self.label))

    def split_of(self, cell: Callable[[int], str]) -> int:
        """Raises KeyError for a value that is no split."""
        return max((meanings[cell(column)] for column, meanings in self.splits.items()), default=TRAIN)


def heading(cell: str) -> str:
    return re.sub(r"[^a-z0-9]", "", cell.lower())


def class_name(cell: str) -> str:
    """Spreadsheets and pandas write the label 3 as 3.0."""
    if cell.endswith("0") and (number := re.fullmatch(r"(-?[0-9]+)[.,]00?", cell)):
        cell = number[1]
    return sys.intern(unicodedata.normalize("NFC", cell))


def named_column(flag: str, given: str, header: Sequence[str], width: int, origin: str) -> int:
    """By its heading, or by its number from 1."""
    for same in (str, str.casefold):
        if same(given) in (headings := [same(cell) for cell in header]):
            return headings.index(same(given))
    if given.isdecimal() and len(given) < 9 and 1 <= int(given) <= width:
        return int(given) - 1
    has = f"has the columns {some(list(header))}" if header else f"has no headings, so give a number from 1 to {width}"
    raise UserError(f"--{flag} is {given!r}, but {origin} {has}.")


def find_columns(
    origin: str, header: Sequence[str], values: Mapping[int, Collection[str]], layout: LayoutSettings
) -> Columns:
    """`values` has, for each column that is no path, its different values from all rows, up to MOST_VALUES."""
    headings, width = [heading(cell) for cell in header], max(len(header), max(values, default=0) + 1)

    def title(column: int) -> str:
        return repr(header[column]) if header and header[column] else f"number {column + 1}"

    def stated(flag: str, usual: Sequence[str], taken: int | None = None) -> int | None:
        if given := getattr(layout, flag):
            return named_column(flag, given, header, width, origin)
        known = [headings.index(name) for name in usual if name in headings]
        return next((column for column in known if column != taken and column in values), None)

    def is_flag(column: int) -> bool:
        return bool(header and header[column]) and set(map(str.lower, values[column])) <= _ANSWERS.keys()

    listed = (layout.label_column or "").split(",") if layout.multi_label and layout.label_column not in header else []
    flags = [named_column("label_column", name.strip(), header, width, origin) for name in listed if len(listed) > 1]
    if wrong := [title(column) for column in flags if column not in values or not is_flag(column)]:
        raise UserError(f"The column {wrong[0]} of {origin} needs a heading, and only 0 and 1 below it.")
    label = None if flags else stated("label_column", LABEL_HEADINGS)
    split = stated("split_column", _SPLIT_HEADINGS, label)
    others = [column for column, found in values.items() if column not in (label, split) and set(found) - {""}]
    meanings = {column: _meanings(headings[column] if header else "", values[column]) for column in others}
    splits = {column: found for column, found in meanings.items() if found}
    others = [c for c in others if c not in splits and not (header and headings[c] in _NEVER_LABELS)]
    if not layout.find_splits:
        splits = {}
    elif split is not None:
        splits = {split: _meanings(headings[split] if header else "", values.get(split, ()), stated=True)}
    elif len(splits) > 1 and not all(set(map(str.lower, values[column])) <= _ANSWERS.keys() for column in splits):
        raise UserError(f"{origin} has splits in the columns {some(list(map(title, splits)))}. Give --split_column.")

    notes, unlabelled = [], ""
    possible = list(filter(is_flag, others)) if label is None else []
    if flags or (layout.multi_label and len(possible) > 1):
        flags = flags or possible
        unused = [title(column) for column in others if column not in flags]
        taken = some(list(map(title, flags))) + (f", and not {some(unused)}" if unused else "")
        notes.append(f"Labels: the {len(flags)} columns {taken}. --label_column A,B names others.")
    elif label is None and len(others) == 1:
        label = others[0]
        notes.append(f"Labels: the column {title(label)}, which is a guess; --label_column names another.")
    elif label is not None:
        notes.append(f"Labels: the column {title(label)}.")
    elif others:
        unlabelled = f"Any of the columns {some(list(map(title, others)))} could hold them. Give --label_column."
        unlabelled += " If each is one label of several, give --multi_label." if len(possible) > 1 else ""
    if splits:
        guessed = "" if split is not None else ", which is a guess; --split_column names another"
        notes.append(f"Splits: the column {' and '.join(map(title, splits))}{guessed}.")
    return Columns(label, splits, notes, unlabelled, {column: class_name(header[column]) for column in flags})


def _meanings(title: str, values: Collection[str], stated: bool = False) -> dict[str, int]:
    """The split of each value that names one. Unless it is `stated` to, a column that holds no splits gets none."""
    asks = named_split(re.sub("^(is|in|for)", "", title))
    is_question = (
        asks and asks.is_plain and (stated or title[:2] in ("is", "in", "fo") or asks.word not in ("train", "valid"))
    )
    if asks and is_question and all(value.lower() in _ANSWERS for value in values):
        otherwise = TEST if asks.split == TRAIN else TRAIN
        return {value: asks.split if _ANSWERS[value.lower()] else otherwise for value in values}
    named = {value: found.split for value in values if (found := named_split(value)) and (found.is_plain or stated)}
    kinds, unknown = set(named.values()), set(values) - {*named, ""}
    if not (stated or (named and not unknown) or (TRAIN in kinds and len(kinds) > 1 and len(unknown) <= len(named))):
        return {}
    return {**named, "": UNUSED if TRAIN in kinds else TRAIN}
