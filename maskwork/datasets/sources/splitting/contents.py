"""A catalog without its files, as a manifest keeps it: each sample's split, group, cells and label."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from maskwork.datasets.sources.containers.archives.contents import column_arrays, columns_from
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.targets.base import Targets

_LABELS = "labels."  # before the names of their arrays


def contents_of(catalog: Catalog) -> dict[str, Any]:
    """JSON values and arrays. The groups are the last column."""
    listing, targets = catalog.listing, catalog.targets
    used = [(column.heading, column.number, column.origin) for column in catalog.label_columns]
    columns, cells = column_arrays([*listing.columns, *filter(None, [catalog.groups])])
    return {
        "rows": np.arange(len(listing)) if listing.kept is None else listing.kept,
        "splits": catalog.splits,
        "columns": columns,
        "cells": cells,
        "has_groups": catalog.groups is not None,
        "used": [at for at, one in enumerate(listing.columns) if (one.heading, one.number, one.origin) in used],
        "spare": [listing.columns.index(column) for column in catalog.spare_columns],
        "notes": [catalog.unlabelled, catalog.fault, catalog.listed],
        "kind": type(targets).__name__,
        "outputs": targets.names,
        **{_LABELS + name: array for name, array in targets.arrays().items()},
    }


def catalog_from(contents: dict[str, Any], listing: Listing, kind: type[Targets]) -> Catalog | None:
    """With the files of the container's `listing`. None unless it has labels of that kind."""
    labels = {name[len(_LABELS) :]: array for name, array in contents.items() if name.startswith(_LABELS)}
    if not labels or contents["kind"] != kind.__name__:
        return None
    if len(contents["rows"]) < len(listing):
        listing = listing.without(~np.isin(np.arange(len(listing)), contents["rows"]), "that the run did not use")
    columns = columns_from(contents["columns"], contents["cells"], len(listing))
    groups = columns.pop() if contents["has_groups"] else None
    used, spare = ([columns[at] for at in contents[name]] for name in ("used", "spare"))
    targets, listing = kind.from_arrays(contents["outputs"], labels), replace(listing, columns=columns)
    return Catalog(listing, targets, contents["splits"], groups, used, spare, *contents["notes"])
