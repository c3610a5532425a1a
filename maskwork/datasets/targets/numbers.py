"""One or several numbers for each sample, such as an age or a count."""

from __future__ import annotations

import functools
import logging
import math
import re
from dataclasses import dataclass
from typing import Callable, Sequence

import numpy as np

from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.cells import LabelCells, NoLabels
from maskwork.datasets.targets.columns import Column, as_number, class_name
from maskwork.datasets.targets.label_sets import as_list
from maskwork.datasets.targets.notation import (
    COMMA,
    POINT,
    is_ambiguous,
    likely_mark,
    marks_shown,
    number_in,
    number_in_any,
)
from maskwork.datasets.targets.outliers import outliers_in
from maskwork.errors import UserError
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)

_MOST_STRATA = 10
_LARGEST = 1e30


@dataclass
class Numbers(Targets):
    names: list[str]
    values: np.ndarray  # float64 `[samples, names]`, with NaN for an empty cell

    def __post_init__(self) -> None:
        # A column with empty cells counts as much as a full one, in the loss as in the metrics.
        self._weights = len(self.values) / np.maximum(self.known().sum(0), 1)

    @classmethod
    def read(cls, cells: LabelCells) -> Numbers:
        by_heading = {column.heading: column for column in (cells.headed, *cells.others) if column}
        columns = cells.named or [by_heading[name] for name in cells.known if name in by_heading]
        if len(columns) > 1:
            cells.use(columns)
        else:
            measured = [column for column in cells.others if _could_be_measured(column, cells)]
            cells.named, cells.others = columns, measured or cells.others
            if not (columns or cells.headed or cells.folders or cells.others):
                raise NoLabels("Give a CSV list of paths and numbers.")
            columns = [cells.one_column()]
        parts = [_read_column(column, cells) for column in columns]
        names = [
            (column.heading or "value") + (f"_{at}" if part.shape[1] > 1 else "")
            for column, part in zip(columns, parts)
            for at in range(part.shape[1])
        ]
        return cls(names, np.hstack(parts))

    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    def labelled(self) -> np.ndarray:
        return self.known().sum(1) > 0

    def take(self, rows: np.ndarray) -> Numbers:
        return Numbers(self.names, self.values[rows])

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        values = self.values[indices]
        weights = ~np.isnan(values) * self._weights
        return {"label": np.nan_to_num(values).astype(np.float32), "label_weight": weights.astype(np.float32)}

    def text(self, index: int) -> str:
        return ", ".join("-" if math.isnan(value) else f"{value:.6g}" for value in self.values[index])

    def arrays(self) -> dict[str, np.ndarray]:
        return {"values": self.values}

    def identity(self) -> np.ndarray:
        return np.where(self.known(), self.values, np.inf)

    def strata(self, share: float) -> np.ndarray:
        """Ranges of the first column, so that small and large values are held out alike."""
        count, first = min(_MOST_STRATA, max(1, int(len(self.values) * share))), self.values[:, 0]
        return np.sort(first).searchsorted(first) * count // len(first)

    def describe(self) -> str:
        own = [(name, column[~np.isnan(column)]) for name, column in zip(self.names, self.values.T)]
        ranges = [f"{name} from {v.min():g} to {v.max():g} ({len(v):,})" for name, v in own if len(v)]
        return f"Numbers: {abbreviate(ranges)}."

    def with_names(self, names: Sequence[str]) -> Numbers:
        """One column stands for a model's one output, whatever its heading."""
        if len(names) == len(self.names) == 1:
            return Numbers(list(names), self.values)
        padded = np.pad(self.values, ((0, 0), (0, 1)), constant_values=np.nan)
        return Numbers(list(names), padded[:, [self.names.index(n) if n in self.names else -1 for n in names]])

    def names_beyond(self, names: Sequence[str]) -> list[str]:
        return [] if len(names) == len(self.names) == 1 else super().names_beyond(names)

    def check_learnable(self, origin: str) -> None:
        for name, column in zip(self.names, self.values.T):
            if len(np.unique(column[~np.isnan(column)])) < 2:
                raise UserError(f"In the training split of {origin}, {name!r} does not vary. Check --label_column.")


def _could_be_measured(column: Column, cells: LabelCells) -> bool:
    """Numbers with zeros in front are names."""
    texts, read = [text for text in column.values[:1000] if text], as_number if cells.as_written else number_in_any
    numbers = [text for text in texts if read(text) is not None or text.startswith("[")]
    return 2 * len(numbers) >= len(texts) > 0 and not any(re.match(r"0\d", text) for text in numbers)


