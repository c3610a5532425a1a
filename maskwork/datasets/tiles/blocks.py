"""A large image or mask, decoded once and kept in the store in blocks, from which any tile is soon read."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass
from typing import Callable, Iterator

import numpy as np

from maskwork.datasets.decode.base import Box, Picture
from maskwork.datasets.feature_store import FeatureStore, key_of
from maskwork.geometry import Size

_SIDE = 256


def _blocks(box: Box, size: Size) -> Iterator[Box]:
    """Those of an image of that size that the box touches."""
    spans = (range(start - start % _SIDE, start + length, _SIDE) for start, length in zip(box[:2], box[2:]))
    for top, left in itertools.product(*spans):
        yield Box(top, left, min(_SIDE, size[0] - top), min(_SIDE, size[1] - left))


@dataclass
class Blocks:
    """The entry `key` has the height, width and type. `original` opens the file again, should a block be gone."""

    store: FeatureStore
    key: str
    resize: Callable[[np.ndarray, Size], np.ndarray]
    original: Callable[[], Picture]
    height: int
    width: int
    dtype: str

    @staticmethod
    def keep(store: FeatureStore, key: str, picture: Picture) -> None:
        size = picture.height, picture.width
        for block in _blocks(Box(0, 0, *size), size):
            pixels = picture.crop(block, block[2:], True)
            store.put(key_of(key, str(block[:2])), pixels.tobytes())
        store.put(key, json.dumps([*size, pixels.dtype.name]).encode())

    def touch(self) -> bool:
        """Mark all blocks as used. Says whether all are there."""
        size = self.height, self.width
        keys = (key_of(self.key, str(block[:2])) for block in _blocks(Box(0, 0, *size), size))
        return all(map(self.store.touch, (self.key, *keys)))

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        rows: dict[int, list[np.ndarray]] = {}
        for block in _blocks(box, (self.height, self.width)):
            if (data := self.store.get(key_of(self.key, str(block[:2])), mark_as_used=False)) is None:
                return self.resize(self.original().crop(box, box[2:], True), size)
            rows.setdefault(block.top, []).append(np.frombuffer(data, self.dtype).reshape(*block[2:], -1))
        joined = np.concatenate([np.concatenate(row, 1) for row in rows.values()])
        return self.resize(box._replace(top=box.top % _SIDE, left=box.left % _SIDE).of(joined), size)

    def held(self) -> Picture:
        return self.original().held()
