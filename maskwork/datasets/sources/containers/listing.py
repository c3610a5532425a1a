"""What a container holds, before anything is made of it."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple, Protocol, Sequence, Tuple

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import Picture, Video
from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.mask_names import named_like_masks
from maskwork.datasets.sources.names import Names
from maskwork.datasets.targets.columns import Column
from maskwork.wording import pluralise

if TYPE_CHECKING:
    from maskwork.datasets.sources.containers.annotations.drawings import Drawings

Place = Tuple[str, ...]  # the folders that lead to a sample


class Store(Protocol):
    """Where the samples' bytes are."""

    root: str  # what names are relative to
    variant: str  # how the pixels differ from the original files'; empty if they do not

    def open(self, row: int, path: str) -> Picture | Video: ...

    def read(self, row: int, path: str, most: int | None = None) -> bytes:
        """An image's encoded bytes. With `most`, it may stop after so many."""

    def size(self, row: int, path: str) -> int:
        """Of those bytes; 0 if there are none to be had."""

    def identity(self, row: int, path: str) -> str | None:
        """Changes whenever they do. None where that cannot be told."""


class Books(NamedTuple):
    """Every file or row that was found is a sample, or is counted under a reason."""

    unit: str
    found: int
    others: dict[str, tuple[int, str]] = {}  # noqa: RUF012 - never changed. By reason: the count and an example

    def with_others(self, reason: str, count: int, example: str = "") -> Books:
        before, first = self.others.get(reason, (0, example))
        return self._replace(others={**self.others, reason: (before + int(count), first)}) if count else self

    def with_files(self, reason: str, names: Names | Sequence[str], chosen: np.ndarray) -> Books:
        return self.with_others(reason, chosen.sum(), names[int(chosen.argmax())]) if chosen.any() else self

    def plus(self, other: Books, prefix: str = "") -> Books:
        books = self._replace(found=self.found + other.found)
        for reason, (count, example) in other.others.items():
            books = books.with_others(reason, count, example and os.path.join(prefix, example))
        return books

    def balanced(self, samples: int) -> str:
        """A sentence with all the counts, once they are known to add up."""
        if self.found != samples + sum(count for count, _ in self.others.values()):
            raise AssertionError(f"{samples} samples do not account for {self}")
        others = [
            f"{count:,} {reason}" + (f" ({'such as ' * (count > 1)}{example})" if example else "")
            for reason, (count, example) in self.others.items()
        ]
        return f"Found {pluralise(self.found, self.unit)}: {'; '.join([pluralise(samples, 'sample'), *others])}."


@dataclass(frozen=True)
class Listing:
    origin: str  # for messages
    store: Store
    names: Names
    books: Books
    places: list[Place]
    place_of: np.ndarray  # for each row, its position in `places`
    columns: list[Column] = field(default_factory=list)
    like_masks: np.ndarray | None = None  # for each row, whether its file is named as masks are
    lines: np.ndarray | None = None  # of a list
    stamp: str = ""  # changes with the files, as far as that can be told quickly
    hint: str = ""  # how to get labels, if there are none and the usual advice would not do
    splits: np.ndarray | None = None  # where the container states them
    settings: dict[str, Any] = field(default_factory=dict)  # that a pack was made with
    kept: np.ndarray | None = None  # the store's own rows, once some are left out
    drawings: Drawings | None = None  # where annotations were read, and no row has been left out since

    @classmethod
    def flat(cls, origin: str, store: Store, names: Names, **more: Any) -> Listing:
        """Of files whose folders mean nothing."""
        return cls(origin, store, names, Books("file", len(names)), [()], np.zeros(len(names), np.int32), **more)

    def only_files(self) -> Listing:
        """Without the cells and folders, which a loader's workers do not need."""
        return Listing(self.origin, self.store, self.names, self.books, [], np.zeros(0, np.int32), kept=self.kept)

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> str:
        name = self.names[row]
        return os.path.join(self.store.root, name) if name else self.store.root

    def at(self, row: int) -> tuple[int, str]:
        """What the store knows a sample by."""
        return row if self.kept is None else int(self.kept[row]), self.path(row)

    def where(self, row: int) -> str:
        return self.path(row) if self.lines is None else f"{self.origin}, line {self.lines[row]}"

    def with_own_settings(self, given: LayoutSettings) -> LayoutSettings:
        """A pack is read as it was when it was made, where the user does not say otherwise."""
        has_groups = given.group_column or given.group_pattern
        own = {name: value for name, value in self.settings.items() if not (has_groups and name.startswith("group"))}
        return given.replace(**{name: value for name, value in own.items() if getattr(given, name) is None})

    def without(self, chosen: np.ndarray, reason: str) -> Listing:
        rows = np.flatnonzero(~chosen)
        used, place_of = np.unique(self.place_of[rows], return_inverse=True)
        like_masks, lines, splits = (None if a is None else a[rows] for a in (self.like_masks, self.lines, self.splits))
        return replace(
            self,
            names=self.names.take(rows),
            books=self.books.with_files(reason, self.names, chosen),
            places=[self.places[place] for place in used],
            place_of=place_of,
            columns=[column.take(rows) for column in self.columns],
            like_masks=like_masks,
            lines=lines,
            splits=splits,
            kept=rows if self.kept is None else self.kept[rows],
            drawings=None,
        )

    def fingerprint(self) -> str:
        """Changes with the names, their order and the cells; not when the data is moved."""
        cells = (part for one in self.columns for part in (one.heading, one.values, [*one.class_names], one.codes))
        return fingerprint(self.names.keys, self.store.variant, "" if self.splits is None else self.splits, *cells)


def shared_folders(places: Sequence[Place]) -> Place:
    """Those with which all begin."""
    return tuple(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*places)))


def places_of(names: Iterable[str]) -> tuple[list[Place], np.ndarray]:
    folders = Column.of("", (name.rpartition("/")[0] for name in names))
    return [tuple(folder.split("/")) if folder else () for folder in folders.values], folders.codes


def like_masks_in(names: Sequence[str], place_of: np.ndarray) -> np.ndarray:
    found, order = np.zeros(len(names), bool), np.argsort(place_of, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(place_of[order])) + 1):
        found[rows] = named_like_masks([names[row].rpartition("/")[2] for row in rows.tolist()])
    return found
