"""Why the score of a fit may be too high, or too low."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from maskwork.core.models.spec import ModelSpec
from maskwork.core.run import run_folder
from maskwork.datasets.sources.reading.groups import leaking_columns
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.classes import Classes
from maskwork.jobs.fit import review
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.training_record import TrainingRecord, pre_trained_on
from maskwork.wording import abbreviate, pluralise


def why_too_high(
    model: str, spec: ModelSpec, data: FitData, duplicates: Sequence[review.Duplicate], fold: np.ndarray
) -> list[str]:
    """`spec` describes the MODEL that was given. `fold` has the training samples of one fold."""
    warnings: list[str] = []
    if division := data.division:
        warnings += division.warnings
        if division.catalog.groups is None and not any("--group_column" in warning for warning in warnings):
            warnings += leaking_columns(division.catalog, np.delete(division.train, fold), division.train[fold])
        origin = spec.adapted_from or model
        earlier = TrainingRecord.of(origin)
        for score, rows in (("score", division.train), ("validation score", division.held)):
            if seen := earlier.was_fine_tuned_on(division.catalog, rows).sum():
                warnings.append(
                    f"The {score} is too high: {origin} was fine-tuned on {seen:,} of these samples and their labels."
                )
        if seen := pre_trained_on(model, division.catalog):
            warnings.append(
                f"{model} was pre-trained on {seen:,} of the validation and test images, so scores on those "
                "may be too high. `fit --unlabelled` leaves them out."
            )
    for reason, effect in ((review.ACROSS_SPLITS, "a score on that split"), (review.ACROSS_GROUPS, "the score")):
        if count := sum(one.reason == reason and one.first.split == "train" for one in duplicates):
            where = reason.partition(" ")[2]
            warnings.append(
                f"The training split has {pluralise(count, 'near-duplicate')} {where}, so {effect} may be too high. "
                f"See {run_folder.REVIEW}."
            )
    return warnings


def why_too_low(targets: Targets, rows: np.ndarray, folds: np.ndarray) -> list[str]:
    """A warning of classes that lie in one fold, so that the head which was scored on them had never seen them."""
    if not isinstance(targets, Classes):
        return []
    classes, own = np.unique([targets.numbers[rows], folds], axis=1)
    alone = classes[(np.bincount(classes)[classes] == 1) & (own >= 0)]
    if not len(alone):
        return []
    return [
        f"The score is too low for {abbreviate([repr(targets.names[one]) for one in alone])}: a class whose samples "
        "all lie in one fold is never learned before it is scored. Label more samples, from other groups if there are "
        "any."
    ]
