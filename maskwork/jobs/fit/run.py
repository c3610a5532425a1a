"""`fit` from start to end."""

from __future__ import annotations

import collections
import logging
import os
import time
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from maskwork.config.loading.layers import dump_config
from maskwork.config.schema.tasks import FitConfig
from maskwork.core.run import run_folder
from maskwork.core.weights.model_file import Weights, write_model_file
from maskwork.datasets.sources.links.find import with_sets
from maskwork.datasets.sources.links.memory import Memory
from maskwork.datasets.survey import Survey
from maskwork.errors import UserError
from maskwork.jobs.familiar import measured_familiar
from maskwork.jobs.fit import review
from maskwork.jobs.fit.adapting import adapt, beside, encoders_in, without_unused_encoder
from maskwork.jobs.fit.against_start import starting_weights
from maskwork.jobs.fit.cautions import what_is_not_scored, why_too_low
from maskwork.jobs.fit.data import FitData, open_fit_data
from maskwork.jobs.fit.encoder import architecture_for, for_input
from maskwork.jobs.fit.families import Alike
from maskwork.jobs.fit.head import fit_linear
from maskwork.jobs.fit.patches.anomalies import fit_anomalies
from maskwork.jobs.fit.patches.mask_head import fit_masks
from maskwork.jobs.models import encoder_of
from maskwork.jobs.prepare.pixels import seen_by, tile_of, tiling_of
from maskwork.jobs.thumbnails import save_thumbnail, with_pictures
from maskwork.jobs.train.summary import command_line, run_word
from maskwork.jobs.train.validation import outcomes
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.features import settled_for_head, without_head
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.precision import settled
from maskwork.tasks import task_for
from maskwork.tasks.comparison import compare_measures
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

_PAIRS_SHOWN = 12
_ON_PATCHES = {"mask": fit_masks, "anomaly": fit_anomalies}  # the targets whose head is not linear


def check_output(output: str | None) -> None:
    if not (output and os.path.lexists(path := Path(output).expanduser())):
        return
    if not path.is_dir():
        raise UserError(f"output {path} is a file. Name a folder.")
    taken = next((name for name in (run_folder.REVIEW, run_folder.FOLDS) if (path / name).exists()), None)
    if (taken := "run" if run_folder.holds_run(path) else taken) and not run_folder.is_unfinished_fit(path):
        raise UserError(f"{path} already holds a {taken}. Choose another --output: features are kept, so it is quick.")


