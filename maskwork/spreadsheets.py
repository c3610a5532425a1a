"""CSV for a spreadsheet, which would run some names as formulas and turn others into numbers or dates."""

from __future__ import annotations

import re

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
