"""Scoring several models on the same samples."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.tasks import FitConfig, FitSettings
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Splits
from maskwork.datasets.survey import Survey
from maskwork.errors import UserError
from maskwork.jobs.fit.adapting import beside, encoders_in
from maskwork.jobs.fit.encoder import architecture_for, for_input
from maskwork.jobs.fit.head import fit_linear
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.pixels import for_inference, seen_by, tile_of
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.compiling import for_each_model
from maskwork.jobs.use.evaluate import run_and_score, scored_source
from maskwork.jobs.use.features import without_head
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.precision import settled
from maskwork.jobs.use.probe import probe_encoder, probe_splits
from maskwork.notices import notices_once
from maskwork.tasks import task_named, task_of
from maskwork.tasks.comparison import compare_measures
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

POOLS = ("levels", "mean", "cls", "attentive")


class _Judged(NamedTuple):
    by: str  # what made the predictions
    scorer: Scorer
    bad_files: list[str]
    warnings: Sequence[str]


@notices_once()
def compare_models(
    models: Sequence[str | Path], data: Any, split: str | None, pool: str, metric: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    opened = [open_model(model) for model in models]
    targets = sorted({weights.spec.target or "class" for weights in opened})
    if len(targets) > 1:
        raise UserError(
            f"These models have the targets {' and '.join(targets)}, and can be compared only with their like."
        )
    task = task_named(targets[0])
    task.check_metric("metric", metric, task.compared_by)
    if pool not in POOLS:
        raise UserError(f"pool cannot be {pool!r}: it is {' or '.join(POOLS)}.")
    if pool != POOLS[0] and all(weights.spec.target for weights in opened):
        log.info("Not used, since all the models have heads: pool.")
    records = list(map(TrainingRecord.of, models))
    leading = next((record for record in records if record.config), records[0])  # encoders take its held-out samples

    def judge(model: str | Path, weights: Weights, record: TrainingRecord) -> _Judged:
        inference = Inference.resolve(settings, weights)
        if weights.spec.target:
            return _by_its_head(inference, model, weights, record, data, split)
        return _by_a_new_head(inference, weights, leading, data, split, pool)

    judged = for_each_model(judge, models, opened, records)
    common, source = _common([one.scorer for one in judged]), judged[0].scorer.source
    metric = task.deciding_metric(metric, source.targets.take(common[0]))
    measures = [one.scorer.measure(metric, indices) for one, indices in zip(judged, common)]
    groups = next((own[at] for one, at in zip(judged, common) if (own := one.scorer.source.groups) is not None), None)
    result = compare_measures(task, metric, [str(model) for model in models], measures, groups)
    for entry, one in zip(result["models"], judged):
        entry["judged_by"] = one.by
    return {
        **result,
        "warnings": list(dict.fromkeys(warning for one in judged for warning in one.warnings)),
        "bad_files": list(dict.fromkeys(name for one in judged for name in one.bad_files)),
    }


def _by_its_head(
    inference: Inference, model: str | Path, weights: Weights, record: TrainingRecord, data: Any, split: str | None
) -> _Judged:
    source, warnings, _ = scored_source(data, inference.settings, weights, record, split)
    weights = for_inference(weights, source, inference.settings)
    source = seen_by(weights.spec.encoder, source)
    scorer, found = run_and_score(inference, weights, record, source, f"Evaluating {model}")
    return _Judged(task_of(weights.spec).noun, scorer, found.bad_files, warnings)


def _by_a_new_head(
    inference: Inference, weights: Weights, record: TrainingRecord, data: Any, split: str | None, pool: str
) -> _Judged:
    """The one that `fit` would give it, unless the attentive probe is asked for."""
    (train, held), warnings = probe_splits(inference, weights, record, data, split, pool)
    if pool == "attentive":
        known, unknown, scorers = probe_encoder(inference, weights, Splits(train, held), pool)
        return _Judged("attentive probe", scorers[pool], known.bad_files + unknown.bad_files, warnings)
    config = FitConfig(**dict(inference.settings)).replace(data_path=data, pool=pool)
    frozen, adapted = encoders_in(weights, "cls" if pool == "cls" else "mean")
    old = frozen.spec.encoder
    survey = Survey.of(train, bool(tile_of(config, old, old.video)))
    frozen = for_input(frozen, architecture_for(old, train, survey, config, old.video, inference.store()), pool)
    model = frozen._replace(spec=frozen.spec.with_head(train.targets.names, pool))
    model = beside(model, adapted, survey, is_dense=False) if adapted else model
    assert held is not None
    sources = {"train": seen_by(frozen.spec.encoder, train), "validation": seen_by(frozen.spec.encoder, held)}
    checked = settled(inference, frozen, sources["train"])
    fitted = fit_linear(checked, without_head(model), model.spec, sources, FitSettings(), None, False)
    assert fitted.validation
    return _Judged("fitted head", fitted.validation, fitted.bad_files, warnings)


def _common(scorers: Sequence[Scorer]) -> list[np.ndarray]:
    """For each model, its indices of the samples that all were judged on. Runs may hold out different ones."""
    indices = [{one.source.name(index): index for index in np.flatnonzero(one.read).tolist()} for one in scorers]
    names = [name for name in indices[0] if all(name in own for own in indices)]
    if not names:
        raise UserError("The models have no held-out samples in common. Name some with --split, as in --split test.")
    if any(len(own) > len(names) for own in indices):
        most = max(map(len, indices))
        log.log(
            logging.WARNING if 2 * len(names) < most else logging.INFO,
            f"The models were not judged on the same samples, so only {len(names):,} of up to {most:,} are used.",
        )
    return [np.array([own[name] for name in names]) for own in indices]
