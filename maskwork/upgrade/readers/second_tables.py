"""How format 2 read the columns of a list or a Parquet file."""

from __future__ import annotations

import json
import re
from typing import Iterable

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.reading.roles import find_roles, splits_in_columns
from maskwork.datasets.targets.columns import ANSWERS, Column, class_name


def ascii_heading(cell: str) -> str:
    return re.sub(r"[^a-z0-9]", "", cell.lower())


def joined(names: Iterable[object]) -> str:
    return "|".join(str(name).replace("|", "/") for name in names) + "|"


def labels_and_splits(listing: Listing, layout: LayoutSettings) -> tuple[Column, np.ndarray | None]:
    """The labels' cells are class names, or several that are `joined`."""
    roles = find_roles(listing, layout, ascii_heading)
    label = roles.named[0] if len(roles.named) == 1 else roles.headed
    flags = [c for c in roles.others if c.heading and all(value.lower() in ANSWERS for value in c.values)]
    flags = roles.named if len(roles.named) > 1 else flags if layout.target == "labels" and not label else []
    splits = splits_in_columns(listing, roles, ascii_heading) if roles.splits else None
    if len(flags) > 1:
        answers = zip(*(c.per_row([ANSWERS.get(value.lower(), False) for value in c.values], False) for c in flags))
        names = [class_name(column.heading) for column in flags]
        return Column.of("", (joined(name for name, has in zip(names, row) if has) for row in answers)), splits
    label = label or (roles.others[0] if len(roles.others) == 1 else Column.of("", [""] * len(listing)))
    return Column("", list(map(class_name, label.values)), label.codes), splits


def as_text(column: Column, kind: str, with_lists: bool) -> Column:
    """A Parquet file's column of that type. Lists were read only of whole numbers or text, and records not at all."""
    is_list = with_lists and re.fullmatch(r"(large_)?list<\w+: (u?int\d+|(large_)?string)>", kind)

    def text(cell: str) -> str:
        if re.match(r"\w*(list|struct|map)<", kind):
            return joined(map(column.stands_for, map(str, json.loads(cell)))) if is_list and cell else ""
        return "" if column.class_names and cell == "-1" else column.stands_for(cell)

    return Column(column.heading, list(map(text, column.values)), column.codes, column.number, column.origin)
