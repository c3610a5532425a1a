"""Thresholds and scores by value, on outputs that the tests make up."""

import numpy as np
import pytest
from sklearn import metrics

from maskwork.config.schema.tasks import FitSettings
from maskwork.core.measure.thresholds import positives_needed, threshold_for_recall
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import Column
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.datasets.targets.numbers import Numbers
from maskwork.errors import UserError
from maskwork.tasks import TASKS
from maskwork.tasks.classes.thresholds import positives_in, with_threshold
from maskwork.tasks.outputs import as_line
from tests.tasks.scoring import ENCODER, scorer_of
from tests.tasks.test_few_samples import source_of


@pytest.mark.parametrize(("count", "recall"), [(19, 0.95), (30, 0.95), (200, 0.95), (3, 0.7), (150, 0.99)])
def test_new_positives_get_the_recall(count, recall):
    """The scores are uniform, so a threshold is also the share that it misses."""
    draws = np.random.default_rng(0).random((2000, count))
    thresholds = np.array([threshold_for_recall(scores, recall) for scores in draws])
    assert -0.003 < 1 - thresholds.mean() - recall < (0.003 if count > 3 else 0.06)
    assert (draws >= thresholds[:, None]).mean(1).min() >= recall


def test_too_few_positives_give_the_lowest_score():
    assert list(map(positives_needed, (0.5, 0.8, 0.9, 0.95, 0.99))) == [1, 4, 9, 19, 99]
    assert threshold_for_recall(np.array([3.0, -1.0, 2.0]), 0.95) == -1 and threshold_for_recall(np.ones(1), 0.1) == 1


@pytest.mark.parametrize(
    ("names", "positives"),
    [
        ("0 1", [1]),
        ("Yes No", [0]),
        ("NORMAL PNEUMONIA", [1]),
        ("no_tumour tumour", [1]),
        ("crack good hole", [0, 2]),
        ("0 1 2", None),
        ("cat dog", None),
        ("good ok bad", None),
        ("nose notch", None),
    ],
)
def test_the_positive_class_is_clear_or_is_asked_for(names, positives):
    targets = Classes(names.split(), np.arange(60) % len(names.split()))
    if positives:
        assert positives_in(targets, FitSettings(min_recall=0.9)) == positives
    else:
        with pytest.raises(UserError, match="--positive"):
            positives_in(targets, FitSettings(min_recall=0.9))


@pytest.mark.parametrize(("highest_negative", "threshold"), [(-1, 0), (2.5, 2.5), (50, 10.1)])
def test_no_positive_is_given_up_for_nothing(highest_negative, threshold):
    margins, targets = np.r_[highest_negative, 1:101], Classes(["good", "bad"], np.r_[0, np.ones(100, int)])
    spec = with_threshold(ENCODER.with_head(targets.names, "mean"), 0.9, [1], np.c_[0 * margins, margins], targets)
    assert spec.threshold.offsets == pytest.approx((0, -threshold), abs=1e-3)


def test_a_line_shows_the_labels_that_a_threshold_chose():
    assert as_line({"labels": ["b"], "probabilities": {"a": 0.3, "b": 0.1}}).startswith("b, by the labels' own")
    assert as_line({"labels": ["a"], "probabilities": {"a": 0.8, "b": 0.1}}) == "a 80.0%, b 10.0%"


def by_value(target, targets, outputs, values, **options):
    scorer = scorer_of(target, source_of(targets), outputs, **options)
    return scorer.by_value(Column.of("x", map(str, values)), TASKS[target].metrics_by_value())


def test_several_labels_by_value():
    generator, values = np.random.default_rng(0), np.minimum(np.arange(81) // 20, 4)
    truth = generator.random((81, 3)) < 0.4
    outputs = truth + generator.normal(size=(81, 3)) - 0.5
    targets = LabelSets.of([{"abc"[at] for at in np.flatnonzero(row)} for row in truth], np.arange(81))
    *parts, alone = by_value("labels", targets, outputs, values, unreadable=[0]).values()
    for value, own in enumerate(parts):
        rows = np.setdiff1d(np.flatnonzero(values == value), [0])
        assert own["map"] == pytest.approx(metrics.average_precision_score(truth[rows], outputs[rows]))
        assert own["count"] == len(rows) and own["map_interval"][0] < own["map"] < own["map_interval"][1]
    assert alone["map"] is None and alone["exact_match"] in (0, 1)


def test_of_many_values_the_table_has_the_worst():
    values = np.r_[0, np.arange(1, 400) // 2 + 1]
    parts = by_value("number", Numbers(["age"], np.zeros((400, 1))), values[:, None] * 1.0, values)
    assert list(parts) == list(map(str, range(201))) and parts["0"]["mean_absolute_error_interval"] is None
    shown = TASKS["number"].table_by({"column": "x", "values": parts})
    assert [row[0] for row in shown.rows] == [str(200 - n) for n in range(30)] and "201 values" in shown.note
