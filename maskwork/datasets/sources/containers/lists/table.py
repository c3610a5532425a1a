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
_LONGEST_CELL = 2**24  # since one may hold a mask's run lengths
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
    separator: str


def find_table(text: str, path: Path | str, rate: Callable[[str], int]) -> Table | None:
    """`rate` gives 2 for a cell that is sought, and 1 for what only looks like one.

    The separator is the first in the text that sets such a cell apart. Otherwise there is one column, or spaces.
    """
    found = [(separator, 2) for separator in dict.fromkeys(re.findall("[,;\t|]", text[: 2**16]))]
    for separator, width in [*found, (",", 1), (" ", 1)]:
        rows = functools.partial(_rows, text, separator, path, rate)
        leading = (row.cells for row in itertools.islice(rows(), _LEADING_ROWS) if len(row.cells) >= width)
        if any(rate(cell) > 1 for cells in leading for cell in cells):
            above = list(itertools.takewhile(lambda row: not any(map(rate, row.cells)), rows()))
            first = next(_after(rows, len(above)))
            rest = functools.partial(_after, rows, len(above) + 1)
            return Table(above, first, list(map(rate, first.cells)), rest, separator)
    return None


def _after(rows: Callable[[], Iterator[Row]], count: int) -> Iterator[Row]:
    return itertools.islice(rows(), count, None)


def _with_whole_path(line: str, cells: list[str], rate: Callable[[str], int]) -> list[str]:
    """Where spaces part the cells, a path may have some of its own. The longest that exists is taken."""
    if len(cells) <= _MOST_WORDS and kind_of(cells[0]) == OTHER:
        words = list(re.finditer(r"[^ \n]+", line))
        if len(words) != len(cells):  # some are in quotes
            return cells
        for last in (at for at in reversed(range(len(cells))) if kind_of(cells[at]) != OTHER):
            for first in range(last):
                if rate(joined := line[words[first].start() : words[last].end()]) > 1:
                    return [*cells[:first], joined, *cells[last + 1 :]]
    return cells


def _rows(text: str, separator: str, path: Path | str, rate: Callable[[str], int]) -> Iterator[Row]:
    """Those that are not empty, with their cells stripped."""
    latest = ""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = ((latest := match[0]) for match in re.finditer(r".*\n|.+", text))
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            cells = [cell.replace("\ufeff", "").strip() for cell in cells]  # joined files have marks inside
            if cells and cells[0].endswith('"') and (both := re.fullmatch(r'(.+),"(.*)"', cells[0])):
                # A spreadsheet that expects semicolons opens the list of `select` as one column.
                cells = [both[1], both[2] or "".join(cells[1:2]), *cells[2:]]
            if any(cells):
                if separator == " ":
                    cells = _with_whole_path(latest, cells if cells[-1] else cells[:-1], rate)
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check that its quotes are closed.") from None
