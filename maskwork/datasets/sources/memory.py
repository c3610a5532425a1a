"""Decoded images held in memory, for data sets so small that decoding them every epoch is a waste."""

from __future__ import annotations

import logging
import pickle
from typing import cast

import numpy as np

from maskwork.datasets.decode.base import BadFile, Picture, Video
from maskwork.datasets.sources.base import Source, Wrapped

log = logging.getLogger(__name__)

_ALIGNMENT = 16


class MemoryCached(Wrapped):
    """`source`, with as many of its images as fit in `max_bytes` decoded now. Every crop is the same as without it.

    The pictures are pickled into one buffer, with their pixels beside them, so that forked workers share all of it.
    """

    def __init__(self, source: Source, max_bytes: int = 4 * 2**30) -> None:
        super().__init__(source)
        self._places = np.zeros((len(source), 2), np.int64)  # where each picture's record starts and ends
        self._memory = bytearray()
        for index in range(len(source)):
            try:
                if not self._add(index, max_bytes):
                    log.warning(
                        "The memory cache is full at %d MiB, with %d of %d images; the rest are read from their files.",
                        max_bytes >> 20,
                        index,
                        len(source),
                    )
                    break
            except BadFile:
                continue  # it is raised again when the sample is used

    def _add(self, index: int, max_bytes: int) -> bool:
        arrays: list[pickle.PickleBuffer] = []
        shell = pickle.dumps(cast(Picture, self._source.open(index)).held(), 5, buffer_callback=arrays.append)
        if len(self._memory) + len(shell) + sum(array.raw().nbytes for array in arrays) > max_bytes:
            return False
        self._places[index] = self._append(pickle.dumps((shell, [self._append(array.raw()) for array in arrays])))
        return True

    def _append(self, data: bytes | memoryview) -> tuple[int, int]:
        self._memory += bytes(-len(self._memory) % _ALIGNMENT)
        start = len(self._memory)
        self._memory += data
        return start, len(self._memory)

    def open(self, index: int) -> Picture | Video:
        start, end = self._places[index].tolist()
        if not end:
            return self._source.open(index)
        memory = memoryview(self._memory)
        shell, spans = pickle.loads(memory[start:end])
        return pickle.loads(shell, buffers=[memory[start:end] for start, end in spans])
