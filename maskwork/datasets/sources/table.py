"""Finding the table in a list of files, however a person, a spreadsheet or Windows saved it."""

from __future__ import annotations

import csv
import itertools
import re
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from maskwork.errors import UserError
from maskwork.files import read_text

MAX_BYTES = 2**30
_DELIMITERS = ",;\t| "
_LEADING_ROWS = 100  # how far down the table may begin


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    above: list[Row]  # titles and the header
    first: Row  # the first row that names a sample
    path_column: int  # where it does
    rest: Iterator[Row]


def read_table(path: Path, rate: Callable[[str], int]) -> Table | None:
    """`rate` says how surely a cell names a sample, from 0 for not at all. The delimiter that rates best is used."""
    text = read_text(path, MAX_BYTES)
    best, best_score = None, (0, False, 0)
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter, path)
        above: list[Row] = []
        for row in itertools.islice(rows, _LEADING_ROWS):
            ratings = [rate(cell) for cell in row.cells]
            if any(ratings):
                score = (max(ratings), delimiter != " ", len(row.cells))
                if score > best_score:
                    best, best_score = Table(above, row, ratings.index(score[0]), rows), score
                break
            above.append(row)
    return best


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Rows that are not empty, with their cells stripped."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.replace("\ufeff", "").strip() for cell in cells]  # joined files have marks inside
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check that its quotes are closed.") from None
