"""Finding the table in a list of files, however a person, a spreadsheet or Windows saved it."""

from __future__ import annotations

import csv
import functools
import itertools
import re
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from maskwork.datasets.sources.names import OTHER, kind_of
from maskwork.errors import UserError

MAX_BYTES = 2**30
_DELIMITERS = ",;\t| "
_MOST_WORDS = 32  # in a row whose path has spaces
_LEADING_ROWS = 100  # how far down the table may begin


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    above: list[Row]  # titles and the header
    first: Row  # the first row that names a sample
    ratings: list[int]  # of its cells
    rest: Callable[[], Iterator[Row]]  # the rows after it, afresh at each call


def find_table(text: str, path: Path, rate: Callable[[str], int]) -> Table | None:
    """`rate` says how surely a cell names a sample, from 0 for not at all. The delimiter that rates best is used."""
    best, best_score = None, (0, False, 0)
    for delimiter in _DELIMITERS:
        rows = functools.partial(split_rows, text, delimiter, path, rate)
        above: list[Row] = []
        for row in itertools.islice(rows(), _LEADING_ROWS):
            ratings = [rate(cell) for cell in row.cells]
            if any(ratings):
                score = (max(ratings), delimiter != " ", len(row.cells))
                if score > best_score:
                    best, best_score = (
                        Table(above, row, ratings, functools.partial(_after, rows, len(above) + 1)),
                        score,
                    )
                break
            above.append(row)
    return best


def _after(rows: Callable[[], Iterator[Row]], count: int) -> Iterator[Row]:
    return itertools.islice(rows(), count, None)


def _with_whole_path(line: str, cells: list[str], rate: Callable[[str], int]) -> list[str]:
    """Where spaces part the cells, a path may have some of its own. The longest that exists is taken."""
    words = list(re.finditer(r"\S+", line)) if '"' not in line else []
    if len(words) != len(cells) or not 1 < len(cells) <= _MOST_WORDS or kind_of(cells[0]) != OTHER:
        return cells
    for last in (at for at in reversed(range(len(cells))) if kind_of(cells[at]) != OTHER):
        for first in range(last):
            if rate(joined := line[words[first].start() : words[last].end()]) > 1:
                return [*cells[:first], joined, *cells[last + 1 :]]
    return cells


def split_rows(
    text: str, delimiter: str, path: Path | str, rate: Callable[[str], int] = lambda cell: 0
) -> Iterator[Row]:
    """Rows that are not empty, with their cells stripped."""
    latest = ""

    def lines() -> Iterator[str]:
        nonlocal latest
        for match in re.finditer(r".*\n|.+", text):
            yield (latest := match[0])

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.replace("\ufeff", "").strip() for cell in cells]  # joined files have marks inside
            if delimiter == " " and cells:
                cells = _with_whole_path(latest, cells if cells[-1] else cells[:-1], rate)
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check that its quotes are closed.") from None
