"""Telling what maskwork wrote from the data around it.

A run, a folder of predicted masks, a pack and a cache each have a file that marks them. Only the files that belong to
that mark are left out, so data that shares their folder is kept.
"""

from __future__ import annotations

import contextlib
import csv
import os
import posixpath
import re
from typing import Callable, Iterator

import numpy as np

from maskwork.datasets.sources.containers.trees import Tree
from maskwork.datasets.sources.names import (
    HEAT_MAP,
    IMAGE,
    LABEL_TABLE,
    LIST,
    OTHER,
    OWN_OUTPUT,
    Names,
    predicted_mask_name,
)
from maskwork.errors import UserError

_RUN = re.compile(
    r"config\.yaml|(summary|validation)\.json|(metrics|evaluations)\.jsonl|samples\.npz|review\.csv|report\.html"
    r"|(model|best|checkpoints/step-\d+)\.safetensors|pictures/(mistake|best|pair)-[-\d]+\.jpg"
)
_PACK = re.compile(r"maskwork-pack\..*|(train|validation|other)-\d{6}\.tar")
_CACHE = re.compile(r"(index|members|copies|masks)-[0-9a-f]{16,}\.\w+|features/\w+/[0-9a-f]+|(adapted|executables)/.*")
AREAS = "areas.csv"
# A mark's name, how its content begins, and the names that belong to it.
_MARKS = [
    (r"config\.yaml", rb"format_version: \d+\ntask: ", _RUN),
    (r"config\.yaml", rb"format_version: \d+\ntask: fit\n", re.compile(r"folds\.csv")),
    (r"review\.csv", rb'"path","label","reason",', _RUN),
    (r"validation\.json", rb'\{"format_version": ', _RUN),
    (r"maskwork-pack\.(npz|unfinished/plan\.npz)", b"", _PACK),
    (r"(index|members)-[0-9a-f]{32}\.npz", b"", _CACHE),
    (re.escape(AREAS), rb'"path","pixels of ', None),
]
_ENDINGS = (b"config.yaml", b"review.csv", b"validation.json", b".npz", AREAS.encode())
_PREDICTIONS = re.compile(rb'"path","(label","(probability|score|reason)"|pixels of |.*"\r\n"/.*",[-\d"])')
_GLANCED_AT = 32  # lists, of which there may be one for each image
_HEAD, _MEMBER, _MOST_AREAS = 2**12, 2**22, 2**30  # bytes


def with_own_output(tree: Tree) -> np.ndarray:
    """The tree's kinds, with OWN_OUTPUT for what maskwork wrote. A folder that is only such output was asked for."""
    names, is_own = tree.names, np.zeros(len(tree.names), bool)
    owners: dict[str, list[Callable[[str], object]]] = {}
    for folder, owns in _marked_folders(tree):
        owners.setdefault(folder, []).append(owns)
    folders = tuple(owners)
    for row, name in enumerate(names) if owners else ():
        if name.startswith(folders):
            cuts = (0, *(slash.end() for slash in re.finditer("/", name)))
            is_own[row] = any(owns(name[cut:]) for cut in cuts for owns in owners.get(name[:cut], ()))
    is_own[_ending_in(HEAT_MAP.encode(), names, np.flatnonzero(tree.kinds == IMAGE))] = True
    if "" in owners and np.isin(tree.kinds[~is_own], (OTHER, LIST, LABEL_TABLE)).all():
        return tree.kinds
    for row in np.flatnonzero((tree.kinds == LIST) & ~is_own)[:_GLANCED_AT].tolist():
        is_own[row] = bool(_PREDICTIONS.match(_head(tree, row)))
    return np.where(is_own, np.uint8(OWN_OUTPUT), tree.kinds)


def _marked_folders(tree: Tree) -> Iterator[tuple[str, Callable[[str], object]]]:
    """Each one's prefix, and a test of the names below it."""
    able = np.flatnonzero(np.isin(tree.kinds, (OTHER, LIST)))
    for row in (row for ending in _ENDINGS for row in _ending_in(ending, tree.names, able).tolist()):
        for name, start, owned in _MARKS:
            if (mark := re.fullmatch(f"(|.*/){name}", tree.names[row])) and re.match(start, _head(tree, row)):
                yield mark[1], owned.fullmatch if owned else _predicted_masks(tree, row, mark[1]).__contains__


def _ending_in(ending: bytes, names: Names, rows: np.ndarray) -> np.ndarray:
    rows = rows[names.lengths[rows] >= len(ending)]
    for back, byte in enumerate(reversed(ending), 1):
        rows = rows[names.text[names.starts[rows] + names.lengths[rows] - back] == byte]
    return rows


def _head(tree: Tree, row: int, most: int = _HEAD) -> bytes:
    """Empty if it cannot be read. An archive gives no part of a member, only the whole."""
    with contextlib.suppress(OSError, UserError):
        return tree.read(row, most if os.path.isdir(tree.origin) else max(most, _MEMBER)).lstrip(b"\xef\xbb\xbf")
    return b""


def _predicted_masks(tree: Tree, row: int, folder: str) -> set[str]:
    """`predict` names each after an image of its table: alone or, if two would be alike, with that image's folders."""
    lines = _head(tree, row, _MOST_AREAS).decode(errors="replace").splitlines()
    images: list[str] = []
    with contextlib.suppress(csv.Error):
        images += (os.path.abspath(cells[0]) for cells in csv.reader(lines[1:]) if cells)
    base = os.path.commonpath([*map(posixpath.dirname, images)] or ["/"]).rstrip("/")
    here = posixpath.basename(os.path.abspath(os.path.join(tree.origin, folder)))
    flat_names = {predicted_mask_name(posixpath.basename(image)).casefold() for image in images}
    are_flat = len(flat_names) == len(set(images))
    masks = {AREAS}
    for image in images:
        name = posixpath.basename(image) if are_flat else image[len(base) + 1 :]
        own = {predicted_mask_name(name), name + posixpath.splitext(predicted_mask_name(name))[1]}
        masks |= {mask for mask in own if not image.endswith(f"/{here}/{mask}")}  # the table may lie among its images
    return masks
