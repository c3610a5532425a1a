"""The manifest: what a run read, and what it did with each sample. Later commands ask this, and do not guess again."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.index_file import read_archive, write_archive
from maskwork.datasets.sources.names import NAME_ARRAYS, Names
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.splitting.contents import catalog_from, contents_of
from maskwork.datasets.sources.splitting.copies import digests_of, sizes_of
from maskwork.datasets.targets.base import Targets
from maskwork.errors import UserError
from maskwork.upgrade.indexes import MANIFEST

TRAINED, HELD_OUT, NOT_USED = range(3)
_HEADER = ("root", "variant", "whole", "listed", "label_columns", "trained_groups")
_ARRAYS = {"roles": "uint8", "sizes": "int64", "digests": "int64", "earlier": "int64"}
_MOST_HASHED_FILES, _MOST_HASHED_BYTES = 100_000, 2**30


class Roles(NamedTuple):
    """For each of some rows of any data."""

    trained: np.ndarray
    held_out: np.ndarray
    are_known: bool  # not where no name is known, and there are no bytes to compare, as in a Dataset or a resized pack


@dataclass(frozen=True)
class Manifest:
    """A sample is known again by its path, or else by its bytes. In large data, its name and size stand for those."""

    root: str  # what the names are relative to; empty for a Dataset
    variant: str
    whole: str  # the fingerprint of all samples and their labels
    listed: str  # as in the catalog
    label_columns: list[str]  # their headings
    trained_groups: list[str]
    contents: dict[str, Any]  # splits, groups, columns and labels
    names: Names
    roles: np.ndarray
    sizes: np.ndarray  # empty where they were not looked at
    digests: np.ndarray  # likewise
    earlier: np.ndarray  # the digests of what the starting weights were trained on

    @classmethod
    def of(cls, catalog: Catalog, roles: np.ndarray, sizes: np.ndarray | None) -> Manifest:
        listing, rows, nothing = catalog.listing, np.flatnonzero(roles != NOT_USED), np.zeros(0, np.int64)
        sizes, digests = nothing if sizes is None or not sizes.any() else sizes, nothing
        if len(sizes) and len(rows) <= _MOST_HASHED_FILES and sizes[rows].sum() <= _MOST_HASHED_BYTES:
            digests, rows = np.zeros(len(roles), np.int64), rows[sizes[rows] > 0]
            digests[rows] = digests_of(listing, rows)
        groups = catalog.groups.take(np.flatnonzero(roles == TRAINED)).values if catalog.groups else []
        headings = [column.heading for column in catalog.label_columns if column.origin != "place"]
        header = _root(listing), listing.store.variant, _whole(catalog), catalog.listed, headings, groups
        return cls(*header, contents_of(catalog), listing.names, roles, sizes, digests, nothing)

    @classmethod
    def read(cls, path: Path) -> Manifest:
        contents, arrays = read_archive(path, MANIFEST, {**NAME_ARRAYS, **_ARRAYS})
        try:
            names = Names.from_arrays(**{name: arrays.pop(name) for name in NAME_ARRAYS})
            own: dict[str, Any] = {**arrays, **{name: contents.pop(name) for name in _HEADER}}
            return cls(**own, contents=contents, names=names)
        except (ValueError, KeyError) as error:
            raise UserError(f"{path} is damaged ({error}).") from None

    def write(self, path: Path) -> None:
        own = {name: vars(self)[name] for name in (*_HEADER, *_ARRAYS)}
        write_archive(path, MANIFEST, self.contents, self.names.to_arrays(), own)

    def catalog_in(self, listing: Listing, kind: type[Targets]) -> Catalog | None:
        """The run's own, if this is the listing that it was read from."""
        return catalog_from(self.contents, listing, kind) if self.listed == listing.fingerprint() else None

    def has_samples_of(self, catalog: Catalog) -> bool:
        """And no others, in the same order."""
        return np.array_equal(self.names.keys, catalog.listing.names.keys)

    def identity(self, role: int) -> str:
        """Changes with the bytes of those samples, as far as they are known."""
        return fingerprint(*(values[self.roles == role] for values in (self.sizes, self.digests) if len(values)))

    def trained_digests(self) -> np.ndarray:
        return np.union1d(self.earlier, self.digests[self.roles == TRAINED] if len(self.digests) else self.earlier)

    def roles_in(self, catalog: Catalog, rows: np.ndarray) -> Roles:
        listing, roles = catalog.listing, np.full(len(rows), NOT_USED, np.uint8)
        order = np.argsort(-self.roles.astype(int), kind="stable")  # so that a path which was trained on counts so
        names, known = self.names.take(order), self.roles[order].tolist()
        if self.root or _root(listing):
            by_path = dict(zip(names.real_paths(self.root), known))
            roles[:] = [by_path.get(path, NOT_USED) for path in listing.names.take(rows).real_paths(_root(listing))]
        # A path that was held out may have been given to a file that was trained on, as when files are renumbered.
        rest = np.flatnonzero(roles != TRAINED if len(self.digests) else roles == NOT_USED)
        sizes = sizes_of(listing, rows[rest])
        by_bytes = len(self.sizes) > 0 and bool(sizes.any()) and self.variant == listing.store.variant
        if by_bytes:
            if len(self.digests):
                rest = rest[np.isin(sizes, self.sizes) | bool(len(self.earlier))]
                digests = digests_of(listing, rows[rest])
                is_held = np.isin(digests, self.digests[self.roles == HELD_OUT]) & (digests != 0)
                held_names = set(self.names.take(self.roles == HELD_OUT))  # a copy with another label was held out too
                stays = [at for at in rest[is_held] if roles[at] == HELD_OUT or listing.names[rows[at]] in held_names]
                roles[rest[is_held]] = HELD_OUT
                roles[rest[np.isin(digests, self.trained_digests()) & (digests != 0)]] = TRAINED
                roles[stays] = HELD_OUT
            else:
                by_size = dict(zip(zip(map(os.path.basename, names), self.sizes[order].tolist()), known))
                found = zip(map(os.path.basename, listing.names.take(rows[rest])), sizes.tolist())
                roles[rest] = [by_size.get(file, NOT_USED) for file in found]
        elif self.variant != listing.store.variant or self.whole == _whole(catalog):
            by_name = dict(zip(names, known))
            rest = np.flatnonzero(roles == NOT_USED)
            roles[rest] = [by_name.get(name, NOT_USED) for name in listing.names.take(rows[rest])]
        return Roles(roles == TRAINED, roles == HELD_OUT, by_bytes or bool((roles != NOT_USED).any()))


def _root(listing: Listing) -> str:
    return listing.store.root and os.path.abspath(listing.store.root)


def _whole(catalog: Catalog) -> str:
    return fingerprint(catalog.listing.names.keys, catalog.targets.identity())
