"""From what a user gives as the data (a folder, a list, containers, a pack or a Dataset) to its catalog."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.config.schema.values import GivenData, Settings
from maskwork.datasets.sources.catalog import Catalog, LooseFiles
from maskwork.datasets.sources.containers.reader import read_containers
from maskwork.datasets.sources.folders import read_folder
from maskwork.datasets.sources.given import read_given
from maskwork.datasets.sources.index import index_files
from maskwork.datasets.sources.lists import LIST_SUFFIXES, read_list
from maskwork.datasets.sources.names import (
    ARRAY,
    CONTAINERS,
    IMAGE,
    OTHER,
    VIDEO,
    ZIP,
    Names,
    are_pictures,
    is_litter,
    kind_of,
)
from maskwork.datasets.sources.packs.reader import is_pack, read_pack
from maskwork.datasets.sources.tags import joined, look_like_sets, split_cells
from maskwork.errors import UserError

log = logging.getLogger(__name__)

_FEW_PICTURES = 16  # beside shards, so few are illustrations


class Reading(NamedTuple):
    """How to read the data."""

    video: bool = False
    cache_dir: str | Path | None = None
    layout: LayoutSettings = LayoutSettings()
    scratch: Path | None = None  # for a copy of what cannot be read in place

    @classmethod
    def of(cls, config: Settings, video: bool) -> Reading:
        return cls(video, getattr(config, "cache_dir", None), config.part(LayoutSettings))


def read_catalog(data: Any, how: Reading, labelled: bool = True) -> Catalog:
    catalog = _read(data, how, labelled)
    if how.layout.multi_label and catalog.classes:
        return _with_sets(catalog)
    if labelled and (example := look_like_sets(catalog.classes)):
        log.warning("%r is taken for one class. If it is several labels, add --multi_label.", example)
    return catalog


def _with_sets(catalog: Catalog) -> Catalog:
    """Beside samples that have labels, an empty cell says that none applies."""
    sets, mark = split_cells(catalog.classes)
    if any(len(names) > 1 for names in sets):
        log.info(
            "Labels are parted at %s.", "spaces, which is a guess; a | would settle it" if mark == " " else repr(mark)
        )
    labels, has_labels = catalog.labels, np.unique(catalog.splits[catalog.labels >= 0])
    if (empty := (labels < 0) & np.isin(catalog.splits, has_labels)).any():
        example = catalog.path(int(empty.argmax()))
        log.warning("%d samples such as %s are taken to have none of the labels.", empty.sum(), example)
        labels = np.where(empty, len(sets), labels).astype(np.int32)
        return replace(catalog, classes=[*catalog.classes, joined([])], labels=labels, sets=[*sets, ()])
    return replace(catalog, sets=sets)


def _read(data: Any, how: Reading, labelled: bool) -> Catalog:
    if not isinstance(data, (str, os.PathLike)):
        if how.video:
            raise UserError("A Dataset can hold pictures, but videos are wanted. Give a folder or a list of videos.")
        return read_given(data.data if isinstance(data, GivenData) else data, how.layout, labelled)
    path = existing(data)
    kind = OTHER if path.is_dir() else kind_of(path.name)
    if how.video and (is_pack(path) or kind in CONTAINERS):
        raise UserError(
            f"{path} is a pack of images or an archive, but videos are wanted. Give a folder of videos or frames."
        )
    if kind in CONTAINERS:
        return read_containers(path, [""], how.layout, how.cache_dir, how.scratch)
    if path.suffix.lower() in LIST_SUFFIXES and not path.is_dir():
        return read_list(path, how.video, how.layout)
    if is_pack(path):
        return _without_columns(read_pack(path), how)
    if path.is_dir():
        return _read_folder(path, how)
    if kind == OTHER:
        raise UserError(
            f"{path} is not a folder or a list, nor a tar, zip or Parquet file. Save a spreadsheet as .csv."
        )
    return files_catalog([str(path)], how.video)


def _without_columns(catalog: Catalog, how: Reading) -> Catalog:
    if given := [name for name, value in how.layout if value and name.endswith("column")]:
        log.info("Not used, since the data has no columns: %s.", ", ".join(given))
    return catalog


def _read_folder(root: Path, how: Reading) -> Catalog:
    index = index_files(root, how.cache_dir)
    kind = None if how.video else next((kind for kind in CONTAINERS if (index.kinds == kind).any()), None)
    if kind is not None:
        names, loose = (
            [index.names[row] for row in np.flatnonzero(index.kinds == kind).tolist()],
            are_pictures(index.kinds)[0].sum(),
        )
        if not loose or (loose < _FEW_PICTURES and kind != ZIP):
            with contextlib.suppress(*([UserError] if loose else [])):
                catalog = read_containers(root, names, how.layout, how.cache_dir, how.scratch)
                if len(catalog) > loose:
                    if others := loose + np.isin(index.kinds, CONTAINERS).sum() - len(names):
                        log.info(
                            "Reading the files like %s, and not the %d pictures or archives beside them.",
                            names[0],
                            others,
                        )
                    return catalog
        log.info("Reading the loose pictures, and not the %d files like %s beside them.", len(names), names[0])
    return _without_columns(read_folder(root, index, how.video, how.layout.find_splits), how)


def is_one_sample(path: Any, video: bool) -> bool:
    """As opposed to a folder, a list or a container of them. For video, a folder of frames is one."""
    if not isinstance(path, (str, os.PathLike)):
        return False
    if (place := existing(path)).is_dir():
        return video and not any(
            kind_of(p.name) == VIDEO or (p.is_dir() and not is_litter(p.name)) for p in place.iterdir()
        )
    return kind_of(place.name) not in CONTAINERS and place.suffix.lower() not in LIST_SUFFIXES


def existing(path: str | os.PathLike[str]) -> Path:
    """Made absolute, so that a source still works after the process changes directory."""
    if not os.fspath(path):
        raise UserError("The data path is empty. Give a folder, a CSV list or a pack.")
    absolute = Path(os.path.expanduser(path)).absolute()
    try:
        absolute.stat()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return absolute


def files_catalog(paths: Sequence[str], video: bool) -> Catalog:
    if not paths:
        raise UserError("No files were given. Name at least one.")
    for path in paths:
        if existing(path).is_dir():
            if not video:
                raise UserError(f"{path} is a folder. Name the image files in it.")
        elif kind_of(path) in ((IMAGE, ARRAY) if video else (VIDEO,)):
            found, wanted = ("an image", "videos") if video else ("a video", "images")
            raise UserError(f"{path} is {found}, but this model takes {wanted}. Give {wanted}, or use another model.")
    names = Names.of(map(os.path.expanduser, paths))
    return Catalog(LooseFiles("", video), names, [], np.full(len(names), -1, np.int32), np.zeros(len(names), np.uint8))
