"""Several labels a sample. A sample's label is still one number, which then stands for a set of classes."""

from __future__ import annotations

import itertools
import re
from typing import Iterable, NamedTuple, Sequence

import numpy as np

_DELIMITERS = "|;,"


class Tags(NamedTuple):
    """The classes of label n are `members[starts[n] : starts[n + 1]]`."""

    starts: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, sets: Sequence[Sequence[str]], classes: Sequence[str]) -> Tags:
        position = {name: number for number, name in enumerate(classes)}
        known = [[position[name] for name in names if name in position] for names in sets]
        return cls(np.cumsum([0, *map(len, known)]), np.fromiter(itertools.chain.from_iterable(known), np.int64))

    def pairs(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position in `labels`, and a class, for each class that each has."""
        counts = self.starts[labels + 1] - self.starts[labels]
        rows = np.arange(len(labels)).repeat(counts)
        return rows, self.members[np.arange(len(rows)) + (self.starts[labels] - counts.cumsum() + counts)[rows]]


def joined(names: Iterable[object]) -> str:
    """As one cell. It always has a bar, so that no other delimiter is looked for."""
    return "|".join(str(name).replace("|", "/") for name in names) + "|"


def delimiter_in(cells: Sequence[str]) -> str | None:
    return next((mark for mark in _DELIMITERS if any(mark in cell for cell in cells)), None)


def split_cells(cells: Sequence[str]) -> tuple[list[tuple[str, ...]], str]:
    """Each cell's names, and what parted them. A cell may also be a list as Python writes it."""
    are_lists = all(re.fullmatch(r"\[.*\]|\(.*\)", cell) for cell in cells)
    mark = "," if are_lists else delimiter_in(cells) or " "
    parts = (
        [part.strip(" '\"") for part in cell[1:-1].split(mark)] if are_lists else cell.split(mark) for cell in cells
    )
    return [tuple(sorted({name.strip() for name in names} - {""})) for names in parts], mark


def look_like_sets(classes: Sequence[str]) -> str | None:
    """An example, if some class names are made of others, or of parts that others have too."""
    if not delimiter_in(classes):
        return None
    sets = split_cells(classes)[0]
    names = [name for one in sets for name in one]
    shared = len(set(names)) < 0.9 * len(names) or any("|" in name for name in classes)
    return next((name for name, one in zip(classes, sets) if len(one) > 1), None) if shared else None
