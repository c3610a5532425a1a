"""One or several numbers for each sample, such as an age or a count."""

from __future__ import annotations

import logging
import math
import re
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.cells import LabelCells, NoLabels
from maskwork.datasets.targets.columns import Column, as_number, class_name
from maskwork.datasets.targets.label_sets import as_list
from maskwork.errors import UserError
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)

_MOST_STRATA = 10
_LARGEST = 1e30
_STAND_INS = (-1, -9, -99, -999, -9999, 999, 9999, 99999)  # that are often written for a value that is not known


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
            cells.named, cells.others = columns, [c for c in cells.others if _could_be_measured(c)] or cells.others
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


def _could_be_measured(column: Column) -> bool:
    """Numbers with zeros in front are names."""
    cells = [cell for cell in column.values[:1000] if cell]
    numbers = [cell for cell in cells if as_number(cell) is not None or cell.startswith("[")]
    return 2 * len(numbers) >= len(cells) > 0 and not any(re.match(r"0\d", cell) for cell in numbers)


def _read_column(column: Column, cells: LabelCells) -> np.ndarray:
    """`[rows, outputs]`: a cell is a number, or a list of equally many in each row."""
    given, texts = cells.layout.missing_values, list(map(column.stands_for, column.values))
    missing = cells.missing([]) - {"-1"} | {"None"} if given is None else cells.missing([])
    items = [[] if class_name(text) in missing else as_list(text) or [text] for text in texts]
    table = np.full((len(items) + 1, max([1, *map(len, items)])), np.nan)
    for value, own in enumerate(items):
        numbers = [math.nan if class_name(item) in missing else as_number(item) for item in own]
        if own and (len(own) != table.shape[1] or any(n is None or abs(n) > _LARGEST for n in numbers)):
            wanted = "a number" if table.shape[1] == 1 else f"a list of {table.shape[1]} numbers"
            raise UserError(
                f"{cells.where(column.first_row(value))}: {column.title} has {texts[value]!r}, which is not {wanted}. "
                "Correct the cell or, if it means that there is no value, name it with --missing_values."
            )
        table[value, : len(own)] = numbers
    _refuse_unclear_commas(column, texts, cells)
    values = table[column.codes]
    if given is None:
        _warn_of_stand_ins(column, values)
    return values


def _refuse_unclear_commas(column: Column, texts: list[str], cells: LabelCells) -> None:
    """A comma is a decimal mark only if it cannot be parting thousands."""
    numbers = [text for text in texts if as_number(text) is not None]
    commas = [text for text in numbers if "," in text]
    could_be_thousands = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text) for text in commas)
    if commas and (could_be_thousands or any("." in text for text in numbers)):
        raise UserError(
            f"{cells.where(column.first_row(texts.index(commas[0])))}: in {commas[0]!r} the comma could be a decimal "
            "mark or could part thousands. Write the column with decimal points and no other marks."
        )


def _warn_of_stand_ins(column: Column, values: np.ndarray) -> None:
    for stand_in in _STAND_INS:
        others = values[~np.isnan(values) & (values != stand_in)]
        count = int((values == stand_in).sum())
        if count and len(others) and (others.min() >= 0 > stand_in or stand_in > 3 * others.max() > 0):
            log.warning(
                "%s of %s are %d, unlike all others. If that means unknown, give --missing_values=%d.",
                pluralise(count, "cell"),
                column.title,
                stand_in,
                stand_in,
            )
