"""What the data holds: every sample with its class and split, from which sources are cut."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Protocol, Sequence

import numpy as np

from maskwork.datasets.decode.base import BadFile, Picture, Video
from maskwork.datasets.sources.base import Source, fingerprint
from maskwork.datasets.sources.names import Names, natural_order, pictures_among
from maskwork.datasets.sources.tags import Tags


class Store(Protocol):
    """Where the samples' bytes are."""

    root: str  # what names are relative to
    variant: str  # how the pixels differ from the original files'; empty if they do not

    def open(self, row: int, path: str) -> Picture | Video: ...

    def read(self, row: int, path: str) -> bytes:
        """An image's encoded bytes."""


@dataclass
class LooseFiles:
    """Samples that are files of their own, or folders of frames. Decoders load on first use: they import torch."""

    root: str
    video: bool
    variant = ""

    def open(self, row: int, path: str) -> Picture | Video:
        if not self.video:
            from maskwork.datasets.decode.images import open_picture

            return open_picture(path)
        from maskwork.datasets.decode.video import FrameFiles, VideoFile

        return FrameFiles(_frames_in(path)) if os.path.isdir(path) else VideoFile(path)

    def read(self, row: int, path: str) -> bytes:
        from maskwork.datasets.decode.images import read_image_file

        return read_image_file(path)


def _frames_in(folder: str) -> list[str]:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise BadFile(f"Cannot read {folder}: {error.strerror}.") from None
    if not (names := pictures_among(names)[0]):
        raise BadFile(f"Cannot read {folder}: the folder holds no frames.")
    return [os.path.join(folder, name) for name in sorted(names, key=natural_order)]


@dataclass(frozen=True)
class Catalog:
    store: Store
    names: Names
    classes: list[str]  # sorted, over all splits
    labels: np.ndarray  # int32; -1 for none
    splits: np.ndarray  # uint8
    unlabelled: str = ""  # how to get labels, where there are none and the usual advice would not do
    sets: list[tuple[str, ...]] | None = None  # with several labels a sample, the names in each of `classes`

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> str:
        name = self.names[row]
        return os.path.join(self.store.root, name) if name else self.store.root

    def rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def classes_in(self, rows: np.ndarray) -> list[str]:
        labels = np.flatnonzero(np.bincount(self.labels[rows] + 1)[1:]).tolist()
        return sorted({name for label in labels for name in self.names_in(label)})

    def names_in(self, label: int) -> tuple[str, ...]:
        return (self.classes[label],) if self.sets is None else self.sets[label]

    def source(self, rows: np.ndarray, classes: Sequence[str]) -> Source:
        """Those rows, with labels matched by name to `classes`."""
        return _CatalogSource(self, rows, list(classes))


def number_classes(names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The sorted classes, and the position of each name among them. An empty name is no class, and gets -1."""
    classes = sorted(set(names) - {""})
    return classes, _positions(names, classes)


def _positions(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    position = {name: i for i, name in enumerate(classes)}
    return np.fromiter((position.get(name, -1) for name in names), np.int32, len(names))


class _CatalogSource(Source):
    def __init__(self, catalog: Catalog, rows: np.ndarray, classes: list[str]) -> None:
        self._catalog = catalog
        self._rows = rows
        self.classes = classes
        if catalog.sets is None:
            self.labels = np.append(_positions(catalog.classes, classes), -1).astype(np.int64)[catalog.labels[rows]]
            known = self.labels
        else:
            self.labels, self.tags = catalog.labels[rows].astype(np.int64), Tags.of(catalog.sets, classes)
            known = np.stack(self.class_pairs(np.flatnonzero(self.labels >= 0)))
        self.fingerprint = fingerprint(catalog.names.keys[rows], known, classes, catalog.store.variant)

    def name(self, index: int) -> str:
        return self._catalog.path(self._rows[index])

    def open(self, index: int) -> Picture | Video:
        row = self._rows[index]
        return self._catalog.store.open(row, self._catalog.path(row))
