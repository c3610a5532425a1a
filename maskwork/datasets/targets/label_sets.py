"""Several labels for each sample. A sample holds one number, which stands for a set of classes."""

from __future__ import annotations

import collections
import itertools
import json
import logging
import re
from dataclasses import dataclass
from typing import Callable, Collection, Iterable, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.targets.base import Labels
from maskwork.datasets.targets.cells import ABSENT, BLANK, NO, STRAY, UNSURE, YES, LabelCells
from maskwork.datasets.targets.columns import Column, as_number, cell_text, class_name, in_class_order
from maskwork.datasets.targets.spellings import respelled_headings, respellings
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_DELIMITERS = "|;,"
_FEW_ANSWERS = 4
_ARRAYS = ("numbers", "starts", "members", "unsure_starts", "unsure_members")


class Sets(NamedTuple):
    """The classes of set n are `members[starts[n] : starts[n + 1]]`."""

    starts: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, sets: Iterable[Iterable[str]], classes: Sequence[str]) -> Sets:
        position = {name: number for number, name in enumerate(classes)}
        known = [[position[name] for name in sorted(names) if name in position] for names in sets]
        return cls(np.cumsum([0, *map(len, known)]), np.fromiter(itertools.chain.from_iterable(known), np.int64))

    def pairs(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position in `numbers`, and a class, for each class that each of those sets has."""
        counts = self.starts[numbers + 1] - self.starts[numbers]
        rows = np.arange(len(numbers)).repeat(counts)
        return rows, self.members[np.arange(len(rows)) + (self.starts[numbers] - counts.cumsum() + counts)[rows]]

    def named(self, classes: Sequence[str]) -> list[list[str]]:
        names = [classes[member] for member in self.members.tolist()]
        return [names[start:end] for start, end in zip(self.starts, self.starts[1:])]


@dataclass
class LabelSets(Labels):
    sets: Sets
    unsure: Sets | None = None  # for each set, the classes that count neither in the loss nor in the metrics

    @classmethod
    def of(cls, sets: Sequence[Collection[str]], numbers: np.ndarray, stated: Sequence[str] = ()) -> LabelSets:
        """`numbers` are positions in `sets`, which may repeat."""
        distinct: dict[frozenset[str], int] = {}
        merged = np.array([*(distinct.setdefault(frozenset(one), len(distinct)) for one in sets), -1], np.int32)
        classes = in_class_order(itertools.chain.from_iterable(distinct), stated)
        return cls(classes, merged[numbers], Sets.of(distinct, classes))

    @classmethod
    def read(cls, cells: LabelCells) -> LabelSets:
        columns = cells.flag_columns()
        if len(columns) > 1 or (columns and not (cells.headed or cells.others[1:])):
            return _from_flag_columns(columns, cells)
        column = cells.one_column()
        parts = _split_cells(column, cells)
        filled = [value for value, names in enumerate(parts) if names]
        if (vectors := as_vectors([parts[value] or [] for value in filled], column, cells)) is not None:
            by_value = np.full((len(column.values) + 1, vectors.shape[1]), ABSENT, np.int8)
            by_value[filled] = vectors
            flags, classes = by_value[column.codes], [column.stands_for(str(at)) for at in range(vectors.shape[1])]
            return _from_flags(flags, [column] * len(classes), flags[:, 0] != ABSENT, classes, cells, in_order=True)
        missing = cells.missing({name for names in parts for name in names or ()}) - {*column.class_names}
        if column.origin == "place":
            missing = set()
        sets = [{column.stands_for(class_name(name)) for name in names or ()} - missing for names in parts]
        is_missing = [names is None or bool(names and not found) for names, found in zip(parts, sets)]
        is_empty = column.per_row([not cell for cell in column.values], True)
        has_label = ~column.per_row(is_missing, True) & cells.in_labelled_splits(~is_empty)
        words = [cell for cell, without in zip(column.values, is_missing) if without]
        cells.warn_of_missing(words[:5], int(column.counts()[is_missing].sum()))
        has_label = _with_empty_rows(has_label, is_empty, cells)
        counted = ((name, count) for names, count in zip(sets, column.counts().tolist()) for name in names)
        spelled = respellings(counted, cells, column)
        stated = column.class_names if set().union(*sets) <= set(column.class_names) else ()
        sets = [{spelled.get(name, name) for name in names} for names in sets]
        return cls.of(sets, np.where(has_label, column.codes, -1), [spelled.get(name, name) for name in stated])

    def pairs(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position in `indices`, and a class, for each class that each of those samples has."""
        return self.sets.pairs(self.numbers[indices].astype(np.int64))

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        flags = np.zeros((len(indices), len(self.names)), np.float32)
        flags[self.pairs(indices)] = 1
        if self.unsure is None:
            return {"label": flags}
        weights = np.ones_like(flags)
        weights[self.unsure.pairs(self.numbers[indices])] = 0
        return {"label": flags, "label_weight": weights}

    def text(self, index: int) -> str:
        return "|".join(self.names[c] for c in self.pairs(np.array([index]))[1]) if self.numbers[index] >= 0 else ""

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(_ARRAYS, (self.numbers, *self.sets, *(self.unsure or ()))))

    @classmethod
    def from_arrays(cls, names: list[str], arrays: dict[str, np.ndarray]) -> LabelSets:
        numbers, starts, members, *unsure = (arrays[name] for name in _ARRAYS if name in arrays)
        return cls(names, numbers, Sets(starts, members), Sets(*unsure) if unsure else None)

    def identity(self) -> np.ndarray:
        numbers = self.numbers[self.labelled()].astype(np.int64)
        return np.hstack([np.stack(sets.pairs(numbers)) for sets in (self.sets, self.unsure) if sets])

    def strata(self, share: float) -> np.ndarray:
        """The sets that are too rare to split are split together."""
        return np.where(np.bincount(self.numbers)[self.numbers] * share < 1, len(self.sets.starts), self.numbers)

    def sizes(self) -> np.ndarray:
        return np.bincount(self.pairs(np.flatnonzero(self.labelled()))[1], minlength=len(self.names))

    def with_names(self, names: Sequence[str]) -> LabelSets:
        sets, unsure = (one and Sets.of(one.named(self.names), names) for one in (self.sets, self.unsure))
        assert sets
        return LabelSets(list(names), self.numbers, sets, unsure)

    def check_learnable(self, origin: str) -> None:
        if not self.names_in_use():
            raise UserError(f"No training sample of {origin} has any of the labels. Check --label_column.")

    def with_repeats(self, firsts: np.ndarray, where: Callable[[int], str]) -> tuple[LabelSets, bool]:
        """A table may have a row for each label of a file."""
        differing = np.flatnonzero((self.numbers != self.numbers[firsts]) & self.labelled()).tolist()
        if not differing:
            return self, False
        if self.unsure:
            raise UserError(f"{where(differing[0])}: the file has other labels in a row above. Keep one of the rows.")
        sets, numbers = [set(names) for names in self.sets.named(self.names)], self.numbers.copy()
        merged: dict[int, set[str]] = collections.defaultdict(set)
        for row in (*differing, *np.unique(firsts[differing]).tolist()):
            merged[firsts[row]].update(sets[numbers[row]] if numbers[row] >= 0 else ())
        numbers[list(merged)] = len(sets) + np.arange(len(merged))
        sets += merged.values()
        return LabelSets.of(sets, numbers, self.names), True


