"""The masks of a data set, each beside its image."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from maskwork.datasets.decode.images import tiled_tiff_at
from maskwork.datasets.decode.mask_images import MaskImage, as_mask
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.names import Names
from maskwork.errors import UserError
from maskwork.geometry import Size
from maskwork.wording import pluralise

HOW_TO_GIVE_MASKS = (
    "Put a mask for each image in a folder such as `masks` beside `images`, under the same name; or name their "
    "folder with --mask_root, or a list's column with --mask_column."
)


class MaskFiles(NamedTuple):
    images: Listing
    masks: Listing
    rows: np.ndarray  # for each image its row among the masks, or -1

    def name(self, row: int) -> str:
        is_own = self.rows[row] >= 0 and self.masks.path(self.rows[row]) != self.images.path(row)
        return self.masks.path(self.rows[row]) if is_own else f"of {self.images.path(row)}"

    def mask(self, row: int) -> MaskImage:
        """It is all 0 for an image that has none."""
        if (own := int(self.rows[row])) < 0:
            return MaskImage.of(np.broadcast_to(np.uint8(0), (*self.image_size(row), 1)))
        store, (own, path) = self.masks.store, self.masks.at(own)
        if isinstance(store, DatasetItems):
            return as_mask(store.mask(own), self.name(row))
        return as_mask(path if os.path.isfile(path) else store.read(own, path), self.name(row))

    def image_size(self, row: int) -> Size:
        image = tiled_tiff_at(self.images.path(row)) or self.images.store.open(*self.images.at(row))
        return image.height, image.width

    def identity(self, row: int) -> str | None:
        """Changes whenever the mask or its image does. None where that cannot be told."""
        own, image = int(self.rows[row]), self.images.store.identity(*self.images.at(row))
        mask = "empty" if own < 0 else self.masks.store.identity(*self.masks.at(own))
        return image and mask and image + mask

    def labelled_rows(self, splits: np.ndarray, missing_masks: str | None) -> list[int]:
        """A split in which no image has a mask, as a test split may be, has no labels."""
        has = self.rows >= 0
        if not has.any():
            raise UserError(f"{self.images.origin} has no masks. {HOW_TO_GIVE_MASKS}")
        lacks = ~has & np.isin(splits, splits[has])
        if not lacks.any() or missing_masks == "skip":
            return np.flatnonzero(has).tolist()
        example, spare = self.images.path(int(lacks.argmax())), np.setdiff1d(np.arange(len(self.masks)), self.rows)
        if not missing_masks:
            raise UserError(
                f"{pluralise(lacks.sum(), 'image')} of {self.images.origin} without a mask, such as {example}. Add the "
                "masks; or give --missing_masks skip to leave such images out, or --missing_masks empty if they show "
                "only the class 0."
            )
        if len(spare) and self.images.books.unit == "file":
            raise UserError(
                f"--missing_masks empty would say that {example} shows nothing, but the mask "
                f"{self.masks.path(spare[0])} has no image. Name such masks as their images, or remove them."
            )
        return np.flatnonzero(has | lacks).tolist()


def loose_masks(root: str, names: Names) -> Listing:
    return Listing.flat(root, LooseFiles(root, False), names)
