"""The masks of a data set, each beside its image."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwork.datasets.decode.images import tiled_tiff_at
from maskwork.datasets.decode.mask_images import MaskImage, as_mask
from maskwork.datasets.feature_store import key_of
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.names import Names
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.geometry import Size
from maskwork.wording import pluralise

HOW_TO_GIVE_MASKS = (
    "Put a mask for each image in a folder such as `masks` beside `images`, under the same name; or name their "
    "folder with --mask_root, or a list's column with --mask_column."
)


@dataclass
class ListedMasks:
    images: Listing
    masks: Listing
    rows: np.ndarray  # for each image its row among the masks, or -1
    has: np.ndarray  # an image that has no such row has an empty mask
    cache: Path | None

    def name(self, row: int) -> str:
        is_own = self.rows[row] >= 0 and self.masks.path(self.rows[row]) != self.images.path(row)
        return self.masks.path(self.rows[row]) if is_own else f"of {self.images.path(row)}"

    def open(self, row: int) -> MaskImage:
        if (own := int(self.rows[row])) < 0:
            return MaskImage.of(np.broadcast_to(np.uint8(0), (*self.image_size(row), 1)))
        store, (own, path) = self.masks.store, self.masks.at(own)
        if isinstance(store, DatasetItems):
            return as_mask(store.mask(own), self.name(row))
        return as_mask(path if os.path.isfile(path) else store.read(own, path), self.name(row))

    def is_assumed(self, row: int) -> bool:
        return bool(self.rows[row] < 0)

    def image_size(self, row: int) -> Size:
        image = tiled_tiff_at(self.images.path(row)) or self.images.store.open(*self.images.at(row))
        return image.height, image.width

    def identity(self, row: int) -> str | None:
        own, image = int(self.rows[row]), self.images.store.identity(*self.images.at(row))
        mask = "empty" if own < 0 else self.masks.store.identity(*self.masks.at(own))
        return image and mask and image + mask


class Paired(NamedTuple):
    images: Listing
    masks: Listing
    rows: np.ndarray

    def files(self, splits: np.ndarray, how: Reading) -> ListedMasks:
        """A split in which no image has a mask, as a test split may be, has no labels."""
        has = self.rows >= 0
        if not has.any():
            raise UserError(f"{self.images.origin} has no masks. {HOW_TO_GIVE_MASKS}")
        lacks = ~has & np.isin(splits, splits[has])
        if lacks.any() and not how.layout.missing_masks:
            raise UserError(
                f"{pluralise(lacks.sum(), 'image')} of {self.images.origin} without a mask, such as "
                f"{self.images.path(int(lacks.argmax()))}. Add the masks; or give --missing_masks skip to leave such "
                "images out, or --missing_masks empty if they show only the class 0."
            )
        if how.layout.missing_masks == "empty":
            _check_none_is_mislaid(self, lacks)
        images, masks = (replace(one, columns=[]) for one in self[:2])
        cache = cache_folder(how.cache_dir) / f"masks-{key_of(images.origin, masks.origin)}.json"
        return ListedMasks(images, masks, self.rows, has | (lacks & (how.layout.missing_masks == "empty")), cache)


def _check_none_is_mislaid(found: Paired, lacks: np.ndarray) -> None:
    spare = np.setdiff1d(np.arange(len(found.masks)), found.rows)
    if lacks.any() and len(spare) and found.images.books.unit == "file":
        raise UserError(
            f"--missing_masks empty would say that {found.images.path(int(lacks.argmax()))} shows nothing, but the "
            f"mask {found.masks.path(spare[0])} has no image. Name such masks as their images, or remove them."
        )


def loose_masks(root: str, names: Names) -> Listing:
    return Listing.flat(root, LooseFiles(root, False), names)
