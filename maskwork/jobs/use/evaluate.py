"""Evaluating a stored model, on any back end."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

from maskwork.config.schema.tasks import EvaluateConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.backends import choose_device
from maskwork.core.run.run_folder import BEST
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.reading.catalog import CatalogSource
from maskwork.datasets.sources.reading.spelled import cells_by
from maskwork.datasets.targets.columns import Column
from maskwork.errors import Problems, UserError
from maskwork.jobs.models import open_with_head
from maskwork.jobs.prepare.data import check_one_source
from maskwork.jobs.prepare.pixels import for_inference, seen_by
from maskwork.jobs.prepare.settings import load_settings
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.inference import Inference, scored
from maskwork.jobs.use.predictions import Predictions, unfamiliar_warning
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer

_IPU_LAYOUT = ("pipeline", "batch_size", "precision", "memory_proportion")

log = logging.getLogger(__name__)


def evaluate_model(
    model: str | Path,
    opened: Weights | None,
    settings: Mapping[str, Any],
    split: str | None,
    print_freq: int = 0,
    by: str | None = None,
) -> dict[str, Any]:
    """`opened` has the model's weights, if they are at hand. With `print_freq`, progress is logged as in training."""
    problems, weights = Problems(), open_with_head(model, opened)
    spec, record = weights.spec, TrainingRecord.of(model)
    trained = record.config
    config = load_settings(EvaluateConfig, settings, problems)
    with problems.collect():
        check_one_source(config.data_path, config.generated_data)
    with problems.collect():
        device = choose_device(config)
    if by is not None and not config.data_path:
        problems.add("by names a column of the data. Give --data_path, or leave it out.")
    problems.raise_any()
    on_ipu = device.startswith("ipu")
    if trained:
        inherited = {"num_clips", "generated_length", *(_IPU_LAYOUT if trained.on_ipu and on_ipu else ())}
        config = config.replace(**{name: getattr(trained, name) for name in inherited - config.model_fields_set})

    with Inference.together(config, spec.encoder.depth) as inference:
        if config.data_path:
            source, warnings, cells = scored_source(config.data_path, config, weights, record, split, by)
        else:
            source, warnings, cells = _generated(config, weights, split), [], None
        weights = for_inference(weights, source if config.data_path else None, config)
        source = seen_by(weights.spec.encoder, source, generated=not config.data_path)
        scorer, found = run_and_score(inference, weights, record, source, "Evaluating", print_freq)
    result = scorer.result()
    if found.flags_samples:
        result["unfamiliar"] = int(found.unfamiliar[scorer.read].sum())
        warnings += unfamiliar_warning(int(found.unfamiliar[scorer.usual].sum()), int(scorer.usual.sum()))
    if cells:
        result["by"] = {"column": cells.heading, "values": scorer.by_value(cells, task_of(spec).metrics_by_value())}
    return {**result, "warnings": warnings + result["warnings"], "bad_files": found.bad_files}


def run_and_score(
    inference: Inference, weights: Weights, record: TrainingRecord, source: Source, title: str, print_freq: int = 0
) -> tuple[Scorer, Predictions]:
    found = Predictions(inference, weights, source, record.is_fitted)
    parts = found.in_any_order(title, 0 if task_of(weights.spec).is_dense else print_freq)
    return scored(parts, source, weights.spec), found


def scored_source(
    data: Any, given: LayoutSettings, weights: Weights, record: TrainingRecord, split: str | None, by: str | None = None
) -> tuple[Source, list[str], Column | None]:
    """The samples that a model with a head is scored on, warnings, and the samples' cells in the column `by`."""
    names = weights.spec.outputs
    unnamed = weights.is_foreign and names == tuple(map(str, range(len(names))))
    selection = record.select(data, given, weights.spec)
    cells = None if by is None else cells_by(selection.catalog, str(by))
    is_chosen = Path(weights.origin).name == BEST and record.is_at(data)
    if is_chosen and split is None and selection.catalog.targets.labelled()[selection.splits["test"]].any():
        log.info("The validation split chose these weights, so the %s split is used.", split := "test")
    source, warnings = selection.scored(split, names, unnamed)
    if (
        is_chosen
        and split in (None, "validation")
        and (len(selection.splits["validation"]) or selection.held_regions())
    ):
        warnings.append(f"The score is too high: {weights.origin} was chosen as the best on these same samples.")
    if cells is None:
        return source, warnings, None
    if not isinstance(source, CatalogSource):
        raise UserError("The regions of one image are scored, and they share every column. Leave out --by.")
    return source, warnings, cells.take(source.rows)


def _generated(config: EvaluateConfig, weights: Weights, split: str | None) -> Source:
    spec = weights.spec
    classes = len(spec.outputs) if len(spec.outputs) > 1 else None
    splits = generated_splits(config.generated_length, spec.encoder.video, classes, task_of(spec).targets)
    if tuple(splits.train.targets.names) != spec.outputs:
        raise UserError(f"{weights.origin} was not trained on generated data. Give --data_path instead.")
    if split not in (None, *splits._fields):
        raise UserError(f"Generated data has no split {split!r}. Give --split train or validation.")
    return getattr(splits, split or "validation")
