"""Map-style data sets that a Python caller gives as `data_path`."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import Picture, failing_as
from maskwork.datasets.sources.catalog import Catalog, number_classes
from maskwork.datasets.sources.columns import LABEL_HEADINGS, PATH_HEADINGS, class_name
from maskwork.datasets.sources.names import Names
from maskwork.datasets.sources.splits import TRAIN, named_split
from maskwork.datasets.sources.tags import joined
from maskwork.errors import UserError

log = logging.getLogger(__name__)

_CHECKED = 32  # items whose labels must agree with a data set's own list of them


@dataclass
class GivenItems:
    sets: list[Any]
    starts: np.ndarray  # of each set among the samples
    layout: LayoutSettings
    root = ""
    variant = ""

    def open(self, row: int, path: str) -> Picture:
        from maskwork.datasets.decode.images import as_picture  # on first use, since it imports torch

        which = int(np.searchsorted(self.starts, row, "right")) - 1
        with failing_as(path):
            return as_picture(_parts(self.sets[which][int(row - self.starts[which])], self.layout)[0], path)

    def read(self, row: int, path: str) -> bytes:
        raise UserError("Only files can be packed. Train on the Dataset itself.")


def read_given(data: Any, layout: LayoutSettings, labelled: bool) -> Catalog:
    """Unless they are `labelled`, samples have no labels, since finding them can take a pass over every item."""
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
    texts = [text for items in sets.values() for text in (_labels(items, layout) if labelled else [""] * len(items))]
    names = Names.of(f"{name or 'item'}[{index}]" for name, count in zip(sets, counts) for index in range(count))
    store = GivenItems(list(sets.values()), np.cumsum([0, *counts[:-1]]), layout)
    why = "Give items of the form (picture, label)."
    return Catalog(store, names, *number_classes(texts), np.array(splits, np.uint8).repeat(counts), why)


def _parts(item: Any, layout: LayoutSettings) -> tuple[Any, Any]:
    """The picture, and the label or None."""
    if isinstance(item, Mapping):
        picture, label = (
            next((item[key] for key in ([given] if given else usual) if key in item), None)
            for given, usual in ((layout.path_column, PATH_HEADINGS), (layout.label_column, LABEL_HEADINGS))
        )
        if picture is None:
            raise UserError(f"An item has the keys {list(item)}. Name its picture's with path_column.")
        return picture, label
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, (tuple, list)) else (item, None)


def _labels(items: Any, layout: LayoutSettings) -> list[str]:
    def of_item(index: int) -> Any:
        return _plain(_parts(items[index], layout)[1], layout)

    listed: Any = getattr(items, "targets", getattr(items, "labels", None))
    labels = (
        [_plain(label, layout) for label in listed]
        if hasattr(listed, "__len__") and len(listed) == len(items)
        else None
    )
    checked = np.linspace(0, len(items) - 1, min(len(items), _CHECKED)).astype(int).tolist()
    if labels is None or any(labels[index] != of_item(index) for index in checked):
        log.info("Reading all %d items once for their labels. An attribute `targets` would save that.", len(items))
        labels = list(map(of_item, range(len(items))))
    names = {-1: "", **dict(enumerate(_class_names(items, layout)))}
    if len(names) == 1:
        names = {}

    def name_of(label: Any) -> str:
        return class_name(str(names.get(label, label)))

    if not any(isinstance(label, tuple) for label in labels):
        return ["" if label is None else name_of(label) for label in labels]
    lists = [label if isinstance(label, tuple) else () if label is None else (label,) for label in labels]
    are_flags = len(set(map(len, lists))) == 1 and len(lists[0]) > 1 and all(set(one) <= {0, 1} for one in lists)
    return [joined(map(name_of, np.flatnonzero(one).tolist() if are_flags else one)) for one in lists]


def _plain(label: Any, layout: LayoutSettings) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    if layout.multi_label and isinstance(label, (list, tuple, set)):
        return tuple(label)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if not isinstance(label, (int, float, str, type(None))):
        raise UserError(
            f"A label must be one number or name, not {type(label).__name__}. For several, add multi_label."
        )
    return label


def _class_names(items: Any, layout: LayoutSettings) -> Sequence[str]:
    """torchvision's, also behind a Subset, or Hugging Face's."""
    while not hasattr(items, "classes") and hasattr(items, "indices") and hasattr(items, "dataset"):
        items = items.dataset
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        return items.features[layout.label_column or "label"].names
    return () if getattr(items, "target_transform", None) else getattr(items, "classes", ())