def as_list(cell: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy writes it. None for any other cell."""
    if not re.fullmatch(r"\[.*\]|\(.*\)|\{.*\}", cell, re.DOTALL):
        return None
    try:
        return [cell_text(item) for item in json.loads(cell)]
    except (ValueError, RecursionError):
        bare = r"[^,]+" if "," in cell else r"\S+" if None not in map(as_number, cell[1:-1].split()) else r".+"
        items = re.findall(rf"""\s*(?:'([^']*)'|"([^"]*)"|({bare}))""", cell[1:-1].strip())
        return [text for item in items if (text := "".join(item).strip())]


def as_vectors(lists: Sequence[Sequence[str]], column: Column, cells: LabelCells) -> np.ndarray | None:
    """`[lists, labels]` of what each item says, if all are equally long and have a 0 or 1 for each label."""
    lengths = set(map(len, lists))
    if len(lengths) != 1 or min(lengths) < 2 or len(column.class_names) not in (0, *lengths):
        return None
    answers = np.array([cells.answers(one) for one in lists], np.int8)
    return None if (answers == STRAY).any() else answers


def _split_cells(column: Column, cells: LabelCells) -> list[list[str] | None]:
    """Each different cell's items, or None for a cell such as NA."""
    texts = [column.stands_for(cell) if column.origin == "place" else cell for cell in column.values]
    lists, missing = list(map(as_list, texts)), cells.missing(texts) - {"", *column.class_names}
    plain = [text for text, items in zip(texts, lists) if items is None and text not in missing]
    mark = next((mark for mark in _DELIMITERS if any(mark in text for text in plain)), " ")
    if any(mark in text for text in plain):
        guess = "spaces, which is a guess; a | would settle it"
        log.info("Labels are parted at %s.", guess if mark == " " else repr(mark))
    split = ([part.strip() for part in text.split(mark) if part.strip()] for text in texts)
    return [
        None if text in missing else own if own is not None else parts for text, own, parts in zip(texts, lists, split)
    ]


