"""Comparing models on the same samples, pair by pair, and saying whether a difference is more than noise."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from maskwork.core.measure import intervals
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Source
from maskwork.errors import UserError, notices_once
from maskwork.jobs.evaluation import Trained, labelled_source
from maskwork.jobs.inference import Inference
from maskwork.jobs.models import build, open_model
from maskwork.jobs.pixels import for_inference, seen_by
from maskwork.jobs.probing import probe_encoder
from maskwork.jobs.scoring import Scores, usual_figure

log = logging.getLogger(__name__)


class _Judged(NamedTuple):
    by: str  # what made the predictions
    source: Source
    indices: np.ndarray  # of the samples that could be read
    right: np.ndarray  # for each of the source's
    bad_files: list[str]
    scores: np.ndarray | None = None  # with several labels: `[indices, classes]`


@notices_once()
def compare_models(
    models: Sequence[str | Path], data: Any, split: str | None, pool: str, metric: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    if len(models) < 2:
        raise UserError("Give two or more models to compare. `evaluate` and `probe` judge one.")
    options, opened = Inference.resolve(settings), [open_model(model) for model in models]
    several = {weights.spec.multi_label for weights in opened}
    if len(several) > 1:
        raise UserError("A classifier with several labels a sample can be compared only with others like it.")
    allowed = ("auto", *(("map", "exact_match") if True in several else ("top1", "balanced_accuracy")))
    if metric not in allowed:
        raise UserError(f"metric cannot be {metric!r} for these models: it is {' or '.join(allowed)}.")
    if pool != "mean" and all(weights.spec.classes for weights in opened):
        log.info("Not used, since all the models are classifiers: pool.")
    judged = [
        _classified(options, model, weights, data, split)
        if weights.spec.classes
        else _probed(options, weights, data, split, pool)
        for model, weights in zip(models, opened)
    ]
    places, names = _common(judged), [str(model) for model in models]
    first, rows = judged[0].source, judged[0].indices[places[0]]
    if True in several and metric != "exact_match":
        result = _by_average_precision(names, judged, places)
    else:
        rights = [one.right[one.indices[own]] for one, own in zip(judged, places)]
        result = paired(names, rights, None if first.tags else first.labels[rows], metric)
    for entry, one in zip(result["models"], judged):
        entry["judged_by"] = one.by
    return {**result, "bad_files": list(dict.fromkeys(name for one in judged for name in one.bad_files))}


def _classified(options: Inference, model: str | Path, weights: Weights, data: Any, split: str | None) -> _Judged:
    source = labelled_source(data, options.settings, weights, Trained.of(model), split)
    weights = for_inference(weights, source, options.settings)
    feed = options.feed(weights, seen_by(weights.spec.encoder, source))
    scores = Scores(source, options.parts(build(weights), feed, f"Evaluating {model}"))
    found = _Judged("classifier", source, np.flatnonzero(scores.read), scores.right, feed.bad_files.names())
    if not source.tags:
        return found
    is_read = scores.read[scores.kept]
    return found._replace(indices=scores.kept[is_read], scores=scores.kept_scores[is_read])


def _probed(options: Inference, weights: Weights, data: Any, split: str | None, pool: str) -> _Judged:
    if split not in (None, "validation", "test"):
        raise UserError(
            f"An encoder's probe learns from the training split, so split cannot be {split!r}. Give validation or test."
        )
    splits = discover.open_splits(data, options.reading(weights), labelled=True, on_test=split == "test")
    assert splits.validation is not None
    train, held, predictions = probe_encoder(options, weights, splits, pool)
    probe, right = "attentive" if pool == "attentive" else "linear", np.zeros(len(splits.validation), bool)
    right[held.indices.numpy()] = (predictions[probe] == held.labels).numpy()
    return _Judged(f"{probe} probe", splits.validation, held.indices.numpy(), right, train.bad_files + held.bad_files)


def _common(judged: Sequence[_Judged]) -> list[np.ndarray]:
    """For each model, the places in its `indices` of the samples that all were judged on. Runs may hold out others."""
    places = [{one.source.name(index): at for at, index in enumerate(one.indices.tolist())} for one in judged]
    names = [name for name in places[0] if all(name in own for own in places)]
    if not names:
        raise UserError("The models have no held-out samples in common. Name some with --split, as in --split test.")
    if any(len(own) > len(names) for own in places):
        log.info("Only the %d samples that every model could be judged on are used.", len(names))
    return [np.array([own[name] for name in names]) for own in places]


def paired(
    names: Sequence[str], rights: Sequence[np.ndarray], labels: np.ndarray | None, metric: str = "auto"
) -> dict[str, Any]:
    """`rights` says for each model which of the same samples it got right. Several labels give no `labels`."""
    if metric == "auto":
        metric = "exact_match" if labels is None else usual_figure(labels)
    groups = labels if labels is not None and metric == "balanced_accuracy" else np.zeros(len(rights[0]), int)
    scores = [intervals.mean_over_groups(right, groups) for right in rights]
    own = [intervals.score_interval(right, groups) for right in rights]
    differences = [intervals.difference_interval(right, rights[0], groups) for right in rights[1:]]
    return _result(names, metric, len(groups), scores, own, differences)


def _by_average_precision(
    names: Sequence[str], judged: Sequence[_Judged], places: Sequence[np.ndarray]
) -> dict[str, Any]:
    measures = []
    for one, own in zip(judged, places):
        assert one.scores is not None
        measures.append(
            functools.partial(_weighted_map, *_ranked(one.scores[own], one.source.targets(one.indices[own])))
        )
    count = len(places[0])
    found = intervals.resampled(measures, count)
    scores, own_intervals = (
        [measure(np.ones(count)) for measure in measures],
        list(map(intervals.percentile_interval, found)),
    )
    differences = [intervals.percentile_interval(row - found[0]) for row in found[1:]]
    return _result(names, "map", count, scores, own_intervals, differences)


def _ranked(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class, from the highest score down: the samples, whether they have it, and where each one's ties end."""
    order = np.argsort(-scores.T, axis=1)
    ends = [row.searchsorted(row, "right") - 1 for row in np.take_along_axis(-scores.T, order, 1)]
    return order, np.take_along_axis(truth.T, order, 1), np.array(ends)


