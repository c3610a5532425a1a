"""Quantising an ONNX export, and finding what that costs on the user's own samples."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor

from maskwork.config.schema.training import LayoutSettings
from maskwork.core.interchange.onnx_int8 import quantise
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.reading.together import parts_of
from maskwork.datasets.sources.splitting.select_splits import Selection
from maskwork.errors import UserError
from maskwork.jobs.models import views_of
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.tasks import task_of
from maskwork.wording import pluralise

_SAMPLES, _DENSE_SAMPLES, _FEWEST = 200, 24, 10
_LEAST_AGREEMENT = 0.95


def trial_samples(model: str | Path, spec: ModelSpec, data: Any) -> tuple[Source, str]:
    """With what to call them. Samples that the model was trained on agree more easily, so they are left out."""
    record, needed = TrainingRecord.of(model), _FEWEST if spec.target and not task_of(spec).is_dense else 1
    if data is None and record.config and os.path.exists(parts_of(record.config.data_path or "")[0]):
        data = record.config.data_path
    if data is None and (not spec.target or (record.config and record.config.generated_data)):
        made = generated_splits(_SAMPLES, spec.encoder.video).validation
        assert made is not None
        return seen_by(spec.encoder, made, generated=True), "generated"
    cure = f"Give {needed} or more with --data_path; they need no labels."
    if data is None:
        raise UserError(f"The quantised model is checked on real samples, and those of {model} are not at hand. {cure}")
    try:
        selection = record.select(data, LayoutSettings(), spec, labelled=record.config is not None)
    except UserError:
        selection = record.select(data, LayoutSettings(), spec, labelled=False)
        selection = Selection.of(selection.catalog, selection.how, record.manifest)
    trained = selection.trained
    rows = np.arange(len(selection.catalog)) if trained is None else np.flatnonzero(~trained)
    if len(rows) < needed:
        raise UserError(
            "The quantised model is checked on samples that it was not trained on, and "
            f"{selection.catalog.listing.origin} has {len(rows)}. {cure}"
        )
    chosen = np.sort(rows[Draws("quantise").permutation(len(rows))[0][:_SAMPLES]])
    return seen_by(spec.encoder, selection.catalog.source(chosen)), "given" if trained is None else "held-out"


def quantise_export(file: Path, spec: ModelSpec, samples: Source, kind: str) -> dict[str, Any]:
    most = _DENSE_SAMPLES if spec.target and task_of(spec).is_dense else _SAMPLES
    figures, before, after = quantise(file, _pixels(EvaluationFeed(samples, views_of(spec.encoder), 1.0), most))
    agreement, meaning = _agreement(spec, torch.from_numpy(before), torch.from_numpy(after))
    if not agreement >= _LEAST_AGREEMENT:
        raise UserError(
            f"On {pluralise(len(after), f'{kind} sample')}, the quantised model and the original agree only to "
            f"{agreement:.1%} ({meaning}), and {_LEAST_AGREEMENT:.0%} is needed. Nothing was written. Export without "
            "--quantize."
        )
    return {**figures, "agreement": agreement, "agreement_meaning": meaning, "count": len(after), "samples": kind}


def _agreement(spec: ModelSpec, before: Tensor, after: Tensor) -> tuple[float, str]:
    """Of two forms of a model on the same samples, and what that figure is. 1 is complete."""
    if not spec.target:
        return float(torch.cosine_similarity(before, after).mean()), "the cosine of their features"
    if (task := task_of(spec)).is_dense:
        classes = torch.stack([before.max(1).indices, after.max(1).indices]).flatten(1)
        counted = classes != classes[0].bincount().argmax()  # or a large background would hide the loss of a class
        differing = int((counted & (classes[0] != classes[1])).sum())
        return 1 - differing / max(1, int(counted.sum())), "the share of the same pixels, outside the largest class"
    answer = next(iter(task.named_outputs(before[0])))
    before, after = (torch.stack([task.named_outputs(raw)[answer] for raw in own]) for own in (before, after))
    if not before.is_floating_point():
        return float(np.mean(list(map(torch.equal, before, after)))), "the share with the same answer"
    difference = (before - after).abs() / before.std(0, unbiased=False).clamp(min=1e-12)
    return 1 - float(difference.mean()), "1 less the mean difference, in standard deviations of the predictions"


def _pixels(feed: EvaluationFeed, most: int) -> Iterator[np.ndarray]:
    is_read = False
    for number in np.linspace(0, len(feed) - 1, min(len(feed), most)).astype(int).tolist():
        batch = feed.collate([number])
        feed.bad_files.add(batch["bad"].tolist())
        if batch["valid"][0]:
            is_read = True
            yield batch["pixels"][0].float().numpy()
    if not is_read:
        raise UserError("None of the samples for checking the quantised model can be read. Give another --data_path.")
