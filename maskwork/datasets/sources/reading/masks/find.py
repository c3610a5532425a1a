"""Finding the masks, in any kind of container."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import numpy as np

from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.reading.masks.files import Paired
from maskwork.datasets.sources.reading.masks.in_columns import (
    columns_in_tables,
    in_a_list,
    in_a_table,
    in_items,
    in_parquet,
    mask_columns,
)
from maskwork.datasets.sources.reading.masks.in_folders import by_name
from maskwork.datasets.sources.reading.masks.recognise import are_flat, find_masks
from maskwork.errors import UserError
from maskwork.notices import notices_off


def paired(listing: Listing, data: Any, how: Reading, labelled: bool) -> Paired:
    """Unless it is wanted `labelled`, data need have no masks, and only what also looks like one is left out."""
    way: Callable[[Listing, Any, Reading], Paired] = by_name
    if isinstance(listing.store, DatasetItems):
        way = in_items
    elif listing.books.unit == "row" and (how.layout.mask_column or mask_columns(listing)):
        way = in_a_list if listing.lines is not None else in_parquet
    elif columns_in_tables(listing, how):
        way = in_a_table
    if labelled:
        return way(listing, data, how)
    if way in (by_name, in_a_table) and how.layout.mask_files != "keep":
        with contextlib.suppress(UserError), notices_off():
            found = way(listing, data, how)
            used = found.rows[found.rows >= 0]
            if how.layout.mask_root or (len(used) and are_flat(found.masks, used)):
                return found
        listing = listing.without(find_masks(listing), "masks")
    return Paired(listing, listing, np.full(len(listing), -1))
