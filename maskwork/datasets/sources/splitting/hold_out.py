"""The seeded validation split, for data that has none of its own."""

from __future__ import annotations

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.links.find import UNDO
from maskwork.datasets.sources.names import Names
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.errors import UserError
from maskwork.wording import pluralise

BY_REGIONS = " To split a single large image and its mask by regions, give --tile N, as in --tile 224."


def hold_out(catalog: Catalog, rows: np.ndarray, share: float) -> np.ndarray:
    """For each of `rows`, whether it is held out. Each class is split, with a sample or a group on both sides where
    it has two. They are ranked by a hash of their names, so adding a file moves at most one other across the split.
    """
    if not 0 < share < 1:
        raise UserError(f"validation_share is {share}, but must lie between 0 and 1. Try 0.1.")
    strata = catalog.targets.take(rows).strata(share)
    if (sets := catalog.sets_of(rows)) is None:
        held = _lowest(catalog.listing.names.keys[rows], strata, np.ones(len(rows), np.int64), share)
        if not held.any():
            raise UserError(
                "There is no validation split, and no class has a second sample to hold out. Add more data."
                + BY_REGIONS * (len(rows) == 1)
            )
        return held
    groups, group_of, sizes = np.unique(sets, return_inverse=True, return_counts=True)
    named, keys = catalog.groups, np.full(len(groups), 2**32 - 1, np.uint32)
    np.minimum.at(
        keys, group_of, Names.of(named.values).keys[named.codes[rows]] if named else catalog.listing.names.keys[rows]
    )
    held = _lowest(keys, rarest_strata(strata, group_of), sizes, share)[group_of]
    if not held.any():
        held = _lowest(keys, np.zeros(len(keys), np.int64), sizes, share)[group_of]
    held &= ~np.isin(group_of, group_of[~np.isin(strata, strata[~held])])  # or training would lack a class
    if not held.any():
        raise UserError(
            f"None of the {pluralise(len(groups), 'group')} can be held out: training needs each for some class. "
            f"Add samples of other groups{', or name finer groups.' if named else '. ' + UNDO}"
        )
    return held


def hold_out_regions(strata: np.ndarray, has: np.ndarray, share: float) -> np.ndarray:
    """As `hold_out`. `has` tells the classes of each, all of which training keeps."""
    keys, sizes = np.arange(len(has), dtype=np.uint32), np.ones(len(has), np.int64)
    for own in (strata, np.zeros_like(strata)):
        held = _lowest(keys, own, sizes, share)
        if (held := held & ~has[:, ~has[~held].any(0)].any(1)).any():
            break
    return held


def rarest_strata(strata: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """A group counts with the rarest stratum that it has, since that is the one which could miss a side."""
    order = np.argsort(-np.bincount(strata)[strata], kind="stable")
    rarest = np.zeros(group_of.max() + 1, np.int64)
    rarest[group_of[order]] = strata[order]
    return rarest


def _lowest(keys: np.ndarray, strata: np.ndarray, sizes: np.ndarray, share: float) -> np.ndarray:
    """In each stratum, the first of the things of those `sizes` that come closest to its share, and never the last."""
    draws = Draws("validation split", 0, keys).bits() >> np.uint64(32)
    order = np.argsort(strata.astype(np.uint64) << np.uint64(32) | draws, kind="stable")
    counts, totals = np.bincount(strata), np.bincount(strata, sizes).astype(np.int64)
    sizes = sizes[order]
    before = sizes.cumsum() - sizes - np.repeat(totals.cumsum() - totals, counts)
    fits = (before == 0) | (2 * before + sizes <= 2 * np.repeat(np.round(totals * share), counts))
    held = np.empty(len(keys), bool)
    held[order] = fits & (before + sizes < np.repeat(totals, counts))
    return held
