"""What the data says of its samples, in the user's own spelling: a column's cells, their groups or their folders."""

from __future__ import annotations

import posixpath

import numpy as np

from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.targets.columns import Column, class_name, group_name
from maskwork.errors import UserError


def cells_by(catalog: Catalog, given: str) -> Column:
    """For `--by`. A column of the data wins over the names `group` and `folder`."""
    columns = [column for column in catalog.listing.columns if column.origin != "place"]
    if column := Column.named(given, columns):
        return Column.of(given, _spelled(catalog, column))
    if given == "group" and catalog.groups:
        return Column.of(given, group_names(catalog))
    if given == "folder":
        return Column.of(given, (posixpath.dirname(name) or "." for name in catalog.listing.names))
    names = [column.heading or str(column.number) for column in columns] + ["group"] * bool(catalog.groups)
    cure = "" if catalog.groups else " With --group_pattern, which finds groups in the paths, it can be group."
    listed = ", ".join(dict.fromkeys([*names, "folder"]))
    raise UserError(f"--by is {given!r}, but for {catalog.listing.origin} it is one of: {listed}.{cure}")


def group_names(catalog: Catalog) -> list[str]:
    """For each sample. One that names no group is its own, and is called by its path."""
    assert catalog.groups
    names = [catalog.groups.values[code] for code in catalog.groups.codes.tolist()]
    column = Column.named(catalog.groups.heading, catalog.listing.columns) if catalog.groups.heading else None
    return (
        [cell if group_name(cell) else name for cell, name in zip(_spelled(catalog, column), names)]
        if column
        else names
    )


def _spelled(catalog: Catalog, column: Column) -> list[str]:
    """A group's cells may differ, as `P07` and `p7` do, or be merged into one. Then its first stands for all."""
    codes = column.codes
    if catalog.groups and column.heading and column.heading == catalog.groups.heading:
        _, firsts, which = np.unique(catalog.groups.codes, return_index=True, return_inverse=True)
        codes = codes[firsts[which]]
    cells = [*(column.stands_for(class_name(cell)) for cell in column.values), ""]
    return [cells[code] for code in codes.tolist()]
