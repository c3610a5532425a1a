"""`predict`: what a classifier says of some files."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from maskwork.datasets.sources import discover
from maskwork.errors import UserError
from maskwork.jobs.inference import Inference
from maskwork.jobs.models import open_classifier
from maskwork.jobs.pixels import for_inference, seen_by


def predict(model: str | Path, files: Sequence[str | Path], *, top: int = 5, **settings: Any) -> dict[str, Any]:
    """The `top` likeliest classes of each file, with their probabilities."""
    if top < 1:
        raise UserError("top must be at least 1.")
    options, weights = Inference.resolve({"max_bad_share": 1.0, **settings}), open_classifier(model)
    classes = weights.spec.classes
    source = discover.open_files([str(file) for file in files], video=weights.spec.encoder.video)
    weights = for_inference(weights, source, options.settings)
    found = options.run(weights, seen_by(weights.spec.encoder, source), "Predicting")
    best = found.values.softmax(1).topk(min(top, len(classes)))
    predictions = [
        {
            "path": source.name(index),
            "class": classes[labels[0]],
            "probabilities": {classes[c]: p for c, p in zip(labels, odds)},
        }
        for index, labels, odds in zip(found.indices.tolist(), best.indices.tolist(), best.values.tolist())
    ]
    return {"predictions": predictions, "bad_files": found.bad_files}