def _read_column(column: Column, cells: LabelCells) -> np.ndarray:
    """`[rows, outputs]`: a cell is a number, or a list of equally many in each row."""
    given, texts = cells.layout.missing_values, list(map(column.stands_for, column.values))
    missing = cells.missing([]) - {"-1"} | {"None"} if given is None else cells.missing([])
    lists = {text: own for text in texts if (own := as_list(text))}
    plain = [text for text in texts if text not in lists and class_name(text) not in missing]
    if plain and not cells.as_written:  # an accountant's (12) is negative, and no list
        lists = {text: own for text, own in lists.items() if not text.startswith("(")}
    items = [[] if class_name(text) in missing else lists.get(text, [text]) for text in texts]
    table, read_plain = np.full((len(items) + 1, max([1, *map(len, items)])), np.nan), _reader(column, plain, cells)
    for value, own in enumerate(items):
        read = as_number if texts[value] in lists else read_plain
        numbers = [math.nan if class_name(item) in missing else read(item) for item in own]
        if own and (len(own) != table.shape[1] or any(n is None or abs(n) > _LARGEST for n in numbers)):
            wanted = "a number" if table.shape[1] == 1 else f"a list of {table.shape[1]} numbers"
            if number_in_any(texts[value]) is not None and None in numbers:
                wanted += f" with --decimal_mark {cells.layout.decimal_mark}"
            raise UserError(
                f"{cells.where(column.first_row(value))}: {column.title} has {texts[value]!r}, which is not {wanted}. "
                "Correct the cell or, if it means that there is no value, name it with --missing_values."
            )
        table[value, : len(own)] = numbers
    return _without_outliers(column, table[column.codes], cells)


def _reader(column: Column, texts: list[str], cells: LabelCells) -> Callable[[str], float | None]:
    """For the column's `texts`, which all have one decimal mark."""

    def where(text: str) -> str:
        return cells.where(column.first_row(list(map(column.stands_for, column.values)).index(text)))

    if cells.as_written or cells.layout.decimal_mark == "both":
        return as_number
    if cells.layout.decimal_mark:
        return functools.partial(number_in, mark=POINT if cells.layout.decimal_mark == "point" else COMMA)
    if len(shown := marks_shown(texts)) > 1:
        raise UserError(
            f"{where(shown[COMMA])}: {column.title} has {shown[COMMA]!r} here and {shown[POINT]!r} in another row. "
            "Write them alike or, if commas and points are all decimal marks, give --decimal_mark both."
        )
    numbers = [text for text in texts if number_in_any(text) is not None]
    mark = likely_mark(numbers, shown, column.separator, cells.beside(column))
    if mark is None:
        text = next(filter(is_ambiguous, numbers))
        raise UserError(
            f"{where(text)}: {column.title} has {text!r}, which could be {number_in(text, POINT):g} or "
            f"{number_in(text, COMMA):g}. For the first, give --decimal_mark point. For the second, give "
            "--decimal_mark comma."
        )
    if text := next((text for text in numbers if mark not in text and is_ambiguous(text)), ""):
        log.info("In %s, %r is read as %g. --decimal_mark changes that.", column.title, text, number_in(text, mark))
    return functools.partial(number_in, mark=mark)


def _without_outliers(column: Column, values: np.ndarray, cells: LabelCells) -> np.ndarray:
    """One of them can outweigh all other labels, and only the user knows whether it is true."""
    if cells.as_written or cells.layout.outliers == "keep":
        return values
    is_odd = np.stack([outliers_in(own) for own in values.T], axis=1)
    if not is_odd.any():
        return values
    rows, values = np.flatnonzero(is_odd.any(1)), np.where(is_odd, np.nan, values)
    places = [f"{cells.where(row)} ({column.values[column.codes[row]]})" for row in rows[:5].tolist()]
    places[1:] = [place.replace(f"{cells.origin}, ", "", 1) for place in places[1:]]
    others = values[:, is_odd[rows[0]].argmax()]
    found = (
        f"{abbreviate(places + [''] * (len(rows) - len(places)))}: {column.title} has {pluralise(len(rows), 'value')} "
        f"unlike the others, which run from {np.nanmin(others):g} to {np.nanmax(others):g}."
    )
    if cells.layout.outliers is None:
        raise UserError(
            f"{found} Correct the cells, or leave them out with --outliers skip. If they are true, give "
            "--outliers keep."
        )
    log.info("%s They are left out.", found)
    return values
