"""`embed`: frozen features, in a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from maskwork.datasets.sources import discover
from maskwork.files import atomic_path, output_file
from maskwork.jobs.inference import Inference
from maskwork.jobs.models import encoder_of, open_model
from maskwork.jobs.pixels import for_inference, seen_by


def embed(
    model: str | Path,
    data_path: Any,
    output: str | Path | None = None,
    *,
    pool: str = "mean",
    split: str = "all",
    **settings: Any,
) -> dict[str, Any]:
    """The `paths` and `features` of a split of `data_path`: in the .npz file `output`, or else in the result."""
    options, target = Inference.resolve(settings), output_file(output, ".npz") if output is not None else None
    encoder = encoder_of(open_model(model), pool)
    source = discover.open_split(data_path, options.reading(encoder), split)
    encoder = for_inference(encoder, source, options.settings)
    found = options.run(encoder, seen_by(encoder.spec.encoder, source), "Embedding")
    paths, features = np.array([source.name(i) for i in found.indices.tolist()]), found.values.numpy()
    result = {"count": len(features), "width": features.shape[1], "bad_files": found.bad_files}
    if target is None:
        return {"paths": paths, "features": features, **result}
    with atomic_path(target) as partial, open(partial, "wb") as file:
        np.savez(file, paths=paths, features=features)
    return {"output": str(target), **result}
