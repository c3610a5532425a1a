"""How often a classifier is right."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from maskwork.datasets.sources.base import Source
from maskwork.jobs.inference import Outputs

_MISTAKES = 24


def score(found: Outputs, classes: Sequence[str], source: Source) -> dict[str, Any]:
    """`confusion[i][j]` counts the samples of class i that were taken for class j."""
    labels, count = found.labels, len(found.labels)
    confidence, predicted = found.values.softmax(1).max(1)
    in_top5 = (found.values.topk(min(5, len(classes))).indices == labels[:, None]).any(1)
    confusion = torch.bincount(labels * len(classes) + predicted, minlength=len(classes) ** 2).view(len(classes), -1)
    right, totals, guesses = confusion.diag().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist()
    wrong = (predicted != labels).nonzero()[:, 0]
    return {
        "top1": sum(right) / count,
        "top5": int(in_top5.sum()) / count,
        "count": count,
        "classes": list(classes),
        "per_class": {
            name: {"count": n, "top1": hits / n if n else None, "precision": hits / said if said else None}
            for name, hits, n, said in zip(classes, right, totals, guesses)
        },
        "confusion": confusion.tolist(),
        "mistakes": [
            {
                "index": int(found.indices[row]),
                "path": source.name(int(found.indices[row])),
                "label": classes[int(labels[row])],
                "predicted": classes[int(predicted[row])],
                "probability": float(confidence[row]),
            }
            for row in wrong[confidence[wrong].argsort(descending=True)[:_MISTAKES]]
        ],
        "bad_files": found.bad_files,
    }
