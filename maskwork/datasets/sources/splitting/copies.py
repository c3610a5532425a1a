"""Finding the same file on both sides of a split. Sizes are compared first, and then first bytes, so few are read."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.index_file import read_archive, write_archive
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.upgrade.indexes import CACHE

_HEAD = 4096
_CACHED_FROM = 20_000  # samples. Fewer are looked at afresh, so that a file edited in place is noticed


class Copies(NamedTuple):
    """For each row of a listing."""

    sizes: np.ndarray  # in bytes; 0 where that is not known
    firsts: np.ndarray  # the first row with the same path or bytes, if one such is trained on and one is not


def sizes_of(listing: Listing, rows: np.ndarray) -> np.ndarray:
    root, names = os.path.join(listing.store.root, ""), listing.names.take(rows)
    paths = (name if name.startswith("/") else root + name for name in names)
    own = rows if listing.kept is None else listing.kept[rows]
    return np.fromiter(map(listing.store.size, own.tolist(), paths), np.int64, len(rows))


def digests_of(listing: Listing, rows: np.ndarray, most: int | None = None) -> np.ndarray:
    """64 bits for the bytes of each, or for the `most` first of them. 0 for a file that cannot be read."""
    digests = np.zeros(len(rows), np.int64)
    for at, row in enumerate(rows.tolist()):
        with contextlib.suppress(BadFile):
            data = listing.store.read(*listing.at(row), most)[:most]
            digests[at] = int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
    return digests


def find_copies(listing: Listing, train: np.ndarray, others: np.ndarray, cache_dir: str | Path | None) -> Copies:
    if len(listing) < _CACHED_FROM:
        return _find(listing, train, others)
    key = fingerprint(listing.names.keys, train.astype(np.int32), others.astype(np.int32), listing.stamp)
    path = cache_folder(cache_dir) / f"copies-{fingerprint(os.path.realpath(listing.origin))}.npz"
    with contextlib.suppress(UserError):
        header, arrays = read_archive(path, CACHE, dict.fromkeys(Copies._fields, "int64"))
        if header.get("key") == key:
            return Copies(**arrays)
    copies = _find(listing, train, others)
    with contextlib.suppress(OSError):  # it then only costs another search
        write_archive(path, CACHE, {"key": key}, copies._asdict())
    return copies


def _find(listing: Listing, train: np.ndarray, others: np.ndarray) -> Copies:
    rows = np.sort(np.concatenate([train, others]))
    sizes, firsts, is_train = np.zeros(len(listing), np.int64), np.arange(len(listing)), np.zeros(len(listing), bool)
    sizes[rows], is_train[train] = sizes_of(listing, rows), True

    def on_both_sides(rows: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_shared = np.isin(marks, np.intersect1d(marks[is_train[rows]], marks[~is_train[rows]])) & (marks != 0)
        return rows[is_shared], marks[is_shared]

    alike, marks = on_both_sides(rows, sizes[rows])
    for most in (_HEAD, None):
        digests = digests_of(listing, alike, most)
        alike, marks = on_both_sides(alike, (digests ^ marks) * (digests != 0) if most else digests)
    _, first, which = np.unique(marks, return_index=True, return_inverse=True)
    firsts[alike] = alike[first][which]
    if listing.lines is not None:  # which may repeat what has no bytes to compare, as a folder of frames has not
        paths: dict[str, int] = {}
        for row in on_both_sides(rows, listing.names.keys[rows].astype(np.int64) + 1)[0].tolist():
            firsts[row] = firsts[paths.setdefault(listing.names[row], row)]
    return Copies(sizes, firsts)
