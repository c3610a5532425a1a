"""`embed` and `probe`: frozen features, and what they are worth."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from maskwork.config.schema.tasks import InferenceSettings
from maskwork.core.interchange import open_weights
from maskwork.core.measure import probes
from maskwork.core.models.vit import VisionTransformer
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import generated_splits
from maskwork.errors import UserError
from maskwork.files import atomic_path, output_file
from maskwork.jobs.data import cache_path, check_one_source
from maskwork.jobs.inference import Outputs, inference_settings, run_on_host


def check_pool(encoder: VisionTransformer, pool: str) -> None:
    if pool not in ("mean", "cls"):
        raise UserError(f"pool cannot be {pool!r}: it is mean or cls.")
    if pool == "cls" and not encoder.prefix:
        raise UserError("This encoder has no class token. Use the pool mean.")


def extract(
    encoder: VisionTransformer,
    source: Source,
    settings: InferenceSettings,
    pool: str = "mean",
    title: str | None = None,
) -> Outputs:
    """Features from every patch of the evaluation crop, in float32, so they are the same each time."""
    check_pool(encoder, pool)
    encoder.to(settings.device)
    return run_on_host(
        lambda pixels: encoder.pool(encoder(pixels), pool), encoder.architecture, source, settings, title
    )


def embed(
    model: str | Path, data_path: str | Path, output: str | Path, *, pool: str = "mean", **settings: Any
) -> dict[str, Any]:
    """Write the `paths` and `features` of everything in `data_path` to an .npz file."""
    options, target = inference_settings(settings), output_file(output, ".npz")
    encoder = open_weights(model).build().feature_encoder()
    source = discover.open_all(data_path, video=encoder.architecture.video, cache_dir=cache_path(options.cache_dir))
    found = extract(encoder, source, options, pool, "Embedding")
    with atomic_path(target) as partial, open(partial, "wb") as file:
        np.savez(file, paths=np.array([source.name(i) for i in found.indices.tolist()]), features=found.values.numpy())
    return {
        "output": str(target),
        "count": len(found.values),
        "width": found.values.shape[1],
        "bad_files": found.bad_files,
    }


def probe(
    model: str | Path,
    data_path: str | Path | None = None,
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
    options = inference_settings(settings)
    encoder = open_weights(model).build().feature_encoder()
    video = encoder.architecture.video
    if data_path:
        splits = discover.open_splits(data_path, video=video, labelled=True, cache_dir=cache_path(options.cache_dir))
    else:
        splits = generated_splits(generated_length, video)
    assert splits.validation is not None
    train = extract(encoder, splits.train, options, pool, "Training features")
    held = extract(encoder, splits.validation, options, pool, "Validation features")
    tensors = [tensor.to(options.device) for tensor in (train.values, train.labels, held.values)]
    return {
        "knn_top1": probes.accuracy(probes.knn_predict(*tensors).cpu(), held.labels),
        "linear_top1": probes.accuracy(probes.linear_predict(*tensors).cpu(), held.labels),
        "count": len(held.labels),
        "train_count": len(train.labels),
        "effective_rank": probes.feature_health(held.values)["effective_rank"],
        "bad_files": train.bad_files + held.bad_files,
    }
