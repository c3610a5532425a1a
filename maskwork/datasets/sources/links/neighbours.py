"""Samples that lie close together, found in time that grows with the number of samples."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from maskwork.datasets.sources.links.sets import NO_PAIRS, joined, pairs_of

NEIGHBOURS = 20
_AT_ONCE, _TREES = 2048, 3
_CROWDED = 0.25  # samples that chance would put as close as the nearest. Independent ones have 0.7 or more
_BY_CHANCE = 0.005  # the share of independent samples that may get a link


def nearest(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each vector its closest others, and their distances: both `[count, NEIGHBOURS]`, or as many as there are."""
    count, generator = min(NEIGHBOURS, len(vectors) - 1), np.random.default_rng(0)
    trees = 1 if len(vectors) <= _AT_ONCE else _TREES
    which, squares = np.zeros((len(vectors), trees, count), np.int64), np.zeros((len(vectors), trees, count), "f4")
    for tree in range(trees):
        for rows in _leaves(vectors, np.arange(len(vectors)), generator):
            own = _squared_distances(vectors[rows])
            found = own.argpartition(count - 1, axis=1)[:, :count]
            which[rows, tree], squares[rows, tree] = rows[found], np.take_along_axis(own, found, 1)
    which, squares = by_first(which.reshape(len(vectors), -1), squares.reshape(len(vectors), -1))
    squares[:, 1:][which[:, 1:] == which[:, :-1]] = np.inf  # found in several trees
    squares, which = by_first(squares, which)
    return which[:, :count], np.sqrt(squares[:, :count])


def by_first(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = first.argsort(1, kind="stable")
    return np.take_along_axis(first, order, 1), np.take_along_axis(second, order, 1)


def close_pairs(
    which: np.ndarray, distances: np.ndarray, most: float, limits: tuple[float, float] = (0, np.inf)
) -> np.ndarray:
    """`[2, pairs]` that are far closer than both usually are to their neighbours, and within that share at `most`.

    Where the data varies in few ways, as a weak encoder's features do, close pairs are common by chance. So the share
    follows the number of dimensions.
    """
    middle = distances.shape[1] // 2
    if middle < 2 or not distances[:, middle - 1].any():
        return NO_PAIRS
    return pairs_within(which, distances, min(most, (_BY_CHANCE / middle) ** _growth(distances)), limits)


def pairs_within(
    which: np.ndarray, distances: np.ndarray, share: float, limits: tuple[float, float] = (0, np.inf)
) -> np.ndarray:
    """`[2, pairs]` that are closer than that share of the usual distance of both."""
    usual = distances[:, distances.shape[1] // 2 - 1].clip(*limits)
    rows, at = np.nonzero(distances < share * np.minimum(usual[:, None], usual[which]))
    return np.unique(np.sort([rows, which[rows, at]], axis=0), axis=1)


def are_crowded(distances: np.ndarray) -> bool:
    """Whether most samples have a neighbour that is far closer than chance would put it, as those of a family do."""
    middle = distances.shape[1] // 2
    if middle < 2 or not (is_apart := distances[:, middle - 1] > 0).any():
        return False
    nearest = np.median(distances[is_apart, 0] / distances[is_apart, middle - 1])
    return bool(nearest < (_CROWDED / middle) ** _growth(distances))


def _growth(distances: np.ndarray) -> float:
    """One over the number of dimensions, from how far distances grow when the neighbours are doubled."""
    usual = distances[:, distances.shape[1] // 2 - 1]
    return float(np.median(np.log2(distances[usual > 0, -1] / usual[usual > 0])))


def clusters(vectors: np.ndarray, sets: np.ndarray, size: float) -> np.ndarray:
    """Ward's, of that mean `size`. They grow from the `sets`."""
    merges = [NO_PAIRS]
    for rows in _leaves(vectors, np.arange(len(vectors)), np.random.default_rng(0)):
        merges.append(rows[_cheapest_merges(vectors[rows], sets[rows], round(len(rows) / size))])
    return joined(sets, np.hstack([*merges, pairs_of(sets)]))


def _cheapest_merges(vectors: np.ndarray, sets: np.ndarray, wanted: int) -> np.ndarray:
    """Two clusters that are each other's cheapest are merged sooner or later, so all such are merged at once."""
    _, firsts, which, sizes = np.unique(sets, return_index=True, return_inverse=True, return_counts=True)
    centres, needed = np.zeros((len(sizes), vectors.shape[1]), "f4"), len(sizes) - max(1, wanted)
    found: list[tuple[float, int, int]] = []
    np.add.at(centres, which, vectors / sizes[which, None])
    while len(sizes) > 1 and needed > 0:
        costs = _squared_distances(centres) * (sizes[:, None] * sizes / (sizes[:, None] + sizes))
        best, own = np.minimum(costs, costs.T).argmin(1), np.arange(len(sizes))
        kept = np.flatnonzero((best[best] == own) & (own < best))
        gone, totals = best[kept], sizes[kept] + sizes[best[kept]]
        found += zip(costs[kept, gone].tolist(), firsts[kept].tolist(), firsts[gone].tolist())
        centres[kept] += (centres[gone] - centres[kept]) * (sizes[gone] / totals)[:, None]
        sizes[kept] = totals
        centres, sizes, firsts = (np.delete(values, gone, axis=0) for values in (centres, sizes, firsts))
    return np.array([merge[1:] for merge in sorted(found)[:needed]], np.int64).reshape(-1, 2).T


def _squared_distances(vectors: np.ndarray) -> np.ndarray:
    """With infinity from each to itself."""
    vectors = vectors - vectors.mean(0)
    lengths, found = np.square(vectors).sum(1), vectors @ (-2 * vectors.T)
    found += lengths
    found += lengths[:, None]
    np.fill_diagonal(found, np.inf)
    return found.clip(min=0, out=found)


def _leaves(vectors: np.ndarray, rows: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves along random directions, which seldom part two samples that are close."""
    if len(rows) <= _AT_ONCE:
        yield rows
        return
    order = (vectors[rows] @ generator.standard_normal(vectors.shape[1], np.float32)).argsort()
    for half in np.array_split(rows[order], 2):
        yield from _leaves(vectors, half, generator)