def _from_flag_columns(columns: list[Column], cells: LabelCells) -> LabelSets:
    flags = cells.flags(columns)
    if (flags == STRAY).any():
        raise UserError(
            f"{cells.first_cell(columns, flags == STRAY)} among 0 and 1. Correct the cell, or name the columns of "
            "labels as in --label_column A,B."
        )
    if not all(column.heading for column in columns):
        raise UserError(f"The columns of labels in {cells.origin} need headings, which name the labels.")
    has_label = (flags != ABSENT).any(1) & cells.in_labelled_splits((flags < BLANK).sum(1) > 0)
    has_label = _with_empty_rows(has_label, (flags < BLANK).sum(1) == 0, cells)
    cells.use(columns)
    for other in () if cells.named else cells.others:
        if other not in columns and len(other.values) <= _FEW_ANSWERS and {NO, YES} <= set(cells.answers(other.values)):
            log.warning("The column %s is not taken for a label, since it has cells besides 0 and 1.", other.name)
    return _from_flags(flags, columns, has_label, respelled_headings(columns, cells), cells, in_order=False)


def _with_empty_rows(has_label: np.ndarray, is_empty: np.ndarray, cells: LabelCells) -> np.ndarray:
    """Which rows are labelled. An empty one may have none of the labels, or nobody may have looked at it yet."""
    meaning, is_empty = "none" if cells.as_written else cells.layout.empty_labels, is_empty & has_label
    if meaning is None and is_empty.any():
        raise UserError(
            f"{cells.where(int(is_empty.argmax()))}: the labels are empty, as in {is_empty.sum():,} of "
            f"{pluralise(int(has_label.sum()), 'row')}. If those are not labelled yet, give --empty_labels skip. "
            "If they have none of the labels, give --empty_labels none."
        )
    return has_label & ~is_empty if meaning == "skip" else has_label


def _from_flags(
    flags: np.ndarray, columns: list[Column], has_label: np.ndarray, names: list[str], cells: LabelCells, in_order: bool
) -> LabelSets:
    """`columns` has the one that each of `names` was read from. Unless those are `in_order`, they are sorted."""
    meaning, is_unsure = cells.layout.uncertain, flags == UNSURE
    if is_unsure.any():
        count = pluralise(int(is_unsure.sum()), "cell")
        if meaning is None:
            raise UserError(
                f"{cells.first_cell(columns, is_unsure)}, which is neither 0 nor 1 ({count} in all). Say what "
                "that means with --uncertain positive, negative or ignore."
            )
        log.info("Neither 0 nor 1: %s, with --uncertain %s.", count, meaning)
    states = ((flags == YES) | (is_unsure & (meaning == "positive"))) + 2 * (is_unsure & (meaning == "ignore"))
    distinct, numbers = np.unique(states.astype(np.int8), axis=0, return_inverse=True)
    classes, headings = in_class_order(names, names if in_order else ()), np.array(names, object)
    sets, unsure = (Sets.of((headings[row == state] for row in distinct), classes) for state in (1, 2))
    numbers = np.where(has_label, numbers.reshape(-1), -1).astype(np.int32)
    return LabelSets(classes, numbers, sets, unsure if len(unsure.members) else None)


def looks_like_sets(classes: Sequence[str]) -> str | None:
    """An example, if some class names are made of others, or of parts that others have too."""
    mark = next((mark for mark in _DELIMITERS if any(mark in name for name in classes)), None)
    if mark is None:
        return None
    parts = [part.strip() for name in classes for part in name.split(mark)]
    shared = len(set(parts)) < 0.9 * len(parts) or mark == "|"
    return next(name for name in classes if mark in name) if shared else None
