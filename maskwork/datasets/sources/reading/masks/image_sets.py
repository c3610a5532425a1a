"""Pascal VOC's splits: lists of names under `ImageSets`, which lies beside the folder of the images."""

from __future__ import annotations

import functools
import logging
import os
import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Callable

import numpy as np

from maskwork.datasets.sources.containers.archives.reader import reader_of
from maskwork.datasets.sources.containers.archives.tars import tar_members
from maskwork.datasets.sources.containers.archives.zips import zip_members
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.names import TAR, ZIP, kind_of
from maskwork.datasets.sources.split_names import TEST, TRAIN, UNUSED, VALIDATION, named_split
from maskwork.errors import UserError
from maskwork.files import decode_text, read_text

log = logging.getLogger(__name__)

_FOLDERS = ("ImageSets/Segmentation", "ImageSets", "ImageSets/Main")  # the first that has lists counts
_ORDER = (TRAIN, TEST, VALIDATION)  # the last list that names an image counts, since `trainval` has those of `val`


def with_listed_splits(images: Listing, how: Reading) -> Listing:
    has_own = images.lines is not None or images.splits is not None or how.layout.split_column
    if has_own or how.as_written or not how.layout.find_splits:
        return images
    root, lists_in = os.path.abspath(images.store.root), _reader(images)
    listed = functools.lru_cache(None)(lambda top: _splits_under(top, lists_in))

    @functools.lru_cache(None)
    def top_of(folder: str) -> str | None:
        top = os.path.dirname(folder)
        return top if listed(top) else top_of(top) if len(folder) > len(root) else None

    paths = [os.path.join(root, name) for name in images.names]
    tops = [top_of(os.path.dirname(path)) for path in paths]
    if not (example := next(filter(None, tops), None)):
        return images
    others = {top: UNUSED if TRAIN in listed(top).values() else TRAIN for top in set(tops) if top}
    splits = np.full(len(images), -1)
    for row, (path, top) in enumerate(zip(paths, tops)):
        if top:
            name = _plain(path[len(top) :].lstrip("/").partition("/")[2])
            splits[row] = listed(top).get(name, listed(top).get(posixpath.basename(name), -1))
    if splits.max() < 0:
        raise UserError(
            f"The lists under {example}/ImageSets name none of the images, such as {images.path(0)}. Correct them, or "
            "give --no_find_splits."
        )
    log.info("Splits: the lists under %s/ImageSets. --no_find_splits turns that off.", example)
    rest = [others[top] if top else UNUSED for top in tops]
    return replace(images, splits=np.where(splits < 0, rest, splits).astype(np.uint8))


def _plain(name: str) -> str:
    return name.rpartition(".")[0] if kind_of(name) else name


def _splits_under(top: str, lists_in: Callable[[str], dict[str, Callable[[], str]]]) -> dict[str, int]:
    """A line is an image's name, or its path, which that of its mask may follow."""
    splits: dict[str, int] = {}
    for folder in _FOLDERS:
        lists = [(named_split(Path(name).stem), read) for name, read in lists_in(f"{top}/{folder}").items()]
        for split in _ORDER:
            texts = [read() for named, read in lists if named and named.is_plain and named.split == split]
            for line in filter(None, map(str.strip, "\n".join(texts).replace("\\", "/").split("\n"))):
                first = line.split()[0]
                name = first if kind_of(first) else line
                splits[_plain(name.rpartition("JPEGImages/")[2])] = split
        if splits:
            break
    return splits


def _reader(images: Listing) -> Callable[[str], dict[str, Callable[[], str]]]:
    """Gives a folder's text files by name. An archive is listed again only if it has VOC's folder of images."""
    root = Path(os.path.abspath(images.store.root))
    if root.is_dir():
        return lambda folder: {p.name: functools.partial(read_text, p, MAX_BYTES) for p in Path(folder).glob("*.txt")}
    texts: dict[str, dict[str, Callable[[], str]]] = {}
    if kind_of(root.name) in (TAR, ZIP) and any("JPEGImages" in place for place in images.places):
        members = tar_members(root, None) if kind_of(root.name) == TAR else zip_members(root)
        read = reader_of(members, root)

        def text(member: int) -> str:
            return decode_text(read(member, MAX_BYTES), members.names[member])

        for member, path in enumerate(root / name for name in members.names):
            if path.suffix == ".txt":
                texts.setdefault(str(path.parent), {})[path.name] = functools.partial(text, member)
    return lambda folder: texts.get(folder, {})
