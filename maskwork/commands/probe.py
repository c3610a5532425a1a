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
from maskwork.jobs.models import encoder_of, open_model
from maskwork.jobs.pixels import for_generated, for_inference


def probe(
    model: str | Path,
    data_path: Any = None,
    *,
    pool: str = "mean",
    generated_data: bool = False,
    generated_length: int = 200,
    **settings: Any,
) -> dict[str, Any]:
    """The validation accuracy of nearest neighbours and of a linear classifier, on features extracted once."""
    check_one_source(data_path, generated_data)
    if generated_length < 2:
        raise UserError("generated_length must be at least 2.")
    options = Inference.resolve(settings)
    encoder = encoder_of(open_model(model), pool)
    if generated_data:
        splits = generated_splits(generated_length, encoder.spec.encoder.video)
    else:
        splits = discover.open_splits(data_path, options.reading(encoder), labelled=True)
    encoder = for_inference(encoder, None if generated_data else splits.train, options.settings)
    profile = encoder.spec.encoder.profile
    splits = splits.through(for_generated(profile) if generated_data else profile)
    assert splits.validation is not None
    train = options.run(encoder, splits.train, "Training features")
    held = options.run(encoder, splits.validation, "Validation features")
    tensors = [tensor.to(options.execution.device) for tensor in (train.values, train.labels, held.values)]
    return {
        "knn_top1": probes.accuracy(probes.knn_predict(*tensors).cpu(), held.labels),
        "linear_top1": probes.accuracy(probes.linear_predict(*tensors).cpu(), held.labels),
        "count": len(held.labels),
        "train_count": len(train.labels),
        "effective_rank": probes.feature_health(held.values)["effective_rank"],
        "bad_files": train.bad_files + held.bad_files,
    }
