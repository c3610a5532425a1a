"""Masks that are files among or beside the images, and are found by their names."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path

import numpy as np

from maskwork.datasets.sources.containers.index import index_files
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.loose_files import existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import are_pictures
from maskwork.datasets.sources.reading.masks.files import HOW_TO_GIVE_MASKS, MaskFiles, loose_masks
from maskwork.datasets.sources.reading.masks.pairs import ending_in, masks_among, pair_up
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)


def by_name(listing: Listing, how: Reading) -> MaskFiles:
    ending, root = how.layout.mask_column or "", how.layout.mask_root
    if root:
        masks = _folder(existing(root), how)
        files, among = (list(one.names.real_paths(one.store.root)) for one in (listing, masks))
        is_mask = np.array(list(map(set(among).__contains__, files)))
        is_mask = _named_as_masks(listing, ending) if is_mask.all() else is_mask | _in_mask_folders(listing)
        own = set(itertools.compress(files, ~is_mask))
        masks = masks.without(np.array(list(map(own.__contains__, among)), bool), "images")
    else:
        is_mask = _named_as_masks(listing, ending)
        masks = listing.without(~is_mask, "images")
    if ending:
        masks = masks.without(~ending_in(list(masks.names), ending), "others")
    if is_mask.all() or not len(masks):
        lacking = f"masks whose names end in {ending!r}" if ending else "masks"
        raise UserError(f"{root or listing.origin} has no {lacking} beside its images. {HOW_TO_GIVE_MASKS}")
    images = listing.without(is_mask, "masks")
    rows = pair_up(list(images.names), list(masks.names), ending)
    if rows.max() < 0:
        raise UserError(
            f"No mask, such as {masks.path(0)}, has the name of exactly one image, such as {images.path(0)}. Name "
            "them alike, as 7.jpg and 7.png or 7_mask.png, or give a list with a column for each."
        )
    if len(spare := np.setdiff1d(np.arange(len(masks)), rows)):
        log.warning("Not used: %s without an image, such as %s.", pluralise(len(spare), "mask"), masks.path(spare[0]))
    return MaskFiles(images, masks, rows)


def _named_as_masks(listing: Listing, ending: str) -> np.ndarray:
    return masks_among(listing) | (ending_in(list(listing.names), ending) if ending else False)


def _in_mask_folders(listing: Listing) -> np.ndarray:
    found = np.array([any(map(has_mask_word, place)) for place in listing.places])[listing.place_of]
    return found & ~found.all()


def _folder(root: Path, how: Reading) -> Listing:
    if not root.is_dir():
        raise UserError(f"mask_root {root} is not a folder.")
    index = index_files(root, how.cache_dir)
    return loose_masks(str(root), index.names.take(are_pictures(index.kinds)))
