"""`embed`: frozen features, in a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np

from maskwork.datasets.sources.containers.torch_dataset import as_samples
from maskwork.files import atomic_path, output_file
from maskwork.jobs.fit.encoder import as_fitted, at_input_size, for_input
from maskwork.jobs.models import encoder_of, open_model
from maskwork.jobs.prepare.pixels import for_inference, seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.compiling import stops_once_compiled
from maskwork.jobs.use.features import embedded
from maskwork.jobs.use.inference import Inference


@stops_once_compiled
def embed(
    model: str | Path,
    data_path: Any,
    output: str | Path | None = None,
    *,
    pool: str = "mean",
    split: str = "all",
    input_size: int | Sequence[int] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The `paths` and `features` of a split of `data_path`: in the .npz file `output`, or else in the result."""
    target, weights = output_file(output, ".npz") if output is not None else None, open_model(model)
    options, encoder = Inference.resolve(settings, weights), encoder_of(weights, pool)
    if input_size is not None:
        encoder = at_input_size(encoder, input_size)
    data = as_samples(data_path, encoder.spec.encoder.profile)
    source = TrainingRecord.of(model).open_split(data, options.settings, weights.spec, split)
    encoder = for_inference(encoder, source, options.settings)
    if (known := encoder.spec.encoder).eval_view == "whole":
        encoder = for_input(encoder, as_fitted(known, known.input_size), pool)
    seen = seen_by(encoder.spec.encoder, source)
    found = embedded(options, encoder, seen, "Embedding")
    paths, features = np.array([source.name(i) for i in found.indices.tolist()]), found.values.numpy()
    result = {"count": len(features), "width": features.shape[1], "bad_files": found.bad_files}
    if target is None:
        return {"paths": paths, "features": features, **result}
    with atomic_path(target) as partial, open(partial, "wb") as file:
        np.savez(file, paths=paths, features=features)
    return {"output": str(target), **result}
