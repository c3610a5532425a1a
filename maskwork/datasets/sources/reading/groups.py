"""The patient, slide or part that each sample belongs to, and columns that look as if they said so."""

from __future__ import annotations

import logging
import re

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.targets.columns import Column, as_number, class_name, plain_heading
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_GROUP_WORDS = "patient|subject|person|participant|case|exam|study|series|slide|lesion|video|session|scene|specimen"
_NAMES_A_GROUP = re.compile(rf"{_GROUP_WORDS}|group|animal|donor|^part|id$")
_NO_GROUP = ("", "na", "n/a", "nan", "null", "none")
_FEWEST_GROUPS = 5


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
    names = Column.of("", (class_name(column.stands_for(cell)).casefold() for cell in column.values))
    values, codes = names.values, column.per_row(names.codes.tolist(), -1).astype(np.int32)
    alone = np.flatnonzero(np.array([*(name in _NO_GROUP for name in values), True])[codes])
    if len(alone):
        log.warning(
            "%s such as %s name no group, so each is a group of its own.",
            pluralise(len(alone), "sample"),
            listing.where(alone[0]),
        )
        codes[alone] = len(values) + np.arange(len(alone))
        values = [*values, *listing.names.take(alone)]
    log.info("Groups: %s, by %s.", f"{len(np.unique(codes)):,}", "--group_pattern" if pattern else column.title)
    return Column(column.heading, values, codes)


def leaking_columns(catalog: Catalog, train: np.ndarray, held: np.ndarray) -> list[str]:
    """A warning for each unused column that looks like a group, and has values on both sides."""
    if not catalog.spare_columns:
        return []
    warnings, rows = [], np.sort(np.concatenate([train, held]))
    rows = rows[catalog.targets.labelled()[rows]]
    for column in catalog.spare_columns:
        is_filled = column.per_row([cell.lower() not in _NO_GROUP for cell in column.values], False)
        shared = np.isin(column.codes[held], column.codes[train]) & is_filled[held]
        if shared.any() and _looks_like_groups(column, rows[is_filled[rows]], catalog):
            warnings.append(
                f"{column.title[0].upper()}{column.title[1:]} looks like a patient, slide or part, and "
                f"{shared.sum():,} of the {len(held):,} held-out samples share theirs with training samples. If it is "
                f"one, the score is too high: give --group_column {column.heading or column.number}."
            )
    return warnings


def _looks_like_groups(column: Column, rows: np.ndarray, catalog: Catalog) -> bool:
    """It has many values that repeat. They are names, or their rows follow one another, or they give the label away."""
    codes = column.codes[rows]
    sizes = np.bincount(codes)
    count = np.count_nonzero(sizes)
    numbers = [as_number(column.values[code]) for code in np.flatnonzero(sizes)[:1000]]
    if column.origin in ("paths", "place") or count < 2 or any(n is not None and not n.is_integer() for n in numbers):
        return False
    strata = np.unique(catalog.targets.take(rows).strata(1.0), return_inverse=True)[1]
    both = np.unique(codes.astype(np.int64) * (strata.max() + 1) + strata, return_counts=True)[1]
    if len(both) == count == strata.max() + 1:  # it only renames the label
        return False
    if _NAMES_A_GROUP.search(plain_heading(column.heading)):
        return True
    if count < _FEWEST_GROUPS or count == len(rows):
        return False
    # The chance that two samples have one label: if they have one value, and in general.
    within, overall = _pairs(both) / _pairs(sizes), _pairs(np.bincount(strata)) / _pairs(np.array([len(rows)]))
    runs = 1 + np.count_nonzero(np.diff(codes))
    is_in_runs = len(rows) - runs > 0.8 * (len(rows) - count)
    are_names = None in numbers and count >= 2 * _FEWEST_GROUPS
    return bool(are_names or is_in_runs or within > (1 + overall) / 2)


def _pairs(sizes: np.ndarray) -> float:
    return float((sizes * (sizes - 1.0)).sum())
