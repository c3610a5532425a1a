"""Scoring outputs that a test makes up."""

import numpy as np
import torch

from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.tasks import TASKS

ENCODER = ModelSpec(method="encoder", encoder=Architecture(width=4, depth=1, heads=1, patch_size=2, input_size=(2, 2)))


def scorer_of(target, source, outputs, unreadable=(), **facts):
    """They come out of order, a few at a time."""
    spec = ENCODER.with_head(source.targets.names, "mean", target).replace(target_facts=facts)
    scorer, order = TASKS[target].scorer(source, spec), np.random.default_rng(0).permutation(len(outputs))
    for rows in np.array_split(order[~np.isin(order, unreadable)], 1 + len(order) // 37):
        scorer.add(rows, torch.as_tensor(outputs)[rows].float())
    return scorer
