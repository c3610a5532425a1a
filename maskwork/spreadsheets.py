"""CSV for a spreadsheet, which would run some names as formulas."""

from __future__ import annotations

import csv
import itertools
import re
from pathlib import Path
from typing import Iterable, Sequence

from maskwork.files import atomic_path

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # also at full width


def as_text(name: str) -> str:
    """With an apostrophe in front, if a spreadsheet could take it for a formula. A number such as -1 is none."""
    is_formula = name.lstrip().startswith(_FORMULA_STARTS) and not re.fullmatch(r"[-+]([0-9]+(\.[0-9]+)?)?", name)
    return f"'{name}" if is_formula else name


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]], is_ascii: bool) -> None:
    """Excel reads anything beyond ASCII rightly only after a byte-order mark."""
    with atomic_path(path) as partial, open(
        partial, "w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline=""
    ) as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in itertools.chain([header], rows):
            writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in row])
