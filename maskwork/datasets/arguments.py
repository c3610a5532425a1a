"""Checks on the arguments of samplers and maskers, which are also used without the command line's checks."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, Sequence, Union

from maskwork.errors import UserError

Sides = Union[int, Sequence[int]]


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def sides(name: str, value: Sides, axes: int = 2) -> tuple[int, ...]:
    """One positive length per axis; a single number stands for all."""
    lengths = value if isinstance(value, (tuple, list)) else [value] * axes
    if len(lengths) != axes:
        raise UserError(f"{name} must be one number or {axes} of them, not {value!r}.")
    return tuple(whole(name, length) for length in lengths)


def interval(name: str, value: Any, most: float = math.inf) -> tuple[float, float]:
    """A positive `(low, high)` range; a single number stands for both ends."""
    ends = value if isinstance(value, (tuple, list)) else [value, value]
    if len(ends) == 2 and all(isinstance(end, Real) and math.isfinite(end) for end in ends):
        low, high = map(float, ends)
        if 0 < low <= high <= most:
            return low, high
    limit = f" <= {most:g}" if math.isfinite(most) else ""
    raise UserError(f"{name} must be a range (low, high) with 0 < low <= high{limit}, not {value!r}.")


def rank_in(world_size: int, rank: int | None) -> int:
    """The rank must be given when there are several, or every process would get the same samples."""
    if whole("world_size", world_size) > 1 and rank is None:
        raise UserError(f"world_size is {world_size}, so pass this process's rank too.")
    rank = whole("rank", rank or 0, least=0)
    if rank >= world_size:
        raise UserError(f"rank must be below world_size ({world_size}), not {rank}.")
    return rank
