"""The choice on simulated features: what it covers, and whether the score of a fit on it holds on the pool."""

import numpy as np
import torch

from maskwork.jobs.select import choose as choosing
from maskwork.jobs.select.choose import choose
from maskwork.tasks.classes.one_label import BALANCED_ACCURACY
from tests.jobs.fit.simulated import head_on

WIDTH = 64


def first_round(values, count, seed=0):
    return choose(values, np.arange(len(values)), np.ones(len(values), bool), np.zeros(len(values), bool), count, seed)


def test_every_kind_gets_a_label_and_a_second_round_goes_where_there_is_none():
    generator, kinds = np.random.default_rng(0), np.repeat(np.arange(8), [200, 100, 50, 25, 15, 15, 15, 15])
    values = torch.tensor(generator.normal(size=(8, WIDTH))[kinds] + 0.3 * generator.normal(size=(435, WIDTH))).float()
    assert kinds[first_round(values, 8)].tolist()[:4] == [0, 1, 2, 3] and len({*kinds[first_round(values, 8)]}) == 8
    is_labelled = np.isin(np.arange(435), [0, 1, 200, 300, 350])
    assert sorted(kinds[choose(values, np.arange(435), ~is_labelled, is_labelled, 4, 0)]) == [4, 5, 6, 7]


def test_samples_that_are_all_alike_still_come_from_different_sets():
    sets, is_free = np.arange(60) // 4, np.arange(60) >= 8
    chosen = choose(torch.ones(60, 3), sets, is_free, ~is_free, 50, 0)
    assert sorted(sets[chosen]) == list(range(2, 15))


def trial(seed):
    """Some samples show their class less clearly than others. Gives the printed score, its interval and the true."""
    generator, labels = np.random.default_rng(seed), np.arange(600) % 3
    clarity, noise = generator.uniform(0, 0.6, (600, 1)), generator.normal(size=(600, WIDTH))
    values = torch.tensor(clarity * generator.normal(size=(3, WIDTH))[labels] + noise).float()
    chosen = first_round(values - values.mean(0), 50, seed)
    head = head_on(values[chosen], labels[chosen])
    printed = head.cross_validate(head.folds(), lambda rows: 0.0)[1].with_interval(BALANCED_ACCURACY)
    tensors, rest = head.tensors(head.solve(head.rows, 0.0), 0.0), np.setdiff1d(np.arange(600), chosen)
    predicted = (values[rest] @ tensors["head.weight"].T + tensors["head.bias"]).argmax(1).numpy()
    return printed["balanced_accuracy"], *printed["balanced_accuracy_interval"], (predicted == labels[rest]).mean()


def test_the_score_of_chosen_labels_holds_on_the_pool(monkeypatch):
    printed, low, high, true = np.array([trial(seed) for seed in range(20)]).T
    assert ((low <= true) & (true <= high)).mean() >= 0.9 and (printed - true).mean() < 0.02
    monkeypatch.setattr(choosing, "_MOST_UNTYPICAL", 0)
    flattering, *_, as_true = np.array([trial(seed) for seed in range(20)]).T
    assert (flattering - as_true).mean() > (printed - true).mean() + 0.02
