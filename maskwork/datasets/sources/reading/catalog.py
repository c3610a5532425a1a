"""What the data holds: every sample with its label, split and group, from which sources are cut."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Sequence

import numpy as np

from maskwork.datasets.decode.base import Picture, Video
from maskwork.datasets.sources.base import Source, fingerprint
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.columns import Column

if TYPE_CHECKING:
    from maskwork.datasets.sources.links.find import Links
    from maskwork.datasets.sources.splitting.regions import Regions


@dataclass(frozen=True)
class Catalog:
    listing: Listing
    targets: Targets
    splits: np.ndarray  # uint8
    groups: Column | None = None  # every sample has one
    label_columns: Sequence[Column] = ()
    spare_columns: Sequence[Column] = ()  # that nothing is read from
    unlabelled: str = ""  # how to get labels, where there are none
    fault: str = ""  # why the labels must not be used
    listed: str = ""  # the fingerprint of the container's listing, if today's rules read that
    links: Links | None = None  # once they have been looked for
    seen: np.ndarray | None = None  # the rows whose labels the starting weights have learned
    regions: Regions | None = None  # of its only training image, which stand in for it

    def __len__(self) -> int:
        return len(self.listing)

    @property
    def unused_labels(self) -> str:
        """Why some of the cells that hold labels do not count, if that is so."""
        return self.unlabelled if self.label_columns else ""

    def path(self, row: int) -> str:
        return self.listing.path(row)

    def rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def sets_of(self, rows: np.ndarray) -> np.ndarray | None:
        """A number for the linked samples that each belongs to. None if they are independent, and no group is named."""
        if not self.links:
            return self.groups.codes[rows] if self.groups else None
        sets = self.links.sets[rows]
        return sets if self.groups or len(np.unique(sets)) < len(sets) else None

    def source(self, rows: np.ndarray | None = None, names: Sequence[str] | None = None) -> CatalogSource:
        """Those rows or all, with their labels matched to `names`."""
        return CatalogSource(self, np.arange(len(self)) if rows is None else rows, names)


class CatalogSource(Source):
    def __init__(self, catalog: Catalog, rows: np.ndarray, names: Sequence[str] | None) -> None:
        files, targets = catalog.listing.only_files(), catalog.targets.take(rows)
        self._files, self._store, self.rows = files, files.store, rows
        self.targets = targets = targets if names is None else targets.with_names(names)
        self.groups, self.seen = catalog.sets_of(rows), None if catalog.seen is None else catalog.seen[rows]
        self.fingerprint = fingerprint(files.names.keys[rows], targets.identity(), targets.names, files.store.variant)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return self._files.path(self.rows[index])

    def open(self, index: int) -> Picture | Video:
        return self._store.open(*self._files.at(self.rows[index]))

    def identity(self, index: int) -> str | None:
        return self._store.identity(*self._files.at(self.rows[index]))

    def encoded(self, index: int) -> bytes:
        file = self._files.at(self.rows[index])
        return self._store.read(*file) if self._store.size(*file) else b""