def _weighted_map(order: np.ndarray, truth: np.ndarray, ends: np.ndarray, times: np.ndarray) -> float:
    hits = times[order] * truth
    precisions = np.take_along_axis(hits.cumsum(1) / np.maximum(times[order].cumsum(1), 1), ends, 1)
    present = hits.any(1)
    return float(((precisions * hits).sum(1)[present] / hits.sum(1)[present]).mean()) if present.any() else np.nan


def _result(
    names: Sequence[str],
    metric: str,
    count: int,
    scores: Sequence[float],
    own: Sequence[intervals.Interval],
    differences: Sequence[intervals.Interval],
) -> dict[str, Any]:
    models: list[dict[str, Any]] = [
        {"name": name, "score": score, "interval": list(one)} for name, score, one in zip(names, scores, own)
    ]
    for model, (low, high) in zip(models[1:], differences):
        difference, span = model["score"] - scores[0], f"95% interval {100 * low:+.1f} to {100 * high:+.1f}"
        if low > 0 or high < 0:
            how = f"is {'better' if low > 0 else 'worse'} than {names[0]} by {100 * abs(difference):.1f}"
            meaning = "is more than noise"
        else:
            how = f"differs from {names[0]} by {100 * difference:+.1f}"
            meaning = "could be noise: these samples show no clear difference"
        verdict = f"{model['name']} {how} points ({span}), which {meaning}."
        model.update(difference=difference, difference_interval=[low, high], verdict=verdict)
    return {"metric": metric, "count": count, "models": models}
