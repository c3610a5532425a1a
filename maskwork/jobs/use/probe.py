"""Probes of a frozen encoder: what nearest neighbours and small classifiers make of its features."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.config.schema.tasks import VALIDATION_SHARE
from maskwork.core.measure import probes
from maskwork.core.measure.attentive import attentive_predict
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source, Splits
from maskwork.datasets.sources.splitting.division import divide_labelled
from maskwork.datasets.targets.classes import Classes
from maskwork.errors import UserError
from maskwork.jobs.fit.redivide import with_families
from maskwork.jobs.models import encoder_of
from maskwork.jobs.prepare.pixels import for_inference, seen_by
from maskwork.jobs.training_record import TrainingRecord
from maskwork.jobs.use.features import pooled_features, stored_tokens
from maskwork.jobs.use.inference import Inference, Outputs
from maskwork.jobs.use.precision import settled
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer

POOLS = ("mean", "cls", "attentive")


class Probed(NamedTuple):
    train: Outputs
    held: Outputs
    scorers: dict[str, Scorer]  # of the held-out samples, by the probe's name


def probe_splits(
    inference: Inference, weights: Weights, record: TrainingRecord, data: Any, split: str | None, pool: str
) -> tuple[Splits, list[str]]:
    """What a probe learns from and what judges it, with warnings. It is never judged on what `record` trained on."""
    if split not in (None, "validation", "test"):
        raise UserError(
            f"An encoder's probe learns from the training split, so split cannot be {split!r}. Give validation or test."
        )
    spec, pool = encoder_of(weights).spec, "cls" if pool == "cls" else "mean"
    selection = record.select(data, inference.settings, spec)
    catalog, split = selection.catalog, split or selection.usual_split()
    if not isinstance(catalog.targets, Classes):
        raise UserError(
            "The probes take one class for each sample. Use `maskwork finetune`, or name one --label_column."
        )
    held = np.zeros(0, int)
    warnings: list[str] = []
    if split == "test" or len(selection.splits["validation"]):
        with_links, held, warnings = selection.scored_rows(split)
        catalog = with_links if selection.manifest else catalog
    division = divide_labelled(catalog, selection.how, held, start=record.start)
    splits = division.splits()
    encoder = for_inference(encoder_of(weights, pool), splits.train, inference.settings, learns=True)
    spec = encoder.spec.with_head(division.names, pool)
    inference = settled(inference, encoder, seen_by(spec.encoder, splits.train))
    again = with_families(inference, encoder, spec, division, selection.how, VALIDATION_SHARE, record.start, False)
    return again.splits() if again else splits, warnings


def probe_encoder(inference: Inference, weights: Weights, splits: Splits, pool: str, generated: bool = False) -> Probed:
    if pool not in POOLS:
        raise UserError(f"pool cannot be {pool!r}: it is {' or '.join(POOLS)}.")
    encoder = encoder_of(weights, "mean" if pool == "attentive" else pool)
    encoder = for_inference(encoder, None if generated else splits.train, inference.settings, learns=True)
    assert splits.validation is not None
    known, unknown = (seen_by(encoder.spec.encoder, one, generated) for one in (splits.train, splits.validation))
    inference, device = settled(inference, encoder, known), "cuda" if inference.execution.device == "cuda" else "cpu"
    sources, predictions = {"Training features": known, "Validation features": unknown}, {}
    if pool == "attentive":
        with stored_tokens(inference, encoder, sources) as ((train, tokens), (held, queries)):
            predictions["attentive"] = attentive_predict(tokens, classes_of(known, train), queries, device)
    else:
        train, held = (pooled_features(inference, encoder, source, title) for title, source in sources.items())
    tensors = [tensor.to(device) for tensor in (train.values, classes_of(known, train), held.values)]
    predictions = {
        "knn": probes.knn_predict(*tensors).cpu(),
        "linear": probes.linear_predict(*tensors).cpu(),
        **predictions,
    }
    return Probed(
        train, held, {name: score_classes(encoder, unknown, held, found) for name, found in predictions.items()}
    )


def classes_of(source: Source, features: Outputs) -> Tensor:
    return torch.from_numpy(source.targets.batch(features.indices.numpy())["label"])


def score_classes(encoder: Weights, source: Source, features: Outputs, predicted: Tensor) -> Scorer:
    spec = encoder.spec.with_head(source.targets.names, encoder.spec.pool)
    scorer = task_of(spec).scorer(source, spec)
    for indices, classes in zip(features.indices.split(256), predicted.split(256)):
        scorer.add(indices.numpy(), torch.nn.functional.one_hot(classes, len(spec.outputs)).float())
    return scorer
