"""The masks of a data set, each beside its image."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.decode.images import tiled_tiff_at
from maskwork.datasets.decode.mask_images import MaskImage, as_mask
from maskwork.datasets.sources.containers.annotations.drawings import Drawings
from maskwork.datasets.sources.containers.listing import Listing, places_of
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.torch_dataset import DatasetItems
from maskwork.datasets.sources.names import Names
from maskwork.datasets.sources.split_names import UNUSED
from maskwork.datasets.targets.masks.footprints import Footprint
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

HOW_TO_GIVE_MASKS = (
    "Put a mask for each image in a folder such as `masks` beside `images`, under the same name; or name their "
    "folder with --mask_root, or a list's column with --mask_column. For COCO, LabelMe or YOLO, give the folder that "
    "holds the annotations as --data_path."
)


class MaskFiles(NamedTuple):
    images: Listing
    masks: Listing
    rows: np.ndarray  # for each image its row among the masks, or -1
    further: Mapping[int, Sequence[int]] = {}  # the same for its other masks, if it has several
    legend: Mapping[int, str] = {}  # the name of each code, if the data has names
    drawings: Drawings | None = None  # which give the masks, if those are no files
    are_empty: np.ndarray | None = None  # the images that need no mask, since they are known to show nothing

    @classmethod
    def of(cls, images: Listing, masks: Listing, own: Mapping[int, Sequence[int]]) -> MaskFiles:
        """`own` has the rows among the masks, by image."""
        rows = np.full(len(images), -1)
        rows[list(own)] = [first for first, *_ in own.values()]
        if further := {row: numbers[1:] for row, numbers in own.items() if len(numbers) > 1}:
            count, example = pluralise(len(further), "image"), masks.path(further[min(further)][0])
            log.info("Merged: the masks of %s with more than one, such as %s.", count, example)
        return cls(images, masks, rows, further)

    def spare(self) -> np.ndarray:
        """The masks that have no image."""
        return np.setdiff1d(np.arange(len(self.masks)), np.concatenate([self.rows, *self.further.values()]))

    def _own(self, row: int) -> list[int]:
        return [int(self.rows[row]), *self.further.get(row, ())] if self.rows[row] >= 0 else []

    def name(self, row: int) -> str:
        is_own = self.rows[row] >= 0 and self.masks.path(self.rows[row]) != self.images.path(row)
        return self.masks.path(self.rows[row]) if is_own else f"of {self.images.path(row)}"

    def mask(self, row: int) -> MaskImage:
        """The first. It is all 0 for an image that has none."""
        if self.rows[row] < 0:
            image = self.image(row)
            return MaskImage.of(np.broadcast_to(np.uint8(0), (image.height, image.width, 1)))
        if self.drawings:
            return self._drawn(row, self.drawings, is_checked=True)
        return self._opened(int(self.rows[row]), self.name(row))

    def all_masks(self, row: int) -> list[tuple[str, MaskImage]]:
        """Each with its name."""
        if self.drawings and self.rows[row] >= 0:
            return [(self.name(row), self._drawn(row, self.drawings, is_checked=False))]
        further = [(name := self.masks.path(own), self._opened(own, name)) for own in self.further.get(row, ())]
        return [(self.name(row), self.mask(row)), *further]

    def _drawn(self, row: int, drawings: Drawings, is_checked: bool) -> MaskImage:
        """The image is not opened for its size once that `is_checked` against the stated one."""
        size = drawings.stated_size(number := int(self.rows[row]))
        if not (size and is_checked):
            with contextlib.suppress(BadFile):  # which is reported when the image is used
                image = self.image(row)
                size = image.height, image.width
        return MaskImage.of(drawings.mask(number, size or (1, 1))[:, :, None])

    def _opened(self, number: int, name: str) -> MaskImage:
        store, (own, path) = self.masks.store, self.masks.at(number)
        if isinstance(store, DatasetItems):
            return as_mask(store.mask(own), name)
        return as_mask(path if os.path.isfile(path) else store.read(own, path), name)

    def image(self, row: int) -> Any:
        """It is read by region where it can be."""
        return tiled_tiff_at(self.images.path(row)) or self.images.store.open(*self.images.at(row))

    def footprints(self, row: int) -> list[Footprint]:
        """Of the image, and then of `all_masks`."""
        masks = [_footprint(self.masks, own) for own in self._own(row)]
        return [_footprint(self.images, row), *(masks or [Footprint(self.name(row))])]

    def identity(self, row: int) -> str | None:
        """Changes whenever a mask or its image does. None where that cannot be told."""
        store, drawings = self.masks.store, self.drawings
        masks = [drawings.identity(own) if drawings else store.identity(*self.masks.at(own)) for own in self._own(row)]
        parts = [self.images.store.identity(*self.images.at(row)), *(masks or ["empty"])]
        return "".join(map(str, parts)) if all(parts) else None

    def labelled_rows(self, splits: np.ndarray, missing_masks: str | None) -> list[int]:
        """A split in which no image has a mask, as a test split may be, has no labels. Nor has a folder that no
        annotation speaks of.
        """
        has = self.rows >= 0
        if not has.any():
            raise UserError(f"{self.images.origin} has no masks. {HOW_TO_GIVE_MASKS}")
        if self.are_empty is not None:
            has |= self.are_empty
        lacks = ~has & np.isin(splits, splits[has]) & (splits != UNUSED)
        if self.drawings and not missing_masks:
            folders = places_of(self.images.names)[1]
            lacks &= np.isin(folders, folders[has])
        if not lacks.any() or missing_masks == "skip":
            return np.flatnonzero(has).tolist()
        example, spare = self.images.path(int(lacks.argmax())), self.spare()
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


def _footprint(files: Listing, row: int) -> Footprint:
    store, at = files.store, files.at(row)
    return Footprint.read(files.path(row), lambda: store.read(*at) if store.size(*at) else b"")


def loose_masks(root: str, names: Names) -> Listing:
    return Listing.flat(root, LooseFiles(root, False), names)
