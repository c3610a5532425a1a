"""One sample of each of some clusters. Samples that have labels keep the clusters away from themselves.

Typical samples teach most, but they are also easier than the pool, and would raise a cross-validation's score. So the
clusters that are most like a larger one, and whose typical sample would add least, give an untypical one.
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.core.measure.ridge import in_parts
from maskwork.datasets.sources.links.neighbours import nearest

_NEIGHBOURS, _TRIALS, _ROUNDS = 10, 8, 10
_UNTYPICAL_SHARE, _MOST_UNTYPICAL = 0.2, 10  # clusters. Small clusters' typical samples are hardly easier
_UNTYPICAL_RANK = 0.75  # among a cluster's samples, from the most typical


def choose(
    vectors: Tensor, sets: np.ndarray, is_free: np.ndarray, is_labelled: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Free samples of so many different `sets`, or of all that there are. Those of the largest clusters come first."""
    vectors, free = F.normalize(vectors), np.flatnonzero(is_free)
    _, sets, sizes = np.unique(sets[free], return_inverse=True, return_counts=True)
    weights, count = torch.from_numpy(1 / sizes[sets]).float(), min(count, len(sizes))
    smooth = _smoothed(vectors)
    clusters, centres = _clusters(smooth[free], weights, smooth[np.flatnonzero(is_labelled)], count, seed)
    vectors, chosen, is_left = vectors[free], [], np.ones(len(free), bool)
    means, masses = _means(vectors, weights, clusters, count)
    order = masses.argsort(descending=True, stable=True)
    centres = F.normalize(centres[order])
    likeness = (centres @ centres.T).tril_(-1).amax(1)
    repeating = likeness.topk(min(int(_UNTYPICAL_SHARE * count), _MOST_UNTYPICAL)).indices.tolist()
    for place, cluster in enumerate(order.tolist()):
        own = np.flatnonzero(is_left & (clusters == cluster).numpy())
        rank = int(_UNTYPICAL_RANK * len(own)) if place in repeating else 0
        own = own if len(own) else np.flatnonzero(is_left)  # its samples are all linked to chosen ones
        chosen.append(own[int((vectors[own] @ means[cluster]).argsort(descending=True, stable=True)[rank])])
        is_left &= sets != sets[chosen[-1]]
    return free[chosen]


def _smoothed(vectors: Tensor) -> Tensor:
    """Each with its neighbours, which keeps what a class has in common and loses what only one image has."""
    total = vectors.clone()
    if len(vectors) > 2 * _NEIGHBOURS:
        for neighbours in nearest(vectors.numpy())[0].T[:_NEIGHBOURS]:
            total += vectors[neighbours]
    return F.normalize(total)


def _clusters(vectors: Tensor, weights: Tensor, fixed: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each vector's, and their centres, by k-means++. Those nearest to a `fixed` vector get the number `count`."""
    generator, firsts = torch.Generator().manual_seed(seed), []
    squares = to_fixed = _nearest_of(fixed, vectors)[0] if len(fixed) else torch.full((len(vectors),), 4.0)
    for _ in range(count):
        trials = torch.multinomial(squares * weights + 1e-12, _TRIALS, replacement=True, generator=generator)
        after = (2 - 2 * vectors[trials] @ vectors.T).clamp_(min=0).minimum(squares)
        best = (after @ weights).argmin()
        firsts.append(trials[best])
        squares = after[best]
    centres = vectors[torch.stack(firsts)]
    for _ in range(_ROUNDS):
        squares, clusters = _nearest_of(centres, vectors)
        clusters[to_fixed < squares] = count
        means, masses = _means(vectors, weights, clusters, count)
        centres = torch.where(masses[:, None] > 0, means, centres)
    return clusters, centres


def _nearest_of(centres: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """For each vector of length 1: the squared distance to the nearest centre, and its number."""
    squares, numbers = torch.empty(len(vectors)), torch.empty(len(vectors), dtype=torch.int64)
    lengths = 1 + centres.square().sum(1)
    for part in in_parts(np.arange(len(vectors))):
        squares[part], numbers[part] = torch.addmm(lengths, vectors[part], centres.T, alpha=-2).min(1)
    return squares.clamp_(min=0), numbers


def _means(vectors: Tensor, weights: Tensor, clusters: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of each cluster, and its weight."""
    masses = torch.bincount(clusters, weights, count + 1)[:count]
    sums = torch.zeros(count + 1, vectors.shape[1]).index_add_(0, clusters, vectors * weights[:, None])
    return sums[:count] / masses[:, None].clamp(min=1e-12), masses
