"""What each sample is known again by, whatever its name: its size, a digest of its bytes, and a thumbnail."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from maskwork.config.resolving.limits import usable_cores
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.base import Source, fingerprint
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.index_file import read_archive, write_archive
from maskwork.datasets.sources.links.thumbnails import SIDE, thumbnail
from maskwork.errors import UserError
from maskwork.files import cache_folder
from maskwork.notices import notices_off
from maskwork.upgrade.indexes import CACHE

if TYPE_CHECKING:
    from maskwork.datasets.sources.reading.catalog import Catalog

MOST_SAMPLES = 100_000  # that are all read
_HEAD, _MOST_HASHED = 4096, 2**24  # bytes of a file
_MOST_THREADS = 8


class Prints(NamedTuple):
    """For each row of a listing, with zeros where one is not known."""

    sizes: np.ndarray  # in bytes
    digests: np.ndarray  # of many samples, only those that may have a twin
    thumbnails: np.ndarray  # `[rows, pixels]`; of many samples, none


def sizes_of(listing: Listing, rows: np.ndarray) -> np.ndarray:
    root, names = os.path.join(listing.store.root, ""), listing.names.take(rows)
    paths = (name if name.startswith("/") else root + name for name in names)
    own = rows if listing.kept is None else listing.kept[rows]
    return np.fromiter(map(listing.store.size, own.tolist(), paths), np.int64, len(rows))


def digests_of(listing: Listing, rows: np.ndarray, sizes: np.ndarray, most: int = _MOST_HASHED) -> np.ndarray:
    """64 bits for the bytes of each, or for the `most` first of them and its size."""
    digests = np.zeros(len(rows), np.int64)
    for at in np.flatnonzero(sizes).tolist():
        with contextlib.suppress(BadFile):
            size = int(sizes[at])
            data = listing.store.read(*listing.at(rows[at]), most if size > most else None)[:most]
            digest = int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
            digests[at] = digest ^ size if size > most else digest
    return digests


def thumbnails_of(source: Source) -> np.ndarray:
    found = np.zeros((len(source), SIDE**2), np.uint8)

    def fill(part: np.ndarray) -> None:
        found[part] = [thumbnail(source, index) for index in part.tolist()]

    # Decoders release the interpreter's lock, but only files, which have an identity, are safe to share.
    threads = min(usable_cores(), _MOST_THREADS) if len(source) and source.identity(0) else 1
    parts = [np.arange(first, min(first + 64, len(source))) for first in range(0, len(source), 64)]
    with notices_off(), ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, parts))
    return found


def prints_of(catalog: Catalog, rows: np.ndarray, cache_dir: str | Path | None) -> Prints:
    """Of those rows. They are cached until a file changes; of many samples, until a folder, list or archive does."""
    listing, source = catalog.listing, catalog.source(rows)
    stamps = list(map(source.identity, range(len(rows)))) if len(rows) <= MOST_SAMPLES else [listing.stamp]
    if not any(stamps):
        return _read(catalog, rows)
    key = fingerprint(listing.names.keys, rows, str(stamps))
    path = cache_folder(cache_dir) / f"prints-{fingerprint(os.path.realpath(listing.origin))}.npz"
    with contextlib.suppress(UserError):
        header, arrays = read_archive(path, CACHE, dict(zip(Prints._fields, ("int64", "int64", "uint8"))))
        if header.get("key") == key:
            return Prints(**{**arrays, "thumbnails": arrays["thumbnails"].reshape(-1, SIDE**2)})
    prints = _read(catalog, rows)
    with contextlib.suppress(OSError):  # it then only costs another reading
        write_archive(path, CACHE, {"key": key}, prints._replace(thumbnails=prints.thumbnails.ravel())._asdict())
    return prints


def _read(catalog: Catalog, rows: np.ndarray) -> Prints:
    listing, is_few = catalog.listing, len(rows) <= MOST_SAMPLES
    zeros = functools.partial(np.zeros, len(listing), np.int64)
    prints = Prints(zeros(), zeros(), np.zeros((len(listing) * is_few, SIDE**2), np.uint8))
    prints.sizes[rows] = sizes_of(listing, rows)
    if is_few:
        prints.thumbnails[rows] = thumbnails_of(catalog.source(rows))
    else:  # sizes are compared first, and then first bytes, so few files are read whole
        rows = rows[_repeats(prints.sizes[rows])]
        rows = rows[_repeats(digests_of(listing, rows, prints.sizes[rows], _HEAD))]
    prints.digests[rows] = digests_of(listing, rows, prints.sizes[rows])
    return prints


def _repeats(values: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts[which] > 1) & (values != 0)
