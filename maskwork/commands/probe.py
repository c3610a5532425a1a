"""`probe`: what frozen features are worth."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from maskwork.core.measure import probes
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.generated import generated_splits
from maskwork.errors import UserError
from maskwork.jobs.data import check_one_source
from maskwork.jobs.inference import Inference
from maskwork.jobs.models import open_model
from maskwork.jobs.probing import probe_encoder


def probe(
    model: str | Path,
    data_path: Any = None,
    *,
    pool: str = "mean",
    generated_data: bool = False,
    generated_length: int = 200,
    **settings: Any,
) -> dict[str, Any]:
    """The validation accuracy of nearest neighbours and of a linear classifier, on features extracted once.

    `pool="attentive"` adds a classifier that learns how to pool the tokens.
    """
    check_one_source(data_path, generated_data)
    if generated_length < 2:
        raise UserError("generated_length must be at least 2.")
    options = Inference.resolve(settings)
    weights = open_model(model)
    if generated_data:
        splits = generated_splits(generated_length, weights.spec.encoder.video)
    else:
        splits = discover.open_splits(data_path, options.reading(weights), labelled=True)
    train, held, predictions = probe_encoder(options, weights, splits, pool, generated_data)
    return {
        **{f"{name}_top1": probes.accuracy(found, held.labels) for name, found in predictions.items()},
        "count": len(held.labels),
        "train_count": len(train.labels),
        "effective_rank": probes.feature_health(held.values)["effective_rank"],
        "bad_files": train.bad_files + held.bad_files,
    }
