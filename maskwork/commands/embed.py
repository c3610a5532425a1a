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
    model: str | Path, data_path: Any, output: str | Path, *, pool: str = "mean", **settings: Any
) -> dict[str, Any]:
    """Write the `paths` and `features` of everything in `data_path` to an .npz file."""
    options, target = Inference.resolve(settings), output_file(output, ".npz")
    encoder = encoder_of(open_model(model), pool)
    source = discover.open_all(data_path, options.reading(encoder))
    encoder = for_inference(encoder, source, options.settings)
    found = options.run(encoder, seen_by(encoder.spec.encoder, source), "Embedding")
    with atomic_path(target) as partial, open(partial, "wb") as file:
        np.savez(file, paths=np.array([source.name(i) for i in found.indices.tolist()]), features=found.values.numpy())
    return {
        "output": str(target),
        "count": len(found.values),
        "width": found.values.shape[1],
        "bad_files": found.bad_files,
    }
