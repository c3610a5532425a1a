"""What every source of samples offers: an index leads to a label, and to a picture or a video."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple, Sequence

import numpy as np

from maskwork.datasets.decode.base import Picture, Video
from maskwork.datasets.sources.tags import Tags
from maskwork.pixels import Profile


class Source(ABC):
    """Samples in a fixed order. A source is picklable, and holds no Python object per sample."""

    classes: list[str]  # sorted names; empty when there are no labels
    labels: np.ndarray  # per sample, its position in `classes`, or -1
    fingerprint: str  # changes when the samples, their order or their labels do; not when the data is moved
    profile = Profile()  # of the pixels that its samples give
    tags: Tags | None = None  # with several labels a sample, the classes that each of `labels` stands for

    def __len__(self) -> int:
        return len(self.labels)

    def class_pairs(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position in `indices`, and a class, for each class that each of those samples has."""
        labels = self.labels[indices]
        return self.tags.pairs(labels) if self.tags else (np.arange(len(labels)), labels)

    def targets(self, indices: np.ndarray) -> np.ndarray:
        """For a batch: the classes' numbers or, with several labels a sample, `[samples, classes]` of 0 and 1."""
        if not self.tags:
            return self.labels[indices].astype(np.int64)
        flags = np.zeros((len(indices), len(self.classes)), np.float32)
        flags[self.class_pairs(indices)] = 1
        return flags

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call the sample in messages and results: usually its path."""

    @abstractmethod
    def open(self, index: int) -> Picture | Video:
        """Opening a sample, like cropping it, raises BadFile if it cannot be read."""


class Splits(NamedTuple):
    """A data set. Both sources have the same `classes`."""

    train: Source
    validation: Source | None

    def through(self, profile: Profile) -> Splits:
        return Splits(Profiled(self.train, profile), self.validation and Profiled(self.validation, profile))


def fingerprint(*parts: np.ndarray | str | list[str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(np.ravel(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return digest.hexdigest()[:16]


class Wrapped(Source):
    """The samples of `source`, for a subclass to change something about."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.classes, self.labels, self.fingerprint = source.classes, source.labels, source.fingerprint
        self.profile, self.tags = source.profile, source.tags

    def name(self, index: int) -> str:
        return self._source.name(index)


class Subset(Wrapped):
    """Those samples of `source`, in that order, with its classes."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        super().__init__(source)
        self._indices = indices
        self.labels = source.labels[indices]
        self.fingerprint = fingerprint(source.fingerprint, indices)

    def name(self, index: int) -> str:
        return self._source.name(int(self._indices[index]))

    def open(self, index: int) -> Picture | Video:
        return self._source.open(int(self._indices[index]))


class Chained(Source):
    """One source after another, without labels."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._starts = sources, np.cumsum([0, *map(len, sources)])
        self.classes, self.labels = [], np.full(self._starts[-1], -1, np.int32)
        self.fingerprint = fingerprint([source.fingerprint for source in sources])

    def _find(self, index: int) -> tuple[Source, int]:
        which = int(self._starts.searchsorted(index, "right")) - 1
        return self._sources[which], int(index - self._starts[which])

    def name(self, index: int) -> str:
        source, own = self._find(index)
        return source.name(own)

    def open(self, index: int) -> Picture | Video:
        source, own = self._find(index)
        return source.open(own)


class Profiled(Wrapped):
    """`source`, seen through a model's pixel profile."""

    def __init__(self, source: Source, profile: Profile) -> None:
        super().__init__(source)
        self.profile = profile

    def open(self, index: int) -> Picture | Video:
        from maskwork.datasets.decode.profiles import through  # on first use, since it imports torch

        return through(self.profile, self._source.open(index), self._source.name(index))
