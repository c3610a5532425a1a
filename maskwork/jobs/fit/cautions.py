"""What the score of a fit leaves out, and why it may be too low."""

from __future__ import annotations

import numpy as np

from maskwork.datasets.sources.links.sets import linked_to
from maskwork.datasets.sources.split_names import SPLIT_NAMES, TEST, VALIDATION
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.classes import Classes
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.fit.families import Alike
from maskwork.jobs.training_record import pre_trained_on
from maskwork.wording import abbreviate


def what_is_not_scored(model: str, data: FitData, alike: Alike | None) -> list[str]:
    if not data.division:
        return []
    catalog, train = data.division.catalog, data.division.train
    warnings = [catalog.unused_labels] if catalog.unused_labels else []
    is_linked = np.isin(np.arange(len(catalog)), data.rows[alike.sets < len(train)] if alike else train)
    is_linked = linked_to(
        is_linked | (False if catalog.seen is None else catalog.seen), catalog.links and catalog.links.sets
    )
    for split in (VALIDATION, TEST):
        if count := is_linked[catalog.rows(split)].sum():
            warnings.append(
                f"Not scored, since they are linked to samples that were trained on: {count:,} of the "
                f"{len(catalog.rows(split)):,} {SPLIT_NAMES[split]} samples."
            )
    if catalog.seen is not None and (count := catalog.seen[train].sum()):
        warnings.append(f"Not scored, since {model} has learned their labels: {count:,} of the training samples.")
    if count := pre_trained_on(model, catalog):
        warnings.append(
            f"{model} was pre-trained on {count:,} of the validation and test images, so scores on those "
            "may be too high. `fit --unlabelled` leaves them out."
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
