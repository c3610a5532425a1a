"""The files around some annotations, on disk or in zip files, and which of them an annotation means."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import re
import unicodedata
from pathlib import Path
from typing import Callable, Iterator, Sequence

from maskwork.datasets.sources.containers.archives.members import ArchivedFiles
from maskwork.datasets.sources.containers.archives.reader import reader_of
from maskwork.datasets.sources.containers.archives.zips import zip_members
from maskwork.datasets.sources.containers.folders import without_own_output
from maskwork.datasets.sources.containers.index import index_files
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES
from maskwork.datasets.sources.containers.loose_files import LooseFiles, existing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.sources.names import ARRAY, IMAGE, LITTER, OWN_OUTPUT, ZIP, is_litter, kind_of, kinds_of_paths
from maskwork.datasets.sources.split_names import named_split
from maskwork.errors import UserError
from maskwork.files import decode_text, read_text


class Files:
    """Every path is absolute. A member of a zip file lies below that file."""

    def __init__(self, root: str | Path, how: Reading, zips: Sequence[str] = ()) -> None:
        self.root, self.how = os.path.abspath(root), how
        self._members: dict[str, Callable[[int], bytes]] = {}
        for path in map(Path, zips):
            members = zip_members(path)
            read, kinds = reader_of(members, path), kinds_of_paths(members.names)
            for at in (at for at, kind in enumerate(kinds) if kind != LITTER):
                self._members[os.path.abspath(f"{path}/{members.names[at]}")] = functools.partial(read, at)
        self._trees = {self.root: sorted(self._members)} if zips else {}
        self._by_ending = functools.lru_cache(8)(self._index_endings)

    @classmethod
    def around(cls, listing: Listing, how: Reading) -> Files | None:
        """None unless it is the listing of a folder or of zip files."""
        store = listing.store
        if isinstance(store, ArchivedFiles):
            return cls(store.root, how, store.files) if all(kind_of(one) == ZIP for one in store.files) else None
        return cls(store.root, how) if isinstance(store, LooseFiles) and os.path.isdir(store.root) else None

    @property
    def are_zipped(self) -> bool:
        return bool(self._members)

    def exists(self, path: str) -> bool:
        return path in self._members if self._members else os.path.isfile(path)

    def text(self, path: str) -> str:
        if path in self._members:
            return decode_text(self._members[path](MAX_BYTES), path)
        return read_text(Path(path), MAX_BYTES)

    def under(self, folder: str) -> list[str]:
        """At any depth, without what maskwork wrote."""
        if (top := next((top for top in self._trees if is_within(folder, top)), folder)) not in self._trees:
            if self._members or not os.path.isdir(top):
                return []
            index = without_own_output(Path(top), index_files(Path(top), self.how.cache_dir))
            self._trees[top] = sorted(os.path.join(top, name) for name in index.names.take(index.kinds != OWN_OUTPUT))
        paths = self._trees[top]
        return paths[bisect.bisect(paths, f"{folder}/") : bisect.bisect_left(paths, f"{folder}0")]  # 0 follows /

    def directly_in(self, folder: str) -> list[str]:
        if self._members or not os.access(folder, os.R_OK):
            return [path for path in self.under(folder) if os.path.dirname(path) == folder]
        return sorted(entry.path for entry in os.scandir(folder) if entry.is_file() and not is_litter(entry.name))

    def split_of(self, path: str) -> int | None:
        """That of the first folder on the way from the root that names one."""
        named = map(named_split, os.path.relpath(path, self.root).split("/")[:-1])
        return next((one.split for one in named if one and one.is_plain), None)

    def images_named(self, names: Sequence[str], file: str) -> list[str | None]:
        """What the annotation `file` means by each. Tools write paths from any folder, and of other machines.

        Where a stated folder leads to none of its images, they are matched by the ends of their paths, in the nearest
        folder that has any.
        """
        names, given = [name.replace("\\", "/") for name in names], self.how.layout.image_root
        start = os.path.abspath(existing(given)) if given else os.path.dirname(file)
        found: dict[str, str] = {}
        for name in names:
            spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
            paths = (os.path.abspath(os.path.join(start, spelling)) for spelling in spellings)
            if path := next(filter(self.exists, paths), None):
                found[name] = path
        right = set(map(os.path.dirname, found))
        rest = [name for name in dict.fromkeys(names) if os.path.dirname(name) not in right]
        for folder in () if not rest else [start] if given else self._folders_around(file):
            found.update(self._ending_like(rest, folder, file))
            if found:
                break
        return list(map(found.get, names))

    def _folders_around(self, file: str) -> Iterator[str]:
        """Up to the root or, where that only holds the annotations, to the folder above it."""
        top = os.path.dirname(self.root) if has_mask_word(os.path.basename(self.root)) else self.root
        return (folder for folder in map(str, Path(file).parents) if is_within(folder, top))

    def _index_endings(self, folder: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in filter(is_image, self.under(folder)):
            for ending in endings_of(unicodedata.normalize("NFC", path[len(folder) :])):
                found.setdefault(ending, []).append(path)
        return found

    def _ending_like(self, names: Sequence[str], folder: str, file: str) -> Iterator[tuple[str, str]]:
        """Of several, it is the one whose folders are not those of masks, and are called most like the file's.

        No namesake stands in for a missing image: the names of one stated folder match by equally many parts, and a
        folder that is the worse for one of them is so for all.
        """
        index, split = self._by_ending(folder), self.split_of(file)
        own = _words(os.path.splitext(file[len(folder) :])[0])

        @functools.lru_cache(None)
        def rank(place: str) -> tuple[bool, int]:
            return not has_mask_word(place[len(folder) :]), len(own & _words(place[len(folder) :]))

        for _, group in itertools.groupby(sorted(names, key=os.path.dirname), os.path.dirname):
            endings = {name: endings_of(unicodedata.normalize("NFC", name)) for name in group}
            matched = next((some for some in zip(*endings.values()) if any(map(index.get, some))), ())
            able = [[one for one in index.get(end, ()) if self._may_be_in(split, one)] for end in matched]
            worse: set[str] = set()
            for places in ([*map(os.path.dirname, paths)] for paths in able if len(paths) > 1):
                best = max(map(rank, places))
                worse.update(place for place in places if rank(place) < best)
            for name, paths in zip(endings, able):
                if len(paths := [path for path in paths if os.path.dirname(path) not in worse]) > 1:
                    raise UserError(
                        f"{file} names {name}, which could be {paths[0]} or {paths[1]}. Give that file as --data_path, "
                        "and the folder of its images as --image_root."
                    )
                yield from ((name, path) for path in paths)

    def _may_be_in(self, split: int | None, image: str) -> bool:
        return split is None or self.split_of(image) in (None, split)


def _words(text: str) -> set[str | int]:
    words = re.findall(r"\d+|[^\W\d_]+", text.lower())
    return {named.split if (named := named_split(word)) else word for word in words}


def endings_of(path: str) -> list[str]:
    """From the whole path to its last part."""
    parts = path.strip("/").split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def is_image(path: str) -> bool:
    return kind_of(path) in (IMAGE, ARRAY)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(os.path.join(folder, ""))
