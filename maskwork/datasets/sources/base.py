"""What every source of samples offers: an index leads to a label, and to a picture or a video."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple, Sequence, cast

import numpy as np

from maskwork.datasets.decode.base import Picture, Video
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.classes import Classes
from maskwork.pixels import Profile

if TYPE_CHECKING:
    from maskwork.datasets.decode.tiff.regions import TiffRegions
    from maskwork.datasets.targets.masks.targets import Masks
    from maskwork.datasets.tiles.grid import TileGrid


class Source(ABC):
    """Samples in a fixed order. A source is picklable, and holds no Python object per sample."""

    targets: Targets
    fingerprint: str  # changes when the samples, their order or their labels do; not when the data is moved
    profile = Profile()  # of the pixels that its samples give
    groups: np.ndarray | None = None  # per sample, a number for the set of linked samples that it is in
    seen: np.ndarray | None = None  # per sample, whether the encoder has learned its label, so that it is not scored

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call the sample in messages and results: usually its path."""

    @abstractmethod
    def open(self, index: int) -> Picture | Video:
        """Opening a sample, like cropping it, raises BadFile if it cannot be read."""

    def identity(self, index: int) -> str | None:
        """Changes whenever the sample's file does. None where that cannot be told."""
        return None

    def encoded(self, index: int) -> bytes:
        """An image file's bytes. Empty where there are none to be had."""
        return b""

    def open_mask(self, index: int) -> Picture:
        """For targets that are masks: a picture of one band, whose values are class numbers."""
        return cast("Masks", self.targets).open(index)

    def by_region(self, index: int) -> TiffRegions | None:
        """The sample, if a part of it can be read without the rest."""
        from maskwork.datasets.decode.images import tiled_tiff_at  # on first use, since it imports torch

        return tiled_tiff_at(self.name(index))

    def tissue(self, index: int, grid: TileGrid) -> np.ndarray | None:
        """The numbers of the tiles to work on, if others are skipped as the empty glass of a slide."""
        return None


class Splits(NamedTuple):
    """A data set. Both sources have the same names of targets."""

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
        self.targets, self.groups, self.seen = source.targets, source.groups, source.seen
        self.fingerprint, self.profile = source.fingerprint, source.profile

    def __len__(self) -> int:
        return len(self._source)

    def _find(self, index: int) -> tuple[Source, int]:
        """The source that has the sample, and its index there."""
        return self._source, index

    def name(self, index: int) -> str:
        source, own = self._find(index)
        return source.name(own)

    def open(self, index: int) -> Picture | Video:
        source, own = self._find(index)
        return source.open(own)

    def identity(self, index: int) -> str | None:
        source, own = self._find(index)
        return source.identity(own)

    def encoded(self, index: int) -> bytes:
        source, own = self._find(index)
        return source.encoded(own)

    def open_mask(self, index: int) -> Picture:
        source, own = self._find(index)
        return source.open_mask(own)

    def by_region(self, index: int) -> TiffRegions | None:
        source, own = self._find(index)
        return source.by_region(own)

    def tissue(self, index: int, grid: TileGrid) -> np.ndarray | None:
        source, own = self._find(index)
        return source.tissue(own, grid)


class Subset(Wrapped):
    """Those samples of `source`, in that order."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        super().__init__(source)
        self.indices = indices
        self.targets = source.targets.take(indices)
        self.groups = None if source.groups is None else source.groups[indices]
        self.seen = None if source.seen is None else source.seen[indices]
        self.fingerprint = fingerprint(source.fingerprint, indices)

    def __len__(self) -> int:
        return len(self.indices)

    def _find(self, index: int) -> tuple[Source, int]:
        return self._source, int(self.indices[index])


class Chained(Wrapped):
    """One source after another, without labels."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._starts = sources, np.cumsum([0, *map(len, sources)])
        self.targets = Classes.none(len(self))
        self.fingerprint = fingerprint([source.fingerprint for source in sources])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _find(self, index: int) -> tuple[Source, int]:
        which = int(self._starts.searchsorted(index, "right")) - 1
        return self._sources[which], int(index - self._starts[which])


class Profiled(Wrapped):
    """`source`, seen through a model's pixel profile."""

    def __init__(self, source: Source, profile: Profile) -> None:
        super().__init__(source)
        self.profile = profile

    def open(self, index: int) -> Picture | Video:
        from maskwork.datasets.decode.profiles import through  # on first use, since it imports torch

        return through(self.profile, self._source.open(index), self._source.name(index))
