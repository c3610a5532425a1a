"""`probe`: what frozen features are worth."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.core.measure import probes
from maskwork.datasets.sources.generated import generated_splits
from maskwork.errors import UserError
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare.data import check_one_source
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.compiling import stops_once_compiled
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.probe import probe_encoder, probe_splits
from maskwork.tasks.classes.one_label import BALANCED_ACCURACY, TOP1


@stops_once_compiled
def probe(
    model: str | Path,
    data_path: Any = None,
    *,
    pool: str = "mean",
    generated_data: bool = False,
    generated_length: int = 200,
    split: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The accuracy of nearest neighbours and of a linear classifier, on the `split` that `evaluate` would take.

    `pool="attentive"` adds a classifier that learns how to pool the tokens.
    """
    check_one_source(data_path, generated_data)
    if generated_length < 2:
        raise UserError("generated_length must be at least 2.")
    weights = open_model(model)
    options = Inference.resolve(settings, weights)
    warnings: list[str] = []
    if generated_data:
        if split not in (None, "validation"):
            raise UserError(f"Generated data has no split {split!r} to judge a probe on. Leave out --split.")
        splits = generated_splits(generated_length, weights.spec.encoder.video)
    else:
        splits, warnings = probe_splits(options, weights, TrainingRecord.of(model), data_path, split, pool)
    train, held, scorers = probe_encoder(options, weights, splits, pool, generated_data)
    return {
        **{
            f"{name}_{key}": value
            for name, scorer in scorers.items()
            for metric in (TOP1, BALANCED_ACCURACY)
            for key, value in scorer.with_interval(metric).items()
        },
        "count": len(held.indices),
        "train_count": len(train.indices),
        "warnings": warnings,
        "effective_rank": probes.feature_health(held.values)["effective_rank"],
        "bad_files": train.bad_files + held.bad_files,
    }
