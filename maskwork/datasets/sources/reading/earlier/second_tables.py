"""How format 2 read the columns of a list or a Parquet file."""

from __future__ import annotations

import json
from typing import Iterable

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.reading.roles import find_roles, splits_in_columns
from maskwork.datasets.targets.columns import ANSWERS, Column, class_name


def joined(names: Iterable[object]) -> str:
    return "|".join(str(name).replace("|", "/") for name in names) + "|"


def labels_and_splits(listing: Listing, layout: LayoutSettings, is_list: bool) -> tuple[Column, np.ndarray | None]:
    """The labels' cells are class names, or several that are `joined`."""
    columns = listing.columns if is_list else [_as_text(column, layout.multi_label) for column in listing.columns]
    roles = find_roles(listing, columns, layout)
    label = roles.named[0] if len(roles.named) == 1 else roles.headed
    flags = [c for c in roles.others if c.heading and all(value.lower() in ANSWERS for value in c.values)]
    flags = roles.named if len(roles.named) > 1 else flags if layout.multi_label and not label else []
    splits = splits_in_columns(listing, roles) if roles.splits else None
    if len(flags) > 1:
        answers = zip(*(c.per_row([ANSWERS.get(value.lower(), False) for value in c.values], False) for c in flags))
        names = [class_name(column.heading) for column in flags]
        return Column.of("", (joined(name for name, has in zip(names, row) if has) for row in answers)), splits
    label = label or (roles.others[0] if len(roles.others) == 1 else Column.of("", [""] * len(listing)))
    return Column("", list(map(class_name, label.values)), label.codes), splits


def _as_text(column: Column, with_lists: bool) -> Column:
    def text(cell: str) -> str:
        if cell.startswith(("[", "{")):
            return joined(map(column.stands_for, map(str, json.loads(cell)))) if with_lists and cell[0] == "[" else ""
        return "" if column.class_names and cell == "-1" else column.stands_for(cell)

    try:
        return Column(column.heading, list(map(text, column.values)), column.codes, column.number, column.origin)
    except ValueError:  # text that only begins with a bracket
        return column
