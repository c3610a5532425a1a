"""Linking the samples of a catalog, and saying what was linked and why."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.keys import Key, holds_across_splits, is_a_group, keys_in
from maskwork.datasets.sources.links.prints import Prints, prints_of
from maskwork.datasets.sources.links.sets import NO_PAIRS, joined, pairs_of, sets_of
from maskwork.datasets.sources.links.thumbnails import copies_among
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.targets.columns import Column
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

UNDO = "If they are independent, give --no_find_links."


class Links(NamedTuple):
    sets: np.ndarray  # for each row, the first of those that it is linked to
    prints: Prints
    copies: np.ndarray  # `[2, pairs]` of rows that show the same image
    keys: list[Key]  # the groups, named or found, that other data may have too


def linked(catalog: Catalog, how: Reading, rows: np.ndarray | None = None, known: np.ndarray | None = None) -> Catalog:
    """With the links between those rows, by default the labelled ones. `known` has the sets that a run found."""
    if catalog.links:
        return catalog
    rows, everything = np.flatnonzero(catalog.targets.labelled()) if rows is None else rows, np.arange(len(catalog))
    keys = [Key("their group", catalog.groups)] if catalog.groups else []
    sets, copies = sets_of(catalog.groups.codes if catalog.groups else None, len(catalog)), NO_PAIRS
    prints, is_wanted, said = prints_of(catalog, rows, how.cache_dir), np.isin(everything, rows), []

    def link(pairs: np.ndarray, why: str) -> np.ndarray:
        nonlocal sets
        pairs = pairs[:, is_wanted[pairs].all(0)]
        if (is_new := sets[pairs[0]] != sets[pairs[1]]).any():
            example = " and ".join(catalog.listing.names[row] for row in pairs[:, is_new.argmax()])
            said.append(f"{pluralise(len(np.unique(pairs)), 'sample')} by {why}, such as {example}")
            sets = joined(sets, pairs)
        return pairs

    if how.layout.find_links and len(rows):
        for key in (key for key in keys_in(catalog) if is_a_group(key, catalog, rows)):
            codes = np.where(is_wanted, key.column.codes, -4).astype(np.int64)
            keys += [key] * (is_general := holds_across_splits(key, catalog))
            link(pairs_of(codes if is_general else 4 * codes + catalog.splits), key.title)
        same = np.unique(prints.digests, return_inverse=True)[1]
        found = {"equal bytes": pairs_of(np.where(prints.digests != 0, same, -1))}
        if catalog.listing.lines is not None:  # which may repeat what has no bytes, as a folder of frames has not
            found["an equal path"] = pairs_of(Column.of("", catalog.listing.names).codes)
        found["showing the same image"] = copies_among(prints.thumbnails)
        copies = np.unique(np.sort(np.hstack([link(pairs, why) for why, pairs in found.items()]), axis=0), axis=1)
        link(NO_PAIRS if known is None else pairs_of(known), "what the run found")
    if said:
        log.info("Linked, and so kept on one side of every split: %s. %s", "; ".join(said), UNDO)
    return replace(catalog, links=Links(sets, prints, copies, keys))


def with_sets(catalog: Catalog, rows: np.ndarray, sets: np.ndarray) -> Catalog:
    """Also linked where those rows have the same number."""
    assert catalog.links
    return replace(catalog, links=catalog.links._replace(sets=joined(catalog.links.sets, rows[pairs_of(sets)])))
