"""From what a user gives as the data (a folder, a list, annotations, archives, a pack or a Dataset) to its listing."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

from maskwork.config.schema.values import GivenData
from maskwork.datasets.sources.containers.annotations.reader import list_annotated
from maskwork.datasets.sources.containers.archives.reader import contents_of, list_archives
from maskwork.datasets.sources.containers.folders import files_beside, list_folder, without_own_output
from maskwork.datasets.sources.containers.index import FileIndex, index_files
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.lists.reader import list_rows
from maskwork.datasets.sources.containers.loose_files import existing, list_files
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.torch_dataset import list_dataset
from maskwork.datasets.sources.names import (
    ANNOTATION_SUFFIXES,
    ARCHIVES,
    LIST_SUFFIXES,
    OTHER,
    PARQUET,
    TAR,
    VIDEO,
    ZIP,
    are_pictures,
    is_litter,
    kind_of,
)
from maskwork.datasets.sources.packs.reader import is_pack, list_pack
from maskwork.errors import UserError

_FEW_PICTURES = 16  # beside shards, so few are illustrations
_MOST_SHARDS = 100_000
_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}]*,[^{}]*))\}")

ListsArchives = Callable[[Path, Sequence[str], Reading, bool], Listing]


def _as_one_tree(root: Path, names: Sequence[str], how: Reading, labelled: bool) -> Listing:
    return list_archives(
        root, names, [contents_of(root / name, how, labelled) for name in names], how.layout.find_splits
    )


def list_data(data: Any, how: Reading, labelled: bool, archives: ListsArchives = _as_one_tree) -> Listing:
    """Unless the data is wanted `labelled`, cells that are costly to read may be left out."""
    if not isinstance(data, (str, os.PathLike)):
        if how.video:
            raise UserError("A Dataset can hold images, but videos are wanted. Give a folder or a list of videos.")
        return list_dataset(data.data if isinstance(data, GivenData) else data, how.layout, labelled)
    shards = shards_in(data)
    path = shards[0] if shards else existing(data)
    kind = OTHER if path.is_dir() else kind_of(path.name)
    if how.video and (is_pack(path) or kind in ARCHIVES):
        raise UserError(
            f"{path} is a pack of images or an archive, but videos are wanted. Give a folder of videos or frames."
        )
    if shards:
        root = Path(os.path.commonpath([shard.parent for shard in shards]))
        return archives(root, [str(shard.relative_to(root)) for shard in shards], how, labelled)
    if kind in ARCHIVES:
        return archives(path, [""], how, labelled)
    if path.suffix.lower() in LIST_SUFFIXES and not path.is_dir():
        return list_rows(path, how)
    if is_pack(path):
        return list_pack(path)
    if path.is_dir():
        return _list_folder(path, how, labelled, archives)
    if path.suffix.lower() in ANNOTATION_SUFFIXES and not how.video:
        if not (listing := list_annotated(path, how)):
            raise UserError(f"{path} is not a COCO or LabelMe file that names images. Export one, or give a folder.")
        return listing
    if kind == OTHER:
        raise UserError(
            f"{path} is not a folder or a list, nor a tar, zip or Parquet file. Save a spreadsheet as .csv."
        )
    return list_files([str(path)], how.video)


def shards_in(pattern: str | os.PathLike[str]) -> list[Path]:
    """The archives that a pattern such as `train-{000..127}.tar` names. None, if it is an ordinary path."""
    names = [os.path.expanduser(pattern)]
    if kind_of(names[0]) not in ARCHIVES or os.path.exists(names[0]) or not _BRACES.search(names[0]):
        return []
    while found := _BRACES.search(names[0]):
        numbers = range(int(found[1]), int(found[2]) + 1) if found[1] else range(0)
        if not 0 < len(names) * (len(numbers) if found[1] else 1) <= _MOST_SHARDS:
            raise UserError(f"{pattern} must name from 1 to {_MOST_SHARDS:,} shards.")
        words = [str(number).zfill(len(found[1])) for number in numbers] or found[3].split(",")
        names = [name.replace(found[0], word, 1) for name in names for word in words]
    return list(map(existing, names))


def _list_folder(root: Path, how: Reading, labelled: bool, archives: ListsArchives) -> Listing:
    """Its archives are read if they hold more than lies loose beside them."""
    index = index_files(root, how.cache_dir)
    if not how.as_written:
        index = without_own_output(root, index)
    if how.ignored:
        index = index._replace(kinds=np.where(np.isin(index.kinds, how.ignored), OTHER, index.kinds))
    if not how.video and (kind := _kind_of_archives(index)):
        chosen, loose = index.kinds == kind, are_pictures(index.kinds).sum()
        if not loose or (loose < _FEW_PICTURES and kind != ZIP):
            with contextlib.suppress(*([UserError] if loose else [])):
                listing = archives(root, list(index.names.take(chosen)), how, labelled)
                if len(listing) > loose:
                    return replace(listing, books=listing.books.plus(files_beside(root, index, chosen)))
    if not (how.video or are_pictures(index.kinds).any()) and (annotated := list_annotated(root, how)):
        return annotated
    return list_folder(root, index, how, labelled)


def _kind_of_archives(index: FileIndex) -> int | None:
    """One kind is read. A Parquet file with the name of a shard only describes it, as those of img2dataset do."""
    tables, tars = ({os.path.splitext(n)[0] for n in index.names.take(index.kinds == kind)} for kind in (PARQUET, TAR))
    return PARQUET if tables and not tables & tars else TAR if tars else ZIP if ZIP in index.kinds else None


def is_one_sample(path: Any, video: bool) -> bool:
    """As opposed to a folder, a list or an archive of them. For video, a folder of frames is one."""
    if not isinstance(path, (str, os.PathLike)) or shards_in(path):
        return False
    if (place := existing(path)).is_dir():
        return video and not any(
            kind_of(p.name) == VIDEO or (p.is_dir() and not is_litter(p.name)) for p in place.iterdir()
        )
    return kind_of(place.name) not in ARCHIVES and place.suffix.lower() not in LIST_SUFFIXES + ANNOTATION_SUFFIXES
