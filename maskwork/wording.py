"""Small helpers for messages."""

from __future__ import annotations

import re
from typing import Sequence


def printable(text: str, lines: bool = False) -> str:
    """Users' text with its control codes spelled out. Without `lines`, so are its line breaks."""
    shown = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda code: ascii(code[0])[1:-1], text)
    return shown if lines else shown.replace("\n", "\\n")


def pluralise(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def abbreviate(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, for a message."""
    return separator.join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")
