"""One class for each sample."""

from __future__ import annotations

import logging
import re
from typing import Callable, Sequence

import numpy as np

from maskwork.datasets.targets.base import Labels
from maskwork.datasets.targets.cells import ABSENT, BLANK, HOW_TO_LABEL, NO, YES, LabelCells
from maskwork.datasets.targets.columns import Column, as_number, class_name, in_class_order
from maskwork.datasets.targets.label_sets import as_list, as_vectors, looks_like_sets
from maskwork.datasets.targets.notation import number_in_any
from maskwork.datasets.targets.spellings import respelled_headings, respellings
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_FEW_VALUES = 10
_NAMES_A_CLASS = re.compile("^$|(labels?|class|classname|category|cls|id|idx|index|code|type|kind)$")
_NAMES_A_QUANTITY = re.compile(
    r"\b(age|count|n|num|size|length|width|height|weight|mass|area|volume|price|score|year|angle|mm|cm|kg)s?\b"
)


class Classes(Labels):
    """A sample's number is its class's position in `names`."""

    @classmethod
    def none(cls, count: int) -> Classes:
        return cls([], np.full(count, -1, np.int32))

    @classmethod
    def sorted_by_name(cls, names: Sequence[str], codes: np.ndarray) -> Classes:
        """`codes` are positions in `names`, or -1."""
        return Classes(list(names), codes).with_names(sorted(set(names) - {""}))

    @classmethod
    def read(cls, cells: LabelCells) -> Classes:
        if one_hot := _from_one_hot_columns(cells):
            return one_hot
        column = cells.one_column()
        written = [class_name(cell) for cell in _without_brackets(column, cells)]
        missing = cells.missing([] if column.class_names else written)
        is_missing = [name in missing and column.stands_for(name) == name for name in written]
        names = ["" if without else column.stands_for(name) for name, without in zip(written, is_missing)]
        words = {name for name, without in zip(written, is_missing) if without and name}
        cells.warn_of_missing(words, int(column.counts()[[name in words for name in written]].sum()))
        if not (column.class_names or cells.known or cells.layout.target):
            _refuse_numbers(column, names, cells)
            _refuse_sets(column, names, cells)
        if "None" in names and not (column.class_names or cells.known or cells.layout.missing_values):
            log.warning("'None' is taken for a class. If it means that there is no label, give --missing_values None.")
        spelled = respellings(zip(names, column.counts().tolist()), cells, column)
        names, stated = ([spelled.get(name, name) for name in own] for own in (names, column.class_names))
        classes = in_class_order(names, stated)
        return cls(classes, column.per_row(_positions(names, classes), -1).astype(np.int32))

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"label": self.numbers[indices].astype(np.int64)}

    def pairs(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position in `indices`, and that sample's class."""
        return np.arange(len(indices)), self.numbers[indices].astype(np.int64)

    def text(self, index: int) -> str:
        return self.names[self.numbers[index]] if self.numbers[index] >= 0 else ""

    def arrays(self) -> dict[str, np.ndarray]:
        return {"numbers": self.numbers}

    def identity(self) -> np.ndarray:
        return self.numbers.astype(np.int64)

    def strata(self, share: float) -> np.ndarray:
        return self.numbers

    def sizes(self) -> np.ndarray:
        return np.bincount(self.numbers + 1, minlength=len(self.names) + 1)[1:]

    def with_names(self, names: Sequence[str]) -> Classes:
        return Classes(list(names), np.array([*_positions(self.names, names), -1], np.int32)[self.numbers])

    def check_learnable(self, origin: str) -> None:
        if len(names := self.names_in_use()) < 2:
            raise UserError(
                f"{origin} has only one class, {names[0]!r}, to train on, and two are needed. To learn from good "
                f"samples alone, give --target anomaly. {HOW_TO_LABEL}"
            )

    def with_repeats(self, firsts: np.ndarray, where: Callable[[int], str]) -> tuple[Classes, bool]:
        differs = (self.numbers != self.numbers[firsts]) & self.labelled() & self.labelled()[firsts]
        if count := len(np.unique(firsts[differs])):
            row = int(differs.argmax())
            message = (
                f"{where(row)}: the file has the label {self.text(row)!r} here and {self.text(firsts[row])!r} above. "
                f"That is so for {pluralise(count, 'file')}. If a file can have several labels, give --target labels; "
                "otherwise correct the rows."
            )
            if 2 * count > len(np.unique(firsts)) > _FEW_VALUES:
                raise UserError(message)
            log.warning("%s", message)
        return self, False


def _positions(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    position = {name: number for number, name in enumerate(classes)}
    return [position.get(name, -1) for name in names]


def _from_one_hot_columns(cells: LabelCells) -> Classes | None:
    """Columns of 0 and 1, of which each row has one. They are not guessed where something else could be the label."""
    columns = cells.flag_columns()
    if len(columns) < (3 if cells.headed in columns and not cells.named else 2):
        return None
    has_folders = cells.folders and len(cells.folders.class_names) > 1
    has_rival = has_folders or any(column not in columns for column in cells.plain_others())
    if has_rival and not cells.named:
        return None
    flags = cells.flags(columns)
    has_label = (flags < BLANK).any(1)
    is_wrong = has_label & (((flags == YES).sum(1) != 1) | ~np.isin(flags, (NO, YES, BLANK, ABSENT)).all(1))
    if is_wrong.any():
        if cells.named:
            raise UserError(
                f"{cells.where(int(is_wrong.argmax()))}: these columns do not have one 1 among zeros. If a sample can "
                "have several labels or none, give --target labels."
            )
        return None
    cells.use(columns)
    numbers = np.where(has_label, (flags == YES).argmax(1), -1).astype(np.int32)
    names = respelled_headings(columns, cells)
    return Classes(names, numbers).with_names(list(dict.fromkeys(names)))


def _without_brackets(column: Column, cells: LabelCells) -> list[str]:
    """A list of one name is that name, and a vector with one 1 is that position."""
    lists = [as_list(cell) if cell.startswith("[") else None for cell in column.values]
    if all(one is None for one in lists):
        return column.values
    vectors = as_vectors([one for one in lists if one is not None], column, cells) is not None
    plain = []
    for value, (cell, one) in enumerate(zip(column.values, lists)):
        if vectors and one is not None:
            one = [str(at) for at, answer in enumerate(cells.answers(one)) if answer != NO]
        if one is not None and (len(one) > 1 or (vectors and not one)):
            raise UserError(
                f"{cells.where(column.first_row(value))} has the labels {cell}, and one is expected. If a sample can "
                "have several, give --target labels."
            )
        plain.append(cell if one is None else "".join(one))
    return plain


def _refuse_numbers(column: Column, names: Sequence[str], cells: LabelCells) -> None:
    """Classes may be numbered, but a measurement is no class."""
    distinct, rows = set(names) - {""}, int(column.counts()[[bool(name) for name in names]].sum())
    written = (name for name in distinct if not re.match(r"0\d", name))  # with zeros in front, it is a name
    numbers = [
        number for number in map(as_number if cells.as_written else number_in_any, written) if number is not None
    ]
    if len(numbers) < max(2, 0.9 * len(distinct)):
        return
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", column.heading).lower().strip()
    is_many, is_of_classes = len(numbers) > _FEW_VALUES, bool(_NAMES_A_CLASS.search(words))
    rarely_repeat = 3 * len(numbers) > rows
    if not all(number.is_integer() for number in numbers):
        is_measured = is_many or rarely_repeat or not is_of_classes
    elif is_of_classes:
        is_measured = is_many and rarely_repeat and not (min(numbers) in (0, 1) and max(numbers) < 2 * len(numbers))
    else:  # classes are numbered without gaps
        is_numbering = min(numbers) in (0, 1) and max(numbers) - min(numbers) < len(numbers)
        is_measured = is_many and (rarely_repeat or not is_numbering or bool(_NAMES_A_QUANTITY.search(words)))
        if is_many and not is_measured:
            log.warning("The numbers in %s are taken for classes. For amounts, give --target number.", column.title)
    if is_measured:
        example = next(name for name in names if number_in_any(name) is not None)
        raise UserError(
            f"In {cells.origin}, {column.title} holds numbers, not classes: {len(numbers):,} different ones, such as "
            f"{example}. To predict them, give --target number. If each number is a "
            "class, give --target class."
        )


def _refuse_sets(column: Column, names: Sequence[str], cells: LabelCells) -> None:
    if not cells.as_written and (example := looks_like_sets(list(dict.fromkeys(names)))):
        raise UserError(
            f"{cells.where(column.first_row(names.index(example)))}: {example!r} looks like several labels. If it is, "
            "give --target labels. If it is one class, give --target class."
        )
