"""Quantising an ONNX export, and finding what that costs on the user's own samples."""

from __future__ import annotations

import logging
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
from maskwork.errors import UserError
from maskwork.jobs.models import views_of
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.tasks import task_of

log = logging.getLogger(__name__)

_SAMPLES, _DENSE_SAMPLES = 200, 24


def trial_samples(model: str | Path, spec: ModelSpec, data: Any) -> tuple[Source, str]:
    """With what to call them. Samples that the model was trained on agree more easily, so others come first."""
    record = TrainingRecord.of(model)
    if data is None and record.config and os.path.exists(record.config.data_path or ""):
        data = record.config.data_path
    if data is None:
        log.warning("The quantised model is checked on generated samples. Give --data_path to check it on your own.")
        return seen_by(spec.encoder, generated_splits(32, spec.encoder.video).train, generated=True), "generated"
    try:
        selection = record.select(data, LayoutSettings(), spec, labelled=record.config is not None)
    except UserError:
        selection = record.select(data, LayoutSettings(), spec, labelled=False)
    rows, kind = np.arange(len(selection.catalog)), "given"
    if selection.trained is not None:
        rows, kind = (rows, "training") if selection.trained.all() else (rows[~selection.trained], "held-out")
    chosen = np.sort(rows[Draws("quantise").permutation(len(rows))[0][:_SAMPLES]])
    return seen_by(spec.encoder, selection.catalog.source(chosen)), kind


def quantise_export(file: Path, spec: ModelSpec, samples: Source, kind: str) -> dict[str, Any]:
    most = _DENSE_SAMPLES if spec.target and task_of(spec).is_dense else _SAMPLES
    figures, before, after = quantise(file, _pixels(EvaluationFeed(samples, views_of(spec.encoder), 1.0), most))
    agreement, meaning = _agreement(spec, torch.from_numpy(before), torch.from_numpy(after))
    if not agreement >= 0.95:
        log.warning("The quantised model differs much from the original. Export without --quantize.")
    return {**figures, "agreement": agreement, "agreement_meaning": meaning, "count": len(after), "samples": kind}


def _agreement(spec: ModelSpec, before: Tensor, after: Tensor) -> tuple[float, str]:
    """Of two forms of a model on the same samples, and what that figure is. 1 is complete."""
    if not spec.target:
        return float(torch.cosine_similarity(before, after).mean()), "the cosine of their features"
    if (task := task_of(spec)).is_dense:
        is_same = before.max(1).indices == after.max(1).indices
        return float(is_same.float().mean()), "the share of the pixels with the same class"
    answer = next(iter(task.named_outputs(before[0])))
    before, after = (torch.stack([task.named_outputs(raw)[answer] for raw in own]) for own in (before, after))
    if not before.is_floating_point():
        return float(np.mean(list(map(torch.equal, before, after)))), "the share with the same answer"
    difference = (before - after).abs() / before.std(0, unbiased=False).clamp(min=1e-12)
    return 1 - float(difference.mean()), "1 less the mean difference, in standard deviations of the predictions"


def _pixels(feed: EvaluationFeed, most: int) -> Iterator[np.ndarray]:
    for number in np.linspace(0, len(feed) - 1, min(len(feed), most)).astype(int).tolist():
        batch = feed.collate([number])
        feed.bad_files.add(batch["bad"].tolist())
        if batch["valid"][0]:
            yield batch["pixels"][0].float().numpy()
