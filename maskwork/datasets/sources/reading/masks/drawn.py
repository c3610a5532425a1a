"""Annotations as masks."""

from __future__ import annotations

import logging

import numpy as np

from maskwork.datasets.sources.containers.annotations.labelme import RECTANGLE
from maskwork.datasets.sources.containers.annotations.shapes import BACKGROUND, BOX, NO_LABEL
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.masks.files import MaskFiles, loose_masks
from maskwork.datasets.sources.reading.masks.recognise import find_masks
from maskwork.datasets.targets.masks.codes import are_values
from maskwork.errors import UserError
from maskwork.geometry import IGNORED
from maskwork.wording import pluralise

log = logging.getLogger(__name__)


def drawn_masks(listing: Listing, how: Reading) -> MaskFiles:
    """Of a listing that has drawings. Masks that were once exported from them are left out."""
    drawings = listing.drawings
    if not (drawings and len(drawings.rows)):
        raise UserError(f"{listing.origin} lists images, but no objects on them. Give a file that has annotations.")
    if how.layout.mask_root:
        raise UserError(f"{listing.origin} has annotations, which give the masks. Leave out --mask_root.")
    if len(drawings.labels) >= IGNORED:
        raise UserError(
            f"The annotations of {listing.origin} have {len(drawings.labels):,} classes beside the background, and "
            f"the limit is {IGNORED - 1}. Merge some."
        )
    if not how.layout.fill_boxes:
        _check_boxes(drawings.kinds, listing.origin)
    rows = np.full(len(listing), -1)
    rows[drawings.rows] = np.arange(len(drawings.rows))
    if rows.min() < 0 and (is_mask := find_masks(listing) & (rows < 0)).any():
        listing, rows = listing.without(is_mask, "masks"), rows[~is_mask]
    count = sum(count for count, _ in drawings.kinds.values())
    log.info(
        "Masks: %s, such as those in %s.", pluralise(count, "annotated object"), drawings.places[0].partition(", ")[0]
    )
    # Where the classes are called by a mask's values, as Kaggle's are, so is the background.
    is_numbered = are_values(how.known or drawings.labels or [BACKGROUND]) and "0" not in drawings.labels
    legend = dict(enumerate(["0" if is_numbered else BACKGROUND, *drawings.labels]))
    legend[IGNORED] = NO_LABEL
    return MaskFiles(listing, loose_masks("", drawings.places), rows, legend=legend, drawings=drawings)


def _check_boxes(kinds: dict[str, tuple[int, str]], origin: str) -> None:
    """Among other shapes, LabelMe's rectangles are meant as they are drawn."""
    boxes, example = kinds.get(BOX) or kinds.get(RECTANGLE) or (0, "")
    total = sum(count for count, _ in kinds.values())
    if boxes and (boxes == total or (BOX in kinds and 2 * boxes > total)):
        raise UserError(
            f"{boxes:,} of the {total:,} objects in {origin} are only boxes, as in {example}, and boxes are no masks. "
            "Export polygons or masks. If the objects do fill their boxes, give --fill_boxes."
        )
    if BOX in kinds:
        log.warning(
            "The pixels of %s with only a box, as in %s, have no label. --fill_boxes makes them masks.",
            pluralise(boxes, "object"),
            example,
        )
