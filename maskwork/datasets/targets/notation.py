"""Numbers as people write them: with a decimal point or a decimal comma, and perhaps with thousands separators."""

from __future__ import annotations

import itertools
import re
import statistics
from typing import Iterable, Mapping, Sequence

from maskwork.datasets.targets.columns import Column

POINT, COMMA = ".", ","
_SPACES = " '\u2019\u00a0\u2009\u202f"  # which only ever separate thousands
_NOTATIONS = {
    mark: re.compile(
        rf"[-+]?([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)([eE][-+]?[0-9]{{1,3}})?"
        rf"|[-+]?[1-9]([0-9]{{0,2}}(?P<by>[{other}{_SPACES}])[0-9]{{3}}((?P=by)[0-9]{{3}})*"
        rf"|[0-9]?(,[0-9]{{2}})+,[0-9]{{3}})([{mark}][0-9]+)?"  # the last as in India: 1,00,000
    )
    for mark, other in ((POINT, COMMA), (COMMA, POINT))
}
_PLAIN = {mark: str.maketrans(mark, POINT, other + _SPACES) for mark, other in ((POINT, COMMA), (COMMA, POINT))}
_AMBIGUOUS = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_HALFWAY = 1000**0.5
_SAMPLED_CELLS = 1000  # of each other column


def number_in(cell: str, mark: str) -> float | None:
    """With that decimal `mark`. None if the cell is not a number so."""
    cell = cell.replace("\u2212", "-")
    is_number = _NOTATIONS[mark].fullmatch(cell) and cell.count(mark) < 2
    return float(cell.translate(_PLAIN[mark])) if is_number else None


def number_in_any(cell: str) -> float | None:
    """Good enough to tell numbers from names."""
    number = number_in(cell, POINT)
    return number_in(cell, COMMA) if number is None else number


def is_ambiguous(cell: str) -> bool:
    """As 2.098 is."""
    return bool(_AMBIGUOUS.fullmatch(cell))


def marks_shown(cells: Iterable[str]) -> dict[str, str]:
    """Each decimal mark that one of the cells needs to be a number, with the first such cell."""
    shown: dict[str, str] = {}
    for cell in cells:
        for mark in (POINT, COMMA) if POINT in cell or COMMA in cell else ():
            if mark not in shown and number_in(cell, mark) is not None and not is_ambiguous(cell):
                shown[mark] = cell
    return shown


def likely_mark(numbers: Sequence[str], shown: Mapping[str, str], separator: str, others: list[Column]) -> str | None:
    """The decimal mark of a column that has `shown` at most one. None where that must be asked.

    Of numbers such as 2.098 there are four witnesses: the marks and the sizes of the column's other numbers, the other
    columns, and the list's `separator`. A point is a decimal point unless one speaks against it. For anything else, two
    must agree and none differ.
    """
    unclear, clear = list(filter(is_ambiguous, numbers)), list(itertools.filterfalse(is_ambiguous, numbers))
    written = {cell[-4] for cell in unclear}
    if written <= shown.keys():
        return next(iter(shown), POINT)
    if len(written) > 1:
        return None
    (own,) = written
    other = COMMA if own == POINT else POINT
    if any(own in cell for cell in clear):  # as in 1.234,5
        return other
    votes = list(shown or {mark for column in others for mark in _marks_of(column)})
    if separator == COMMA:
        votes.append(POINT)
    elif separator == ";" and POINT not in votes:  # spreadsheets use it where the comma is taken
        votes.append(COMMA)
    if sizes := [size for size in _sizes(clear, other) if size]:
        are_near = statistics.median(sizes) < _HALFWAY * statistics.median(_sizes(unclear, own))
        votes.append(own if are_near or max(sizes) >= 1000 else other)
    if own == POINT and COMMA not in votes:
        return POINT
    return votes[0] if len(votes) > 1 and len(set(votes)) == 1 else None


def _sizes(cells: Iterable[str], mark: str) -> list[float]:
    return [abs(number_in(cell, mark) or 0) for cell in cells]


def _marks_of(column: Column) -> Iterable[str]:
    """None of a column that is mostly text."""
    cells = [cell for cell in column.values[:_SAMPLED_CELLS] if cell]
    numbers = [cell for cell in cells if number_in_any(cell) is not None]
    return marks_shown(numbers) if 2 * len(numbers) > len(cells) else ()
