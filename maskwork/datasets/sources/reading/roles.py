"""What each column is for. A flag wins over a heading, and a heading over a guess, which the run states."""

from __future__ import annotations

import logging
import re
from typing import Callable, Collection, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.split_names import TEST, TRAIN, UNUSED, named_split
from maskwork.datasets.targets.columns import ANSWERS, LABEL_HEADINGS, SPLIT_HEADINGS, Column, plain_heading
from maskwork.errors import UserError
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_NEVER_LABELS = ("id", "index", "unnamed0", "caption", "note", "notes", "comment", "fold", "kfold")
_MOST_SPLIT_NAMES = 64


class Roles(NamedTuple):
    named: list[Column]  # as labels, by --label_column
    headed: Column | None  # as labels, by its heading
    group: Column | None
    splits: list[Column]
    states_splits: bool  # whether a flag or a heading names that column
    others: list[Column]  # that could hold the labels


def find_roles(listing: Listing, layout: LayoutSettings, plain: Callable[[str], str] = plain_heading) -> Roles:
    """`plain` gives a heading's form for comparison."""
    columns = listing.columns
    has_cells = listing.lines is not None or any(column.origin != "place" for column in columns)
    has_headings = any(column.heading for column in columns if column.origin != "place")

    def find(given: str) -> Column | None:
        return Column.named(given, columns)

    def named(flag: str) -> list[Column]:
        if not (given := getattr(layout, flag)):
            return []
        names = [given] if find(given) or flag != "label_column" else [name.strip() for name in given.split(",")]
        found = [column for column in map(find, names) if column]
        if len(found) < len(names) and (has_cells or flag == "group_column"):
            listed = abbreviate([column.heading or f"number {column.number}" for column in columns]) or "none"
            cure = " --group_pattern finds groups in the paths." if flag == "group_column" else ""
            raise UserError(f"--{flag} is {given!r}, but the other columns of {listing.origin} are: {listed}.{cure}")
        if not found and flag in layout.model_fields_set:
            log.info("Not used, since the data has no columns: %s.", flag)
        return found

    def headed(usual: Sequence[str], taken: Collection[Column | None]) -> Column | None:
        able = [c for c in columns if c not in taken and c.origin != "paths" and plain(c.heading) in usual]
        return min(able, key=lambda c: (c.origin != "member", usual.index(plain(c.heading))), default=None)

    labels, group = named("label_column"), next(iter(named("group_column")), None)
    label = None if labels else headed(LABEL_HEADINGS, [group])
    given = named("split_column") if listing.splits is None else []
    # The cells that lie among pictures may have been written for any purpose, so there a heading is not enough.
    no_splits = [c for c in columns if listing.books.unit != "row" and not _names_a_split(c)]
    split = next(iter(given), None) or headed(SPLIT_HEADINGS, [*labels, label, group, *no_splits])
    others = [c for c in columns if c not in (*labels, label, group, split) and c.origin == "table" and any(c.values)]
    splits = [column for column in others if _meanings(column, plain)]
    headings = (*_NEVER_LABELS, *([""] if has_headings else []))
    others = [column for column in others if column not in splits and plain(column.heading) not in headings]
    if not layout.find_splits or listing.splits is not None:
        splits = []
    elif split:
        splits = [split]
    elif len(splits) > 1 and not all(value.lower() in ANSWERS for column in splits for value in column.values):
        listed = abbreviate([column.name for column in splits])
        raise UserError(f"{listing.origin} has splits in the columns {listed}. Give --split_column.")
    return Roles(labels, label, group, splits, bool(split), others)


def _names_a_split(column: Column) -> bool:
    return any(named_split(column.stands_for(cell)) for cell in column.values[:_MOST_SPLIT_NAMES])


def splits_in_columns(listing: Listing, roles: Roles, plain: Callable[[str], str] = plain_heading) -> np.ndarray:
    splits = np.full(len(listing), TRAIN, np.uint8)
    for column in roles.splits:
        meanings = _meanings(column, plain, roles.states_splits)
        unknown = [at for at, value in enumerate(column.values) if value not in meanings]
        if unknown and column.origin == "table":
            raise UserError(
                f"{listing.where(column.first_row(unknown[0]))}: the split is {column.values[unknown[0]]!r}. "
                "Use train, validation or test, or give --no_find_splits."
            )
        own = column.per_row([meanings.get(value, UNUSED) for value in column.values], meanings.get("", TRAIN))
        splits = np.maximum(splits, own.astype(np.uint8))
    guessed = "" if roles.states_splits else ", which is a guess; --split_column names another"
    log.info("Splits: %s%s.", " and ".join(column.title for column in roles.splits), guessed)
    return splits


def _meanings(column: Column, plain: Callable[[str], str], stated: bool = False) -> dict[str, int]:
    """The split of each cell that names one. Unless it is `stated` to, a column that holds no splits gets none."""
    title, cells = plain(column.heading), column.values[:_MOST_SPLIT_NAMES]
    asks = named_split(re.sub("^(is|in|for)", "", title))
    is_question = (
        asks and asks.is_plain and (stated or title[:2] in ("is", "in", "fo") or asks.word not in ("train", "valid"))
    )
    if asks and is_question and all(cell.lower() in ANSWERS for cell in cells):
        otherwise = TEST if asks.split == TRAIN else TRAIN
        return {cell: asks.split if ANSWERS[cell.lower()] else otherwise for cell in cells}
    found = {cell: named_split(column.stands_for(cell)) for cell in cells}
    named = {cell: one.split for cell, one in found.items() if one and (one.is_plain or stated)}
    kinds, unknown = set(named.values()), set(cells) - {*named, ""}
    if not (stated or (named and not unknown) or (TRAIN in kinds and len(kinds) > 1 and len(unknown) <= len(named))):
        return {}
    return {**named, "": UNUSED if TRAIN in kinds else TRAIN}
