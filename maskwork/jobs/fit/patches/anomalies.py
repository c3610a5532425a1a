"""Fitting an anomaly detector: a memory of good patches, and a threshold from samples that stand for new ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
from typing import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from maskwork.config.schema.tasks import FALSE_ALARMS, FitSettings
from maskwork.core.measure.ridge import Ridge
from maskwork.core.measure.thresholds import exceeded_by, positives_needed, threshold_for_recall
from maskwork.core.models.patch_memory import PatchMemory, oddness
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source, Subset, Wrapped
from maskwork.datasets.sources.links.sets import sets_of
from maskwork.errors import UserError
from maskwork.jobs.familiar import familiar_tensors
from maskwork.jobs.fit.families import Alike, find_alike
from maskwork.jobs.fit.head import Fitted, folds_for
from maskwork.jobs.fit.patches.stored import StoredPatches, even_scale
from maskwork.jobs.use.inference import Inference
from maskwork.tasks.anomalies import AnomalyScores

log = logging.getLogger(__name__)

_MOST_PATCHES, _FOLDS = 8192, 10
_ROUNDING = 1e-3  # of a score, which differs that little between machines


def fit_anomalies(
    inference: Inference,
    encoders: Sequence[Weights],
    spec: ModelSpec,
    sources: Mapping[str, Source],
    settings: FitSettings,
    folds: np.ndarray | None = None,
    find_links: bool = True,
) -> Fitted:
    """As `fit_linear`. Labelled anomalies are only scored, and set the threshold of --min_recall."""
    source, (encoder,) = Wrapped(sources["train"]), encoders
    is_good = _is_good(source)
    _check_recall(settings.min_recall, int((~is_good).sum()))
    with contextlib.ExitStack() as stack:
        stored = functools.partial(StoredPatches, stack, inference, encoder)
        splits = {name: stored(own, name) for name, own in sources.items() if name != "test"}
        train, rows = splits["train"], splits["train"].rows
        good, sets = rows[is_good[rows]], sets_of(source.groups, len(source))
        if alike := _linked(stored, splits, sources, spec.encoder.width) if find_links and len(rows) > 1 else None:
            sets = alike.sets[: len(source)]
            source.groups = sets if len(np.unique(sets)) < len(sets) else source.groups
        folds_for(source, good, sets, _FOLDS, settings)  # which refuses good samples that are all linked
        folds = folds_for(source, rows, sets, settings.folds or _FOLDS, settings) if folds is None else folds
        drawn = train.draw(good, _MOST_PATCHES, settings.seed)
        log.info("Setting each sample against %s patches of the other good ones.", f"{len(drawn.samples):,}")
        distances = train.distances(drawn, sets)
        drawn.memory.scale = even_scale(distances[train.views_of(good)])
        scores = _highest(oddness(drawn.memory.scale @ distances)[:, 0], train.samples, len(source))
        threshold = _threshold(scores[rows], is_good[rows], settings)
        drawn.memory.scale /= threshold
        spec = spec.replace(patch_memory=len(drawn.samples))
        scorer = AnomalyScores(source, spec)
        scorer.is_cross_validated = True
        for fold in range(folds.max() + 1):
            own, others = rows[folds == fold], rows[folds != fold]
            scorer.add(own, torch.from_numpy(scores[own, None] / threshold))
            scorer.thresholds[own] = _threshold(scores[others], is_good[others], settings) / threshold
        held = splits.get("validation")
        validation = _validated(held, sources["validation"], drawn.memory, spec) if held and len(held.rows) else None
    facts = {"min_recall": settings.min_recall} if settings.min_recall else _stated_share(settings, sets[good])
    scorer.spec = spec.replace(target_facts=facts)
    tensors = {**drawn.tensors(), **familiar_tensors(train.summaries, rows, source, settings.seed)}
    bad_files = [name for split in splits.values() for name in split.bad_files]
    changed = scorer.spec.model_dump(include={"patch_memory", "target_facts"})
    computed = sum(split.computed for split in splits.values())
    return Fitted(tensors, scorer, validation, rows, folds, alike, bad_files, computed, stored=changed)


def _linked(
    stored: Callable[[Source, str], StoredPatches],
    splits: Mapping[str, StoredPatches],
    sources: Mapping[str, Source],
    width: int,
) -> Alike:
    """By the last block, of that `width`. Validation samples that are linked to training samples lose their rows.

    Of the held-out samples only good ones are linked. An anomaly that looks like a training sample is a hard one, and
    must be scored.
    """
    starts = dict(zip(sources, itertools.accumulate(map(len, sources.values()), initial=0)))
    last, read = torch.zeros(sum(map(len, sources.values())), 2 * width), []
    for name, source in sources.items():
        wanted = np.flatnonzero(_is_good(source) | (name == "train"))
        if len(wanted):
            given = np.arange(len(source)) if name in splits else wanted
            split = splits.get(name) or stored(Subset(source, wanted), name)
            last[starts[name] + given] = split.summaries.view(len(given), 2, -1)[:, :, -width:].flatten(1)
            read.append(starts[name] + np.intersect1d(given[split.rows], wanted))
    sketches = Ridge(last, read[0], [1]).standardised(np.arange(len(last))).numpy()
    alike = find_alike(sketches, np.concatenate(read), sources["train"], None)
    if held := splits.get("validation"):
        held.rows = held.rows[alike.sets[starts["validation"] + held.rows] >= starts["validation"]]
    return alike


def _is_good(source: Source) -> np.ndarray:
    return source.targets.strata(1.0) == 0


def _validated(held: StoredPatches, source: Source, memory: PatchMemory, spec: ModelSpec) -> AnomalyScores:
    scorer, views = AnomalyScores(source, spec), held.views_of(held.rows)
    scores = torch.cat([oddness(memory(held.levels(view)))[0] for view in views])
    scorer.add(held.rows, torch.from_numpy(_highest(scores, held.samples[views], len(source))[held.rows, None]))
    return scorer


def _check_recall(recall: float | None, anomalies: int) -> None:
    if recall and anomalies < (needed := positives_needed(recall)):
        raise UserError(
            f"--min_recall {recall} needs at least {needed} anomalies to choose a threshold "
            f"on, and the training split has {anomalies}. Label more, or leave it out."
        )


def _stated_share(settings: FitSettings, sets: np.ndarray) -> dict[str, float]:
    """With few `sets` of good samples, even the highest of their scores is exceeded more often than was asked."""
    return {"false_alarms": max(settings.false_alarms or FALSE_ALARMS, 1 / (len(np.unique(sets)) + 1))}


def _threshold(scores: np.ndarray, is_good: np.ndarray, settings: FitSettings) -> float:
    """A recall is a minimum, so its threshold is not raised past the last good sample."""
    if not is_good.any():
        return math.inf
    if settings.min_recall and not is_good.all():
        found = threshold_for_recall(scores[~is_good], settings.min_recall) * (1 - _ROUNDING)
        return max(_ROUNDING, min(found, float(scores[is_good].max()) * (1 + _ROUNDING)))
    return max(_ROUNDING, exceeded_by(settings.false_alarms or FALSE_ALARMS, scores[is_good]) * (1 + _ROUNDING))


def _highest(scores: Tensor, samples: np.ndarray, count: int) -> np.ndarray:
    """For each sample, among its views."""
    np.maximum.at(found := np.zeros(count, np.float32), samples, scores.numpy())
    return found
