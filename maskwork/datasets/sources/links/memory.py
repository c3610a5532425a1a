"""What a model remembers of the samples that it was fitted on, so that nothing linked to them is scored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maskwork.datasets.sources.links.keys import Key, keys_in
from maskwork.datasets.sources.links.sets import joined, linked_to
from maskwork.datasets.sources.links.thumbnails import SIDE, copies_among
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.targets.columns import as_number


class Memory(NamedTuple):
    digests: np.ndarray = np.zeros(0, np.int64)
    thumbnails: np.ndarray = np.zeros((0, SIDE**2), np.uint8)
    marks: list[str] = []  # noqa: RUF012 - never changed. The values of their groups

    def plus(self, other: Memory) -> Memory:
        thumbnails = np.unique(np.vstack([self.thumbnails, other.thumbnails]).view(f"V{SIDE**2}")).view(np.uint8)
        marks = sorted({*self.marks, *other.marks})
        return Memory(np.union1d(self.digests, other.digests), thumbnails.reshape(-1, SIDE**2), marks)

    def seen_in(self, catalog: Catalog, known: np.ndarray | None = None, by_paths: bool = True) -> np.ndarray:
        """For each row of a linked catalog, whether it is linked to a remembered sample, or to those `known` to be."""
        assert catalog.links
        prints = catalog.links.prints
        seen = np.isin(prints.digests, self.digests) & (prints.digests != 0) | (False if known is None else known)
        if len(prints.thumbnails):
            seen |= self.copies_in(prints.thumbnails)
        return linked_to(seen | self.groups_in(catalog, by_paths), catalog.links.sets)

    def copies_in(self, thumbnails: np.ndarray, eagerly: bool = False) -> np.ndarray:
        count, both = len(self.thumbnails), np.vstack([self.thumbnails, thumbnails])
        if not count:
            return np.zeros(len(thumbnails), bool)
        return joined(np.arange(len(both)), copies_among(both, eagerly))[count:] < count

    def groups_in(self, catalog: Catalog, by_paths: bool = True) -> np.ndarray:
        """Under any heading. Bare numbers count only where something says that they are groups."""
        seen, marks = np.zeros(len(catalog), bool), set(self.marks)
        named = [Key("", catalog.groups, is_named=True)] if catalog.groups else []
        for key in (*named, *keys_in(catalog)) if marks else ():
            if by_paths or not key.rests:
                counts = [key.is_named or as_number(mark.lstrip("/")) is None for mark in key.marks]
                seen |= key.column.per_row([mark in marks and own for mark, own in zip(key.marks, counts)], False)
        return seen


def marks_of(catalog: Catalog, rows: np.ndarray) -> list[str]:
    keys = catalog.links.keys if catalog.links else []
    return sorted({mark for key in keys for mark in key._replace(column=key.column.take(rows)).marks})
