"""Some of the samples of any source."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from maskwork.datasets.catalog import fingerprint
from maskwork.datasets.source import Picture, Source, Video


def subset(source: Source, indices: Sequence[int] | np.ndarray) -> Source:
    """Those samples of `source`, in that order, with its classes."""
    return _Subset(source, np.array(indices, np.int64))


class _Subset(Source):
    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self._source = source
        self._indices = indices
        self.classes = source.classes
        self.labels = source.labels[indices]
        self.fingerprint = fingerprint(source.fingerprint, indices)

    def name(self, index: int) -> str:
        return self._source.name(int(self._indices[index]))

    def open(self, index: int) -> Picture | Video:
        return self._source.open(int(self._indices[index]))
