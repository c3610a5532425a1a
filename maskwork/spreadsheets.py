"""CSV for a spreadsheet, which would run some names as formulas and turn others into numbers or dates."""

from __future__ import annotations

import csv
import itertools
import re
from pathlib import Path
from typing import Iterable, Sequence

from maskwork.files import atomic_path

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_FORMULA = r"[=+\-@'\t\r\n#\uff1d\uff0b\uff0d\uff20]|\s"
_NUMBER = r"[($€£]?[.,]?\d[\d.,:/ -]*(e[+-]?\d+|[ap]m?|[%)$€£]|t[\d:.]+z?)?"
_CHANGED = re.compile(
    rf"{_FORMULA}|(?:{_NUMBER}|true|false|{_MONTH}[\d./, -]*\d|\d[\d./ -]*{_MONTH}[\d./, -]*)\Z", re.I
)
_SHOWN_AS_IT_IS = re.compile(r"(0|[1-9][0-9]{0,10})\Z")


def as_text(name: str) -> str:
    """With an apostrophe in front, if a spreadsheet would show anything but the name."""
    return f"'{name}" if _CHANGED.match(name) and not _SHOWN_AS_IT_IS.match(name) else name


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]], is_ascii: bool) -> None:
    """Excel reads anything beyond ASCII rightly only after a byte-order mark."""
    with atomic_path(path) as partial, open(
        partial, "w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline=""
    ) as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in itertools.chain([header], rows):
            writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in row])
