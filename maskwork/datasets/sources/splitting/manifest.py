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
from maskwork.datasets.sources.links.memory import Memory, marks_of
from maskwork.datasets.sources.links.prints import digests_of, sizes_of
from maskwork.datasets.sources.links.thumbnails import SIDE
from maskwork.datasets.sources.names import NAME_ARRAYS, Names
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.splitting.contents import catalog_from, contents_of
from maskwork.datasets.sources.splitting.regions import Regions
from maskwork.datasets.targets.base import Targets
from maskwork.errors import UserError
from maskwork.upgrade.indexes import MANIFEST

TRAINED, HELD_OUT, NOT_USED = range(3)
_HEADER = ("root", "variant", "whole", "listed", "label_columns", "marks", "regions")
_ARRAYS = {"roles": "uint8", "sets": "int64", "sizes": "int64", "digests": "int64", "thumbnails": "uint8"}
_EARLIER = {"earlier": "int64", "earlier_thumbnails": "uint8"}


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
    marks: list[str]  # the groups of the training samples
    regions: dict[str, Any] | None  # the record of the Regions of its only training image
    contents: dict[str, Any]  # splits, groups, columns and labels
    names: Names
    roles: np.ndarray
    sets: np.ndarray  # of linked samples
    sizes: np.ndarray  # empty where they were not looked at
    digests: np.ndarray  # likewise
    thumbnails: np.ndarray  # likewise; those of the training samples, one after another
    earlier: Memory  # of the starting weights

    @classmethod
    def of(cls, catalog: Catalog, roles: np.ndarray, earlier: Memory) -> Manifest:
        listing, links, nothing = catalog.listing, catalog.links, np.zeros(0, np.int64)
        sizes, digests, thumbnails = links.prints if links else (nothing, nothing, Memory().thumbnails)
        if not sizes.any():
            sizes = digests = nothing
        digests, thumbnails = (digests, thumbnails[roles == TRAINED]) if len(thumbnails) else (nothing, thumbnails)
        headings = [column.heading for column in catalog.label_columns if column.origin != "place"]
        header = _root(listing), listing.store.variant, _whole(catalog), catalog.listed, headings
        marks, sets = marks_of(catalog, np.flatnonzero(roles == TRAINED)), links.sets if links else nothing
        described = *header, marks, catalog.regions and catalog.regions.as_record(), contents_of(catalog)
        return cls(*described, listing.names, roles, sets, sizes, digests, thumbnails, earlier)

    @classmethod
    def read(cls, path: Path) -> Manifest:
        contents, arrays = read_archive(path, MANIFEST, {**NAME_ARRAYS, **_ARRAYS, **_EARLIER})
        try:
            names = Names.from_arrays(**{name: arrays.pop(name) for name in NAME_ARRAYS})
            thumbnails = [arrays.pop(name).reshape(-1, SIDE**2) for name in ("thumbnails", "earlier_thumbnails")]
            earlier = Memory(arrays.pop("earlier"), thumbnails[1], contents.pop("earlier_marks"))
            own: dict[str, Any] = {**arrays, **{name: contents.pop(name) for name in _HEADER}}
            return cls(**own, contents=contents, names=names, thumbnails=thumbnails[0], earlier=earlier)
        except (ValueError, KeyError) as error:
            raise UserError(f"{path} is damaged ({error}).") from None

    def write(self, path: Path) -> None:
        own = {name: vars(self)[name] for name in (*_HEADER, *_ARRAYS)}
        own.update(zip(_EARLIER, map(np.ravel, self.earlier[:2])), earlier_marks=self.earlier.marks)
        own["thumbnails"] = self.thumbnails.ravel()
        write_archive(path, MANIFEST, self.contents, self.names.to_arrays(), own)

    def catalog_in(self, listing: Listing, kind: type[Targets]) -> Catalog | None:
        """The run's own, if this is the listing that it was read from."""
        return catalog_from(self.contents, listing, kind) if self.listed == listing.fingerprint() else None

    def sets_for(self, catalog: Catalog) -> np.ndarray | None:
        """The links that the run found, if the catalog has its samples and no others."""
        return self.sets if len(self.sets) and np.array_equal(self.names.keys, catalog.listing.names.keys) else None

    def regions_of(self, catalog: Catalog, rows: np.ndarray) -> Regions | None:
        """If those rows are just the image that the run cut into regions: by its bytes or, without any, its name."""
        if not self.regions or len(rows) != 1:
            return None
        listing, is_own = catalog.listing, self.roles == TRAINED
        if len(self.digests):
            is_same = digests_of(listing, rows, sizes_of(listing, rows))[0] in self.digests[is_own]
        else:
            is_same = listing.names.keys[rows[0]] in self.names.keys[is_own] and self.whole == _whole(catalog)
        return Regions.from_record(self.regions) if is_same else None

    def roles_by_name(self, catalog: Catalog, rows: np.ndarray) -> np.ndarray | None:
        """None unless the run has all of them."""
        if np.array_equal(self.names.keys, catalog.listing.names.keys):
            return self.roles[rows]
        roles = list(map(dict(zip(self.names, self.roles.tolist())).get, catalog.listing.names.take(rows)))
        return None if None in roles else np.array(roles, np.uint8)

    def identity(self, role: int) -> str:
        """Changes with the bytes of those samples, as far as they are known."""
        return fingerprint(*(values[self.roles == role] for values in (self.sizes, self.digests) if len(values)))

    def memory(self) -> Memory:
        """Of all that the model was fitted on."""
        digests = self.digests[self.roles == TRAINED] if len(self.digests) else self.digests
        return self.earlier.plus(Memory(digests, self.thumbnails, self.marks))

    def seen_in(self, catalog: Catalog, trained: np.ndarray) -> np.ndarray:
        """The rows of a linked catalog that are linked to that. A name that was `trained` on, but is now another
        sample's, shows that this data numbers its files afresh, and then paths say nothing.
        """
        own = np.isin(catalog.listing.names.keys, self.names.keys[self.roles == TRAINED])
        return self.memory().seen_in(catalog, trained, by_paths=not (own & ~trained).any())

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
                is_alike = np.isin(sizes, self.sizes) | bool(len(self.earlier.digests))
                rest, digests = rest[is_alike], digests_of(listing, rows[rest[is_alike]], sizes[is_alike])
                for role, own in ((HELD_OUT, self.digests[self.roles == HELD_OUT]), (TRAINED, self.memory().digests)):
                    roles[rest[np.isin(digests, own) & (digests != 0)]] = role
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
