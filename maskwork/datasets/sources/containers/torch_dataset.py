"""Listing the map-style data sets that a Python caller gives as `data_path`."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import Picture, failing_as
from maskwork.datasets.sources.containers.listing import Books, Listing
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import ARRAY, IMAGE, Names, kind_of
from maskwork.datasets.sources.split_names import TRAIN, named_split
from maskwork.datasets.targets.columns import LABEL_HEADINGS, PATH_HEADINGS, Column, cell_text
from maskwork.errors import UserError
from maskwork.pixels import Profile

log = logging.getLogger(__name__)

_CHECKED = 32  # items whose labels must agree with a data set's own list of them
_NARROWEST = 16  # an array's last axis holds bands if it is no longer


@dataclass
class DatasetItems:
    sets: list[Any]
    starts: np.ndarray  # of each set among the samples
    layout: LayoutSettings
    root = ""
    variant = ""

    def open(self, row: int, path: str) -> Picture:
        from maskwork.datasets.decode.images import as_picture  # on first use, since it imports torch

        with failing_as(path):
            return as_picture(self._item(row)[0], path)

    def mask(self, row: int) -> Any:
        """An item's second part, or its one further image. None if it has none."""
        values, given = self._item(row)[1], self.layout.mask_column
        able = [key for key, value in values.items() if key == given or (not given and _is_mask(value))]
        able = list(filter(has_mask_word, able)) or able
        if len(able) > 1 or (given and not able):
            raise UserError(f"An item has the further keys {list(values)}. Name its mask's with mask_column.")
        return values[able[0]] if able else None

    def _item(self, row: int) -> tuple[Any, dict[str, Any]]:
        which = int(np.searchsorted(self.starts, row, "right")) - 1
        return _parts(self.sets[which][int(row - self.starts[which])], self.layout)

    def read(self, row: int, path: str, most: int | None = None) -> bytes:
        raise UserError("Only files can be packed. Train on the Dataset itself.")

    def size(self, row: int, path: str) -> int:
        return 0

    def identity(self, row: int, path: str) -> None:
        return None


def as_samples(data: Any, profile: Profile) -> Any:
    """One image in memory becomes a data set of one. All else stays as it is, also an array that is a batch."""
    shape = tuple(data.shape) if hasattr(data, "dtype") and hasattr(data, "shape") else ()
    if len(shape) == 3 and profile.takes(1) and shape[2] > _NARROWEST and shape[0] not in (1, 3):
        if shape[0] in (2, 4):
            raise UserError(
                f"An array of the shape {list(shape)} could be one image or {shape[0]} grey ones. For one, give "
                "[array]; for several, list(array)."
            )
        return data
    return [data] if len(shape) in (2, 3) or isinstance(data, bytes) or hasattr(data, "getpixel") else data


def list_dataset(data: Any, layout: LayoutSettings, labelled: bool) -> Listing:
    """Unless they are `labelled`, samples have no cells, since finding them can take a pass over every item."""
    sets = dict(data) if isinstance(data, Mapping) else {"": data}
    splits = []
    for name, items in sets.items():
        named = named_split(str(name))
        if name and not named:
            raise UserError(f"data_path has the split {name!r}. Call the splits train, validation and test.")
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")) or isinstance(items, (str, os.PathLike)):
            raise UserError(
                f"data_path takes a path, or data sets with a length and an index; not {type(items).__name__}."
            )
        splits.append(named.split if named else TRAIN)
    counts = [len(items) for items in sets.values()]
    if not sum(counts):
        raise UserError("The data set is empty.")
    found = [{c.heading: c for c in _columns(items, layout)} if labelled else {} for items in sets.values()]
    headings = dict.fromkeys(heading for own in found for heading in own)
    return Listing(
        "The data set",
        DatasetItems(list(sets.values()), np.cumsum([0, *counts[:-1]]), layout),
        Names.of(f"{name or 'item'}[{index}]" for name, count in zip(sets, counts) for index in range(count)),
        Books("item", sum(counts)),
        [()],
        np.zeros(sum(counts), np.int32),
        [Column.join([own.get(heading, count) for own, count in zip(found, counts)]) for heading in headings],
        hint="Give items of the form (image, label).",
        splits=np.array(splits, np.uint8).repeat(counts),
    )


def _parts(item: Any, layout: LayoutSettings) -> tuple[Any, dict[str, Any]]:
    """The picture, and the other values by their keys."""
    if not isinstance(item, Mapping):
        picture, *others = item if isinstance(item, (tuple, list)) else [item]
        return picture, dict(zip([layout.label_column or "label"], others))
    key = next((key for key in ([layout.path_column] if layout.path_column else PATH_HEADINGS) if key in item), None)
    if key is None:
        raise UserError(f"An item has the keys {list(item)}. Name its image's with path_column.")
    return item[key], {str(other): value for other, value in item.items() if other != key}


def _columns(items: Any, layout: LayoutSettings) -> list[Column]:
    def cells(index: int) -> dict[str, str]:
        values = _parts(items[index], layout)[1]
        for key in values.keys() & {layout.label_column, *LABEL_HEADINGS}:
            if _is_picture(values[key]) and not layout.has_masks:
                raise UserError(f"The label of item {index} is an image or a mask. To learn masks, give --target mask.")
        return {key: cell_text(value) for key, value in values.items() if not _is_picture(value)}

    if layout.has_masks and not layout.group_column:
        return []
    listed: Any = getattr(items, "targets", getattr(items, "labels", None))
    checked = np.linspace(0, len(items) - 1, min(len(items), _CHECKED)).astype(int).tolist()
    if hasattr(listed, "__len__") and len(listed) == len(items) > 0 and len(first := cells(0)) == 1:
        rows = [dict.fromkeys(first, cell_text(label)) for label in listed]
    else:
        rows = []
    if not rows or any(rows[index] != cells(index) for index in checked):
        log.info("Reading all %d items once for their labels. An attribute `targets` would save that.", len(items))
        rows = list(map(cells, range(len(items))))
    return [
        Column.of(key, (row.get(key) for row in rows), origin="key", class_names=_class_names(items, key, layout))
        for key in dict.fromkeys(key for row in rows for key in row)
    ]


def _is_picture(value: Any) -> bool:
    return isinstance(value, bytes) or hasattr(value, "getpixel") or getattr(value, "ndim", 0) > 1


def _is_mask(value: Any) -> bool:
    return _is_picture(value) or (isinstance(value, (str, os.PathLike)) and kind_of(str(value)) in (IMAGE, ARRAY))


def _class_names(items: Any, key: str, layout: LayoutSettings) -> tuple[str, ...]:
    """torchvision's, also behind a Subset, or Hugging Face's."""
    while not hasattr(items, "classes") and hasattr(items, "indices") and hasattr(items, "dataset"):
        items = items.dataset
    names: Sequence[Any] = ()
    if key in (layout.label_column, *LABEL_HEADINGS) and not getattr(items, "target_transform", None):
        names = getattr(items, "classes", ())
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        names = getattr(items.features[key], "feature", items.features[key]).names
    return tuple(map(str, names))
