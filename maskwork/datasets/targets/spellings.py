"""Names that differ only in case or spacing are one class, except where case tells them apart, as in `a` and `A`."""

from __future__ import annotations

import collections
import logging
import re
from typing import Iterable, Sequence

import numpy as np

from maskwork.datasets.targets.cells import LabelCells
from maskwork.datasets.targets.columns import Column, class_name
from maskwork.errors import UserError
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_WORD = 3  # letters. With fewer, case may matter, as in the genotypes Aa and aa
_ALPHABET = 10  # so many letters in both cases are meant so


def respellings(counted: Iterable[tuple[str, int]], cells: LabelCells, column: Column | None = None) -> dict[str, str]:
    """The names that are to be replaced: by a trained model's own spelling, or else by the commonest."""
    if cells.as_written or cells.layout.spellings == "keep":
        return {}
    counts: collections.Counter[str] = collections.Counter()
    for name, count in counted:
        counts[name] += count
    are_folders = column is not None and column.origin == "place"
    stated = column.class_names if column and not are_folders else ()
    known, alike = set(cells.known or stated), collections.defaultdict(list)
    for name in sorted(known | counts.keys(), key=lambda name: (name not in known, -counts[name], name)):
        alike[_unspaced(name).lower()].append(name)
    # A model, or a file that lists its classes, has two spellings only for two classes.
    groups = [names for names in alike.values() if len(names) > 1 and names[1] not in known]
    cased = [names for names in groups if len(set(map(_unspaced, names))) > 1]
    letters = [names for names in cased if len(names[0]) == 1]
    if cells.layout.spellings is None:
        if len(letters) >= _ALPHABET or (are_folders and not known):
            groups, cased, letters = ([one for one in own if one not in letters] for own in (groups, cased, letters))
        is_untidy = any(sum(map(str.isalpha, names[0])) >= _WORD for names in cased)
        if unclear := letters or ([] if is_untidy else cased):
            raise UserError(
                f"In {cells.origin}, the labels {unclear[0][0]!r} and {unclear[0][1]!r} differ only in case. If they "
                "are one class, give --spellings merge. If they are two, give --spellings keep."
            )
    found = {name: first for first, *others in groups for name in others}
    if found:
        listed = abbreviate([f"{name!r} as {first!r}" for name, first in found.items()])
        log.info("Reading %s. If they are separate classes, give --spellings keep.", listed)
    return found


def respelled_headings(columns: Sequence[Column], cells: LabelCells) -> list[str]:
    """Of columns that are one label each. Two that have cells in the same row are two labels."""
    names = [class_name(column.heading) for column in columns]
    spelled = respellings(((name, 1) for name in _not_side_by_side(names, columns)), cells)
    return [spelled.get(name, name) for name in names]


def _not_side_by_side(names: Sequence[str], columns: Sequence[Column]) -> list[str]:
    cells: dict[str, np.ndarray | int] = collections.defaultdict(int)
    keys = [_unspaced(name).lower() for name in names]
    for key, column in zip(keys, columns):
        if keys.count(key) > 1:
            cells[key] += (column.codes >= 0).astype(int)
    return [name for name, key in zip(names, keys) if np.max(cells[key]) < 2]


def _unspaced(name: str) -> str:
    """`1 2` is not `12`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(name.replace("\u200b", "").split()))
