"""What a model remembers of its training samples, in order to call others unfamiliar."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.familiar import Familiar
from maskwork.core.methods.base import Tensors
from maskwork.core.methods.pooled import PatchSummary, Pooled, feature_parts, patch_summary
from maskwork.core.weights.model_file import Weights, read_model_file, write_model_file
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Source, Splits, Subset
from maskwork.datasets.sources.links.sets import sets_of
from maskwork.datasets.tiles.viewed import Viewed
from maskwork.jobs.models import build, for_single_tiles, views_of
from maskwork.jobs.use.features import without_head
from maskwork.jobs.use.inference import Inference
from maskwork.tasks import task_of

_MOST_KNOWN, _MOST_TESTED = 2000, 1000  # samples whose features are at hand
_MOST_ENCODED, _MOST_IN_TILES = 500, 60  # views of each split that a fine-tuned model is run on, and their samples


def familiar_tensors(
    features: Tensor, rows: np.ndarray, source: Source, seed: int, parts: Sequence[float] = (1,)
) -> Tensors:
    """For a head on a frozen encoder, from the `features` of those rows of its training `source`."""
    tested = rows[Draws(seed, "tested").permutation(len(rows))[0][:_MOST_TESTED]]
    known, sets = _evenly(source, rows, _MOST_KNOWN, seed), sets_of(source.groups, len(source))
    found = Familiar.of(features, parts, known, [tested], sets)
    return found.tensors() if found else {}


def mean_summaries(views: Iterable[Tensor], samples: np.ndarray, count: int) -> Tensor:
    """For each of so many samples, over its views' patch tokens `[1, features, patches]`. `samples` has each view's."""
    total = torch.zeros(0)
    for levels, sample in zip(views, samples.tolist()):
        total = total if len(total) else torch.zeros(count, 2 * levels.shape[1])
        total[sample] += patch_summary(levels)[0]
    return total / torch.from_numpy(np.bincount(samples, minlength=count).clip(min=1))[:, None]


def add_familiar(path: Path, inference: Inference, splits: Splits, seed: int) -> None:
    """To the file of a fine-tuned model. Training draws its own samples together, so the limit must also suit the
    validation samples.
    """
    weights, _, record = read_model_file(path)
    if found := measured_familiar(inference, weights, list(filter(None, splits)), seed):
        write_model_file(path, weights._replace(tensors={**weights.tensors, **found}), **record)


def measured_familiar(inference: Inference, weights: Weights, splits: Sequence[Source], seed: int) -> Tensors:
    """By running the model on some samples. A video gives one clip, which strays further than the mean of several."""
    inference, values, sets = inference._replace(settings=inference.settings.replace(num_clips=1)), [], []
    for number, source in enumerate(splits):
        own, rows = _summaries(inference, weights, source, seed)
        values.append(own)
        sets.append(len(splits) * sets_of(source.groups, len(source))[rows] + number)
    rows = np.arange(sum(map(len, values)))
    parts = [1] if task_of(weights.spec).is_dense else feature_parts(weights.spec)
    tested = np.split(rows, [len(values[0])])
    found = Familiar.of(torch.cat(values), parts, rows, tested, np.concatenate(sets)) if len(rows) else None
    return found.tensors() if found else {}


def _evenly(source: Source, rows: np.ndarray, most: int, seed: int) -> np.ndarray:
    """So many of those at random, with rare labels drawn more often, or they would all be unfamiliar."""
    _, stratum, sizes = np.unique(source.targets.strata(0.1)[rows], return_inverse=True, return_counts=True)
    return np.sort(rows[np.argsort(Draws(seed, "known").uniform(len(rows), 1)[0][:, 0] * sizes[stratum] ** 0.5)[:most]])


def _summaries(inference: Inference, weights: Weights, source: Source, seed: int) -> tuple[Tensor, np.ndarray]:
    """Of some samples, and which those are."""
    encoder, known = without_head(weights)[-1], weights.spec.encoder
    rows = _evenly(source, np.arange(len(source)), _MOST_IN_TILES if known.tile else _MOST_ENCODED, seed)
    chosen = Subset(source, rows)
    if known.tile:
        chosen, encoder = Viewed.some_tiles(chosen, views_of(known), _MOST_ENCODED), for_single_tiles(encoder)
        rows = rows[chosen.indices]
    feed = inference.feed(encoder, chosen, quiet=True)
    feed.bad_files.max_share = 1.0
    method = build(encoder, PatchSummary if task_of(weights.spec).is_dense else Pooled)
    views, values = map(torch.cat, zip(*(part.means() for part in inference.chunks(method, feed))))
    rows, which, counts = torch.from_numpy(rows)[views].unique(return_inverse=True, return_counts=True)
    return torch.zeros(len(rows), values.shape[1]).index_add_(0, which, values) / counts[:, None], rows.numpy()
