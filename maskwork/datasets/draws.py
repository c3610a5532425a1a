"""Counter-based random numbers: one independent stream per sample, drawn for a whole batch at once."""

from __future__ import annotations

import copy
import math
import zlib
from typing import Sequence, Union

import numpy as np

KeyPart = Union[int, str, Sequence[int], np.ndarray]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scramble(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 output function, in place."""
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def _absorb(state: np.ndarray, key: Sequence[KeyPart]) -> np.ndarray:
    for part in key:
        if isinstance(part, str):
            part = zlib.crc32(part.encode())
        words = np.array([part % 2**64], np.uint64) if isinstance(part, int) else np.asarray(part).astype(np.uint64)
        state = _scramble((state + _GOLDEN) ^ words)
    return state


class Draws:
    """Rows of random numbers, each a pure function of its key, whichever other rows are beside it.

    A key's parts are names, integers, or arrays with one integer per row: `Draws(seed, epoch, positions)`.
    There is no state, so asking twice gives the same numbers: take a `child` for each purpose.
    """

    def __init__(self, *key: KeyPart) -> None:
        self._state = _absorb(np.zeros(1, np.uint64), key)

    def __len__(self) -> int:
        return len(self._state)

    def child(self, *key: KeyPart) -> Draws:
        return self._with(_absorb(self._state, key))

    def rows(self, selection: np.ndarray | slice) -> Draws:
        return self._with(self._state[selection])

    def bits(self, *shape: int) -> np.ndarray:
        """uint64 `[rows, *shape]`."""
        counters = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * _GOLDEN
        return _scramble(self._state[:, None] + counters).reshape(len(self), *shape)

    def uniform(self, *shape: int) -> np.ndarray:
        """float64 `[rows, *shape]` in [0, 1)."""
        return (self.bits(*shape) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def permutation(self, n: int) -> np.ndarray:
        """int64 `[rows, n]`. A row's bits never tie, so every sorting algorithm gives the same order."""
        return np.argsort(self.bits(n), axis=1)

    def generator(self, row: int = 0) -> np.random.Generator:
        """A NumPy generator for one row, for distributions other than the uniform."""
        return np.random.default_rng(int(self._state[row]))

    def _with(self, state: np.ndarray) -> Draws:
        other = copy.copy(self)
        other._state = state
        return other
