"""The interval that `fit` prints, on simulated features, against the score of its head on new families."""

import numpy as np
import pytest
import torch

from maskwork.tasks.classes.one_label import BALANCED_ACCURACY
from tests.jobs.fit.simulated import head_on

WIDTH, COUNT, NEW = 128, 180, 1500


def covers(generator, size):
    """Nobody names the families, whose samples have nine tenths of their noise in common."""
    family = np.r_[np.arange(COUNT) // size, COUNT + np.arange(NEW)]
    labels, noise = family % 3, generator.normal(size=(2, COUNT + NEW, WIDTH))
    values = 0.18 * generator.normal(size=(3, WIDTH))[labels] + 0.95 * noise[0, family] + 0.31 * noise[1]
    head = head_on(torch.tensor(values), labels[:COUNT])
    head.link()
    scorer = head.cross_validate(head.folds(), lambda rows: 0.0)[1]
    low, high = scorer.with_interval(BALANCED_ACCURACY)["balanced_accuracy_interval"]
    tensors = head.tensors(head.solve(head.rows, 0.0), 0.0)
    predicted = (head.features.values[COUNT:].float() @ tensors["head.weight"].T + tensors["head.bias"]).argmax(1)
    assert high - low < 0.7
    return low <= (predicted.numpy() == labels[COUNT:]).mean() <= high


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 6])
def test_the_interval_covers_the_score_on_new_families(size):
    generator = np.random.default_rng(0)
    assert np.mean([covers(generator, size) for _ in range(40)]) >= 0.9
