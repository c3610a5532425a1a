"""A cached list of every file under a folder.

Adding, removing or renaming a file changes its folder's timestamps. So a cached start costs one `stat` per folder,
and only folders that changed are listed again. Filters are applied after loading, so the cache is right for any.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
import time
from pathlib import Path
from typing import Iterator, NamedTuple

import numpy as np

from maskwork.datasets.sources.index_file import read_archive, write_archive
from maskwork.datasets.sources.mask_names import named_like_masks
from maskwork.datasets.sources.names import (
    ARRAY,
    IMAGE,
    KIND_OF_SUFFIX,
    NAME_ARRAYS,
    OTHER,
    Names,
    is_litter,
    kind_in_a_tree,
    kind_of,
)
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.upgrade.indexes import CACHE

log = logging.getLogger(__name__)

_ARRAYS = {**NAME_ARRAYS, "kinds": "uint8", "like_masks": "bool"}
# A folder changed this recently could change again within the same tick of its clock, so its listing is not reused.
_SETTLE_NS = 20_000_000
_COARSE_SETTLE_NS = 60_000_000_000  # where timestamps are whole seconds: FAT, and some network drives


class IndexedFolder(NamedTuple):
    prefix: str  # the path from the root with a closing slash; empty for the root
    stamp: list[int] | None  # None when the listing must not be reused
    subfolders: list[str]
    links: list[str]  # those of the subfolders that are symbolic links
    file_count: int
    litter: str  # the first of the hidden files and folders, and their like
    litter_count: int


class FileIndex(NamedTuple):
    """Folders depth first in name order, and their files in that order. Names are relative to the root."""

    folders: list[IndexedFolder]
    names: Names
    kinds: np.ndarray
    like_masks: np.ndarray


class _Listing(NamedTuple):
    folder: IndexedFolder
    names: Names
    kinds: np.ndarray
    like_masks: np.ndarray


def index_files(root: Path, cache_dir: str | Path | None = None) -> FileIndex:
    key = repr((os.path.realpath(root), CACHE, KIND_OF_SUFFIX)).encode()
    path = cache_folder(cache_dir) / f"index-{hashlib.sha256(key).hexdigest()[:32]}.npz"
    cached = _load(path)
    known = {listing.folder.prefix: listing for listing in _listings(cached)} if cached else {}
    listings = list(_walk(root, known))
    if cached and len(listings) == len(known) and all(known.get(new.folder.prefix) is new for new in listings):
        return cached
    index = FileIndex(
        [listing.folder for listing in listings],
        Names.join([listing.names for listing in listings]),
        np.concatenate([listing.kinds for listing in listings]),
        np.concatenate([listing.like_masks for listing in listings]),
    )
    _save(path, index)
    return index


def _walk(root: Path, known: dict[str, _Listing]) -> Iterator[_Listing]:
    """A link is not followed to a folder that holds it, nor to the same place twice under one top-level folder."""
    above_root = frozenset(_identity(os.stat(parent)) for parent in Path(os.path.realpath(root)).parents)
    followed = set()
    pending = [("", False, above_root)]
    while pending:
        prefix, is_link, ancestors = pending.pop()
        path = os.path.join(root, prefix)
        try:
            status = os.stat(path)
            if is_link:
                visit = (prefix.partition("/")[0], _identity(status))
                if _identity(status) in ancestors or visit in followed:
                    log.info("Not following the link %s: it leads to a folder above it, or to one already read.", path)
                    continue
                followed.add(visit)
            stamp = _stamp(status)
            listing = known.get(prefix)
            if listing is None or stamp is None or listing.folder.stamp != stamp:
                listing = _list(path, prefix, stamp)
        except OSError as error:
            if not prefix:
                raise UserError(f"Cannot read the folder {root}: {error.strerror}. Check its permissions.") from None
            log.warning("Leaving out %s: %s.", path, error.strerror)
            continue
        yield listing
        ancestors |= {_identity(status)}
        links = set(listing.folder.links)
        pending += [(f"{prefix}{name}/", name in links, ancestors) for name in reversed(listing.folder.subfolders)]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _stamp(status: os.stat_result) -> list[int] | None:
    times = [status.st_mtime_ns, status.st_ctime_ns]  # copying tools restore the first, but cannot set the second
    settle = _SETTLE_NS if any(moment % 10**9 for moment in times) else _COARSE_SETTLE_NS
    now = time.time_ns()
    return None if any(abs(now - moment) < settle for moment in times) else [*times, status.st_size]


def _list(path: str, prefix: str, stamp: list[int] | None) -> _Listing:
    files, subfolders, links, litter = [], [], [], []
    with os.scandir(path) as entries:
        for entry in entries:
            if is_litter(entry.name):
                litter.append(entry.name)
            elif entry.is_symlink():
                # A dangling link is a bad file if it is named like one. Otherwise it may be a drive not yet mounted.
                if os.path.isdir(entry) or (kind_of(entry.name) == OTHER and not os.path.exists(entry)):
                    links.append(entry.name)
                else:
                    files.append(entry.name)
            elif entry.is_dir():
                subfolders.append(entry.name)
            else:
                (files if entry.is_file() else litter).append(entry.name)
    files.sort()
    folder = IndexedFolder(
        prefix, stamp, sorted(subfolders + links), links, len(files), min(litter, default=""), len(litter)
    )
    kinds, like_masks = np.fromiter(map(kind_in_a_tree, files), np.uint8), np.zeros(len(files), bool)
    is_picture = (kinds == IMAGE) | (kinds == ARRAY)
    like_masks[is_picture] = named_like_masks(list(itertools.compress(files, is_picture)))
    return _Listing(folder, Names.of(prefix + name for name in files), kinds, like_masks)


def _listings(index: FileIndex) -> Iterator[_Listing]:
    start = 0
    for folder in index.folders:
        rows = slice(start, start + folder.file_count)
        yield _Listing(folder, index.names.take(rows), index.kinds[rows], index.like_masks[rows])
        start = rows.stop


def _load(path: Path) -> FileIndex | None:
    try:
        header, arrays = read_archive(path, CACHE, _ARRAYS)
        kinds, like_masks = arrays.pop("kinds"), arrays.pop("like_masks")
        folders = [IndexedFolder(*folder) for folder in header["folders"]]
        index = FileIndex(folders, Names.from_arrays(**arrays), kinds, like_masks)
        return index if sum(folder.file_count for folder in index.folders) == len(index.names) == len(kinds) else None
    except (ValueError, KeyError, TypeError):
        return None


def _save(path: Path, index: FileIndex) -> None:
    arrays = {**index.names.to_arrays(), "kinds": index.kinds, "like_masks": index.like_masks}
    try:
        write_archive(path, CACHE, {"folders": index.folders}, arrays)
    except OSError as error:
        cure = "so the data will be scanned again next time. Choose another place with --cache_dir."
        log.warning("Cannot save the file index in %s (%s), %s", path.parent, error.strerror, cure)
