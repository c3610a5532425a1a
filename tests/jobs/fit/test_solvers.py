"""The arithmetic of `fit`, against scikit-learn's and against plain searches."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as Reference
from sklearn.metrics import roc_auc_score

from maskwork.core.measure import calibration
from maskwork.core.measure.ranking import roc_curve
from maskwork.core.measure.ridge import EMPHASIS, PENALTY, Aim, Ridge
from maskwork.datasets.sources.splitting.folds import folds_of


@pytest.mark.parametrize("samples", [30, 1500], ids=["over the samples", "over the features"])
def test_ridge_is_scikit_learns_on_the_known_cells(samples):
    rng = np.random.default_rng(0)
    features = torch.from_numpy(rng.normal(3, rng.uniform(0.5, 9, 48), (samples + 5, 48))).half()
    values = rng.normal(0, 1, (samples + 5, 3)).astype(np.float32)
    known = np.stack([np.ones(samples + 5, bool), *[rng.random(samples + 5) < 0.7] * 2], 1)
    ridge, rows, weights = (
        Ridge(features, np.arange(2, samples), [1, 3]),
        np.arange(6, samples),
        rng.uniform(1, 3, samples - 6),
    )
    aim = Aim(values.__getitem__, known).emphasised(rows, weights)
    found = ridge.apply(ridge.solve(rows, weights, aim), np.arange(samples + 5))

    plain = features.double().numpy()
    plain = (plain - plain[2:samples].mean(0)) / plain[2:samples].std(0) * np.sqrt(np.repeat([1, 3], 24) / 96)
    plain = np.hstack([plain, np.ones((len(plain), 1))])
    for column in range(3):
        own, counts = rows[known[rows, column]], weights[known[rows, column]]
        aims = values[own, column] * counts**EMPHASIS
        mean = np.average(aims, weights=counts)
        reference = Reference(PENALTY, fit_intercept=False).fit(plain[own], aims - mean, counts)
        np.testing.assert_allclose(found[:, column], reference.predict(plain) + mean, atol=2e-4)


def test_calibration_finds_the_curve_that_made_the_labels():
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(20_000, 3, generator=generator)
    classes = torch.multinomial((5 * scores).softmax(1), 1, generator=generator)[:, 0]
    assert calibration.temperature(scores, classes)[0].tolist() == pytest.approx([5] * 3, rel=0.05)

    scales, shifts = torch.tensor([4.0, 8, 12]), torch.tensor([-3.0, -4, -9])
    truth, known = torch.bernoulli((scores * scales + shifts).sigmoid(), generator=generator), torch.ones(20_000, 3)
    truth[::2, 0], known[::2, 0] = 1, 0
    torch.testing.assert_close(calibration.platt(scores, truth, known), (scales, shifts), rtol=0.08, atol=0)

    numbers = scores * torch.tensor([1.5, -1, 0.5]) + 2
    scale, shift = calibration.slope(scores, numbers + 99 * (1 - known), known)
    assert scale.tolist() == pytest.approx([1.5, 0, 0.5], abs=1e-3) and shift.tolist() == pytest.approx(
        [2, 1.5, 2], abs=0.01
    )


def test_a_head_without_mistakes_is_not_certain():
    classes = torch.arange(40) % 2
    scores = torch.eye(2)[classes]
    assert 0.95 < float((scores * calibration.temperature(scores, classes)[0]).softmax(1).max()) < 0.995


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_share_out_each_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 90, 400)
    folds = folds_of(groups % 3, groups, 5, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))
    counts = np.array([np.bincount(folds[groups % 3 == stratum], minlength=5) for stratum in range(3)])
    assert np.ptp(counts, axis=1).max() <= 4
    assert sorted(set(folds_of(groups % 3, groups % 3, 5, seed))) == [0, 1, 2]


def test_the_area_under_the_drawn_curve_is_the_auc():
    rng = np.random.default_rng(0)
    positives, negatives = np.sort(rng.normal(1, 1, 70).round(1)), np.sort(rng.normal(0, 1, 300).round(1))
    x, y = np.array(roc_curve(positives, negatives)).T
    area = (np.diff(x) * (y[1:] + y[:-1]) / 2).sum()
    assert area == pytest.approx(roc_auc_score([1] * 70 + [0] * 300, [*positives, *negatives]), abs=1e-4)
