"""A catalog without its files, as a manifest keeps it: each sample's split, group, cells and label."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maskwork.datasets.sources.containers.archives.contents import column_arrays, columns_from
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.columns import Column

_LABELS = "labels."  # before the names of their arrays


class Contents(NamedTuple):
    kind: str  # of the labels
    label_names: list[str]
    label_columns: list[int]  # among the columns
    spare_columns: list[int]
    unlabelled: str
    fault: str
    has_groups: bool  # which are then the last column
    columns: list[Column]
    labels: dict[str, np.ndarray]
    splits: np.ndarray
    rows: np.ndarray  # of the container's listing

    @classmethod
    def of(cls, catalog: Catalog) -> Contents:
        listing, targets, groups = catalog.listing, catalog.targets, catalog.groups
        used = [(column.heading, column.number, column.origin) for column in catalog.label_columns]
        return cls(
            type(targets).__name__,
            targets.names,
            [at for at, one in enumerate(listing.columns) if (one.heading, one.number, one.origin) in used],
            [listing.columns.index(column) for column in catalog.spare_columns],
            catalog.unlabelled,
            catalog.fault,
            groups is not None,
            [*listing.columns, *filter(None, [groups])],
            targets.arrays(),
            catalog.splits,
            np.arange(len(listing)) if listing.kept is None else listing.kept,
        )

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A header and arrays."""
        header, arrays = self._asdict(), {_LABELS + name: array for name, array in self.labels.items()}
        header["columns"], arrays["cells"] = column_arrays(self.columns)
        del header["labels"]
        arrays.update(splits=header.pop("splits"), rows=header.pop("rows"))
        return header, arrays

    @classmethod
    def from_stored(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Contents:
        columns = columns_from(header["columns"], arrays["cells"], len(arrays["rows"]))
        labels = {name[len(_LABELS) :]: array for name, array in arrays.items() if name.startswith(_LABELS)}
        return cls(**{**header, "columns": columns}, labels=labels, splits=arrays["splits"], rows=arrays["rows"])

    def catalog_in(self, listing: Listing, kind: type[Targets], listed: str) -> Catalog | None:
        if kind.__name__ != self.kind or not self.labels:
            return None
        if len(self.rows) < len(listing):
            listing = listing.without(~np.isin(np.arange(len(listing)), self.rows), "that the run did not use")
        return Catalog(
            replace(listing, columns=self.columns[: len(self.columns) - self.has_groups]),
            kind.from_arrays(self.label_names, self.labels),
            self.splits,
            self.columns[-1] if self.has_groups else None,
            [self.columns[at] for at in self.label_columns],
            [self.columns[at] for at in self.spare_columns],
            self.unlabelled,
            self.fault,
            listed,
        )
