"""Listing images with what is drawn on them, from an annotation file or from all those in a folder."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np

from maskwork.datasets.sources.containers.annotations import run_lengths, yolo
from maskwork.datasets.sources.containers.annotations.coco import is_coco, read_coco, without_other_tasks
from maskwork.datasets.sources.containers.annotations.drawings import Drawings
from maskwork.datasets.sources.containers.annotations.files import Files, is_within
from maskwork.datasets.sources.containers.annotations.labelme import LabelMeFiles, WithEmbedded, is_json, is_labelme
from maskwork.datasets.sources.containers.annotations.shapes import Entry, check_outlines, reading
from maskwork.datasets.sources.containers.listing import Books, Listing, places_of
from maskwork.datasets.sources.containers.loose_files import LooseFiles
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.trees import OTHER_KINDS
from maskwork.datasets.sources.names import Names
from maskwork.datasets.sources.split_names import TRAIN, UNUSED
from maskwork.datasets.targets.columns import Column
from maskwork.errors import UserError
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_KEYS = ('"shapes"', '"annotations"', '"images"')  # a JSON file without these is not even parsed


def list_annotated(path: Path, how: Reading) -> Listing | None:
    """The images that an annotation file names, or the annotations in a folder that has no images."""
    file = os.path.abspath(path)
    files = Files(file if path.is_dir() else os.path.dirname(file), how)
    if path.is_dir():
        entries = _in_json(filter(is_json, files.under(file)), [], files)
    elif is_json(file):
        entries = (entry._replace(split=None) for entry in _in_json([file], [], files))
    else:
        entries = yolo.read_data_yaml(file, files)
    if not (found := _by_image(entries, how)):
        return None
    nothing = Listing.flat(str(path), LooseFiles(files.root, False), Names.of([]))
    return _with_entries(replace(nothing, books=Books("image", 0)), found, files)


def with_annotations(listing: Listing, how: Reading) -> Listing | None:
    """The listing of a folder, a zip file or a list, with the annotations that it holds. None if there are none."""
    if listing.drawings:
        return listing
    if listing.lines is not None:
        return _with_run_lengths(listing, how)
    if not (files := Files.around(listing, how)):
        return None
    images = _paths_in(listing)
    entries = [*_in_json(filter(is_json, files.under(files.root)), images, files), *run_lengths.read_tables(files)]
    drawn = {entry.image for entry in entries if entry.drawing}
    entries += (one for one in yolo.read_yolo(images, files) if one.file or one.image not in drawn)
    found = _by_image(entries, how)
    return _with_entries(listing, found, files) if any(entry.drawing for entry in found.values()) else None


def _paths_in(listing: Listing) -> list[str]:
    root = os.path.abspath(listing.store.root)
    return [os.path.normpath(os.path.join(root, name)) for name in listing.names]


def _in_json(paths: Iterable[str], images: Sequence[str], files: Files) -> Iterator[Entry]:
    labelme = LabelMeFiles(files, images)
    for path in without_other_tasks(list(paths)):
        try:
            record = _parsed(files.text(path))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}. Export it again, or remove it.") from None
        if isinstance(record, dict) and is_coco(record):
            yield from read_coco(record, path, files)
        elif isinstance(record, dict) and is_labelme(record):
            yield labelme.read(record, path)


def _parsed(text: str) -> object:
    return json.loads(text) if any(key in text for key in _KEYS) else None


def _by_image(entries: Iterable[Entry], how: Reading) -> dict[str, Entry]:
    """An image may be in two files if they agree, as those of one split and of all do."""
    found: dict[str, Entry] = {}
    lost = []
    for entry in entries:
        if entry.drawing:
            with reading(entry.where):
                check_outlines(entry.drawing)
        if not entry.is_found:
            lost.append(entry)
        elif (first := found.setdefault(entry.image, entry)) is not entry:
            if first.drawing and entry.drawing and first.drawing != entry.drawing:
                raise UserError(
                    f"{entry.image} has different annotations in {first.where} and in {entry.where}. Remove one, or "
                    "give the right COCO file or data.yaml as --data_path."
                )
            split = max((one.split for one in (first, entry) if one.split is not None), default=None)
            found[entry.image] = (first if first.drawing else entry)._replace(split=split)
    if lost and not (found and how.layout.missing_masks == "skip"):
        raise UserError(
            f"{lost[0].where}: the image {lost[0].image} is not there ({len(lost):,} missing in all). Add the images, "
            f"or give their folder as --image_root{', or --missing_masks skip to leave them out' * bool(found)}."
        )
    if lost:
        log.warning(
            "Leaving out the annotations of %s, such as %s.", pluralise(len(lost), "missing image"), lost[0].image
        )
    return found


def _with_run_lengths(listing: Listing, how: Reading) -> Listing | None:
    """An image's first row stands for it."""
    if not (columns := run_lengths.columns_of_runs(listing, how.layout.mask_column)):
        return None
    found = _by_image(run_lengths.read_rows(listing, columns), how)
    entries = [found.pop(path, None) for path in _paths_in(listing)]
    listing = replace(listing, columns=[column for column in listing.columns if column not in columns])
    listing = listing.without(np.array([not entry for entry in entries]), "with a further object, or a missing image")
    return replace(listing, drawings=Drawings(list(filter(None, entries)), how.layout.fill_boxes))


def _with_entries(listing: Listing, found: dict[str, Entry], files: Files) -> Listing:
    """Images that the listing lacks are added: those that lie elsewhere, or inside their LabelMe file."""
    own = _paths_in(listing)
    paths = list(dict.fromkeys([*own, *found]))
    entries, added = list(map(found.get, paths)), len(paths) - len(own)
    books = _with_files_read(listing.books, {entry.file for entry in found.values()} - {""}, files.root)
    listing = replace(listing, books=books._replace(found=books.found + added))
    if added:
        root = os.path.commonpath([*map(os.path.dirname, paths), *[files.root] * bool(own)])
        names = Names.of(os.path.relpath(path, root) for path in paths)
        columns = [Column.join([column, added]) for column in listing.columns]
        # Among others, an image from elsewhere counts as lying where its annotations do.
        inside = (path if is_within(path, files.root) else found[path].file for path in paths)
        places, place_of = places_of((os.path.relpath(path, files.root) for path in inside) if own else names)
        listing = Listing(listing.origin, WithEmbedded(root, False), names, listing.books, places, place_of, columns)
    stated = {entry.split for entry in found.values()} - {None}
    if files.how.layout.find_splits and (len(stated) > 1 or TRAIN in stated):
        able = ((entry and entry.split, files.split_of(path)) for path, entry in zip(paths, entries))
        otherwise = UNUSED if TRAIN in stated else TRAIN
        splits = [next((split for split in two if split is not None), otherwise) for two in able]
        listing = replace(listing, splits=np.array(splits, np.uint8))
    return replace(listing, drawings=Drawings(entries, files.how.layout.fill_boxes))


def _with_files_read(books: Books, read: set[str], root: str) -> Books:
    """They were counted as of other kinds."""
    inside = sorted(os.path.relpath(path, root) for path in read if is_within(path, root))
    others = dict(books.others)
    count = others.pop(OTHER_KINDS, (0, ""))[0]
    moved = min(count, len(inside))
    books = books._replace(others=others).with_others("with annotations", moved, "".join(inside[:1]))
    return books.with_others(OTHER_KINDS, count - moved)