def fit_run(config: FitConfig, model: Weights, inference: Inference) -> dict[str, Any]:
    started, task = time.monotonic(), task_for(config)
    start = starting_weights(config.encoder, model) if config.against_start else None
    pool, fit_head = ("levels", _ON_PATCHES[task.name]) if task.name in _ON_PATCHES else (config.pool, fit_linear)
    frozen, adapted = encoders_in(model, "cls" if pool == "cls" else "mean")
    if fit_head is fit_anomalies:  # whose memory is of one encoder, and whose distances leave no room for rounding
        frozen, adapted, inference = adapted or frozen, None, inference.exact()
    old = frozen.spec.encoder
    earlier = TrainingRecord.of(model.spec.adapted_from or config.encoder).start
    data = open_fit_data(config, old.video, earlier, tiling_of(config, old))
    in_tiles = bool(tile_of(config, old, data.video))
    survey = Survey.of(data.sources["train"], in_tiles) if config.data_path else Survey([])
    known = architecture_for(old, data.sources["train"], survey, config, data.video, inference.store())
    known, unlabelled = inference.group.gather(known)[0], None
    warnings: list[str] = []
    if config.unlabelled:
        adapted, unlabelled, warnings = adapt(config, adapted or frozen, known, data, survey, inference)
    sources = {name: seen_by(known, source, not config.data_path) for name, source in data.sources.items()}
    frozen, targets = for_input(frozen, known, pool), sources["train"].targets
    spec = frozen.spec.with_head(targets.names, pool, task.name).replace(target_facts=task.facts(targets))
    weights = Weights(spec, frozen.tensors, frozen.origin)
    if adapted:
        weights = beside(weights, adapted, survey, task.is_dense)
    height, width = known.input_size
    log.info("The frozen encoder sees each %s at %d x %d px.", "tile" if known.tile else "sample", width, height)

    checked = settled_for_head(inference, frozen, sources["train"])
    fitted = fit_head(checked, without_head(weights), weights.spec, sources, config, None, config.find_links)
    if second := weights.spec.adapted:
        weights, fitted = without_unused_encoder(weights, fitted, inference, sources, config)
    scorer, folds, alike = fitted.scorer, fitted.folds, fitted.alike
    duplicates = review.duplicates_that_matter(data, alike, known)
    result = {**scorer.result(), "folds": int(folds.max()) + 1}
    warnings += what_is_not_scored(config.encoder, data, alike)
    too_low = why_too_low(targets, fitted.rows, folds) if fit_head is fit_linear else []
    result["warnings"] = [*warnings, *result["warnings"], *too_low]
    metric = task.metric(task.fit_metric(targets))
    score = result if f"{metric.key}_interval" in result else scorer.with_interval(metric)
    reasons = [review.WRONG_LABEL] * len(result["suspects"]) + [one.reason for one in duplicates]
    summary = {
        "task": "fit",
        "status": "finished",
        "device": inference.execution.device,
        "precision": checked.execution.products,
        "input_size": list(weights.spec.encoder.input_size),
        **task.summary(result),
        "metric": metric.key,
        "score": score[metric.key],
        "interval": score.get(f"{metric.key}_interval"),
        "folds": result["folds"],
        "train_count": len(fitted.rows),
        "computed": fitted.computed,
        "to_review": dict(collections.Counter(reasons)),
        "warnings": result["warnings"],
        "bad_files": fitted.bad_files,
        "data_fingerprint": sources["train"].fingerprint,
    }
    if alike and alike.plain:
        plain = alike.plain.measure(metric.key, np.flatnonzero(alike.plain.read)).value
        summary["families"] = {"count": result["groups"], "score_without": plain}
    if fitted.validation:
        summary["validation"] = task.summary(fitted.validation.result())

    def against(scorers: Sequence[Scorer], *names: str) -> dict[str, Any]:
        tested, groups = np.flatnonzero(scorer.read), scorer.source.groups
        measures = [one.measure(metric.key, tested) for one in scorers]
        return compare_measures(
            task, metric.key, names, measures, None if groups is None else groups[tested], in_folds=True
        )

    if second:
        comparison = against(fitted.trial, "the frozen encoder", "With the unlabelled images, the model")
        summary["adapted"] = {
            "share": fitted.share,
            "input_size": list(second.encoder.input_size),
            "gain": comparison["models"][1]["difference"],
            "gain_interval": comparison["models"][1]["difference_interval"],
            "comparison": comparison,
            "unlabelled": unlabelled,
        }
    elif fitted.trial:
        comparison = against(fitted.trial, "the plain head", "The head over patches")
        summary["patches"] = {"share": fitted.share, "comparison": comparison}
    if start and second:
        summary["against_start"] = against(fitted.trial, "its start", f"{config.encoder} beside its start")
    elif start:
        before, train = for_input(encoder_of(start), known, pool), {"train": sources["train"]}
        first = fit_head(settled(inference, before, sources["train"]), [before], spec, train, config, folds).scorer
        summary["against_start"] = against([first, scorer], "its start", config.encoder)
    weights = weights._replace(
        spec=weights.spec.replace(**fitted.stored), tensors={**weights.tensors, **fitted.tensors}
    )
    if known.video and config.num_clips > 1:
        weights.tensors.update(measured_familiar(checked, weights, [scorer.source], config.seed))

    def write() -> dict[str, Any]:
        with run_folder.claimed(Path(config.output).expanduser() if config.output else None, "fit") as path:
            check_output(str(path))
            summary.update(output=str(path), review=str(path / run_folder.REVIEW), next=_next_step(config, data, path))
            run_folder.begin_fit(path, dump_config(config.as_stored()))
            _write_findings(path, result, scorer, duplicates, review.families_in(alike, scorer.source))
            review.write_folds(path / run_folder.FOLDS, fitted, data)
            _write_model(path, data, weights, alike, earlier.memory)
            run_folder.write_summary(path, {**summary, "seconds": time.monotonic() - started})
        return {**summary, "seconds": time.monotonic() - started}

    return inference.group.on_writer(write)


def _write_findings(
    path: Path,
    result: dict[str, Any],
    scorer: Scorer,
    duplicates: Sequence[review.Duplicate],
    families: Sequence[Sequence[review.Sample]],
) -> None:
    def shown(name: str, sample: review.Sample) -> dict[str, Any]:
        thumbnail = save_thumbnail(path, name, sample.source, sample.at, scorer.spec.encoder.video)
        return {**sample.as_record(), "picture": thumbnail}

    review.write_review(path / run_folder.REVIEW, result["suspects"], duplicates)
    pairs = [
        {"reason": reason, "samples": [shown(f"pair-{place:02}-{side}.jpg", one) for side, one in enumerate(pair)]}
        for place, (reason, *pair) in enumerate(duplicates[:_PAIRS_SHOWN])
    ]
    findings = {**with_pictures(path, scorer, result), "duplicates": pairs, "outcomes": outcomes(scorer)}
    findings["families"] = [
        [shown(f"family-{place:02}-{at}.jpg", one) for at, one in enumerate(own)] for place, own in enumerate(families)
    ]
    run_folder.write_validation(path, {**result, **findings})


def _write_model(path: Path, data: FitData, weights: Weights, alike: Alike | None, earlier: Memory) -> None:
    """The manifest comes first, so that the model never stands without it."""
    if data.division:
        catalog = with_sets(data.division.catalog, data.rows, alike.sets) if alike else data.division.catalog
        data.division._replace(catalog=catalog).manifest(earlier).write(path / run_folder.SAMPLES)
    write_model_file(path / run_folder.MODEL, weights)


def _next_step(config: FitConfig, data: FitData, path: Path) -> str:
    if "test" in data.sources and isinstance(config.data_path, str) and data.sources["test"].targets.labelled().any():
        return command_line("evaluate", run_word(path), "--data_path", config.data_path, "--split", "test")
    return command_line("report", run_word(path))
