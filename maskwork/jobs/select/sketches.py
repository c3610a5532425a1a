"""Short vectors in place of the features that a head reads, so that a pool takes 2 KB of memory for each sample."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.ridge import Ridge
from maskwork.core.methods.pooled import feature_parts
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Subset
from maskwork.errors import UserError
from maskwork.jobs.fit.families import last_block_sketch
from maskwork.jobs.use.features import Features
from maskwork.jobs.use.inference import Inference

_MEASURED, _COMPONENTS = 1024, 256  # samples, and the principal components that are found on them


class Sketches(NamedTuple):
    whole: Tensor  # the principal components of the features, as a head standardises them
    last_block: Tensor  # in which `fit` looks for links
    is_read: np.ndarray
    bad_files: list[str]
    computed: int  # samples that the store did not have


def sketches_of(inference: Inference, encoder: Weights, source: Source) -> Sketches:
    order = Draws("sketches").permutation(len(source))[0]
    some, rest = np.sort(order[:_MEASURED]), np.sort(order[_MEASURED:])
    first, second = (Features(inference, encoder, Subset(source, rows), for_head=True) for rows in (some, rest))
    values = torch.zeros(len(some), first.width)
    read = first.fill(values, "Features of the pool")
    ridge = Ridge(values, read, feature_parts(encoder.spec))
    standardised, random = _finite(ridge.standardised(read), encoder), last_block_sketch(encoder.spec)
    components = _principal(standardised)
    whole, last_block = torch.zeros(len(source), len(components)), torch.zeros(len(source), len(random))
    is_read = np.zeros(len(source), bool)

    def keep(rows: np.ndarray, features: Tensor) -> None:
        whole[rows], is_read[rows] = features @ components.T, True
        last_block[rows] = features[:, -random.shape[1] :] @ random.T

    keep(some[read], standardised)
    for indices, features in second.chunks("Features of the rest of the pool") if len(rest) else ():
        keep(rest[indices], _finite((features - ridge.centre).mul_(ridge.scale), encoder))
    return Sketches(whole, last_block, is_read, first.bad_files + second.bad_files, first.computed + second.computed)


def _finite(features: Tensor, encoder: Weights) -> Tensor:
    if not features.sum().isfinite():
        raise UserError(f"Some features of {encoder.origin} are not finite. Try --precision float32.")
    return features


def _principal(centred: Tensor) -> Tensor:
    """`[components, features]`, without those along which nothing varies."""
    variances, mixes = (own[..., -_COMPONENTS:] for own in torch.linalg.eigh((centred @ centred.T).double()))
    return (mixes * (variances > 1e-4) / variances.clamp(min=1e-4).sqrt()).T.float() @ centred
