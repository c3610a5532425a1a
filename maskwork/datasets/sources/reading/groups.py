"""The patient, slide or part that each sample belongs to."""

from __future__ import annotations

import logging
import re
from dataclasses import replace

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.targets.columns import Column, group_name
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)


def read_groups(listing: Listing, column: Column | None, pattern: str | None) -> Column | None:
    if column and pattern:
        raise UserError("Give only one of --group_column and --group_pattern.")
    if pattern:
        found = list(map(re.compile(pattern).search, listing.names))
        if None in found:
            raise UserError(
                f"--group_pattern {pattern!r} does not match {listing.names[found.index(None)]}, or "
                f"{pluralise(found.count(None), 'path')} in all. Correct the pattern."
            )
        column = Column.of("", (match and match[1] for match in found))
    if column is None:
        return None
    names = group_names(column)
    codes, values, is_alone = names.codes, names.values, names.codes < 0
    if listing.lines is not None and not is_alone[0] and len(values) == (~is_alone).sum() < is_alone.sum():
        log.info("Each group is named only once, as merged cells are saved, so the rows below it belong to it.")
        codes = codes[np.maximum.accumulate(np.where(is_alone, 0, np.arange(len(codes))))]
    elif is_alone.any():
        first = listing.where(int(is_alone.argmax()))
        log.info("%s such as %s name no group, so each is its own.", pluralise(int(is_alone.sum()), "sample"), first)
        codes[is_alone], values = len(values) + np.arange(is_alone.sum()), [*values, *listing.names.take(is_alone)]
    log.info("Groups: %s, by %s.", f"{len(np.unique(codes)):,}", "--group_pattern" if pattern else column.title)
    return Column(column.heading, values, codes)


def group_names(column: Column) -> Column:
    names = Column.of(column.heading, (group_name(column.stands_for(cell)) for cell in column.values))
    return replace(names, codes=column.per_row(names.codes.tolist(), -1).astype(np.int32))
