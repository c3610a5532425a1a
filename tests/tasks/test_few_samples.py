"""Seeded simulations: intervals cover the truth, verdicts are seldom wrong, and labels are doubted on evidence."""

import numpy as np
import pytest

from maskwork.datasets.sources.generated import GeneratedImages, class_names
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.datasets.targets.numbers import Numbers
from maskwork.tasks import TASKS
from maskwork.tasks.comparison import compare_measures, comparison_table
from tests.tasks.scoring import ENCODER, scorer_of

TRIALS = 100


def source_of(targets, groups=None):
    source = GeneratedImages(len(targets.labelled()), targets.names, "validation")
    source.targets, source.groups = targets, groups
    return source


def label_sets(truth):
    return LabelSets.of([np.array(class_names(truth.shape[1]))[row] for row in truth], np.arange(len(truth)))


def mask_scorer(true, missed, false, groups=None):
    """From each image's pixels of a defect, among 10,000: those that it has, and the two kinds of wrong ones."""
    source = source_of(Classes(["background", "defect"], np.zeros(len(true), int)), groups)
    scorer = TASKS["mask"].scorer(source, ENCODER.with_head(source.targets.names, "levels", "mask"))
    right, said = true - missed, true - missed + false
    scorer._counts[:] = np.moveaxis([[1e4 - true - false, right], [1e4 - true, true], [1e4 - said, said]], 2, 0)
    scorer._own[:], scorer.read[:] = right / (true + false).clip(1), True
    return scorer


def simulated(target, generator, units, size, models=1):
    """Scorers of equally good models, on so many families of that size. A family has most of its luck in common."""
    family = np.arange(units).repeat(size)
    groups = family if size > 1 else None

    def noise(*more):
        return 0.9 * generator.normal(size=(units, *more))[family] + 0.436 * generator.normal(size=(len(family), *more))

    def each():
        return [0.6 * hard + 0.8 * noise() for hard in [noise()] for _ in range(models)]

    if target == "class":  # a quarter is of the rare class
        labels = (family % 4 == 1).astype(int)
        source = source_of(Classes(class_names(2), labels), groups)
        return [scorer_of(target, source, np.outer(2 * labels - 1 + own, [0, 1])) for own in each()]
    if target == "labels":
        truth = family[:, None] % [2, 3, 4] == 0
        source = source_of(label_sets(truth), groups)
        return [scorer_of(target, source, 2 * truth - 1 + noise(3)) for _ in range(models)]
    if target == "number":  # the errors have a long tail
        truth = 3 * noise(1)
        source = source_of(Numbers(["y"], truth), groups)
        return [scorer_of(target, source, truth + np.sinh(own)[:, None]) for own in each()]
    true = np.exp(6 + noise() / 2)
    return [mask_scorer(true, true / (1 + np.exp(1.5 + 1.5 * own)), np.exp(3 + noise()), groups) for own in each()]


def coverages(target, units, size, trials=TRIALS):
    """How often the interval of each metric covers the truth. None of them may do that by saying nothing."""
    keys = {"class": ["top1", "balanced_accuracy", "auc"], "number": ["mean_absolute_error"], "mask": ["mean_iou"]}

    def figures(scorer):
        return scorer.details() if target == "class" else scorer.with_interval(TASKS[target].metric(keys[target][0]))

    generator = np.random.default_rng(0)
    truth = {"top1": 0.8413, "balanced_accuracy": 0.8413, "auc": 0.9214}
    if target != "class":
        truth = figures(simulated(target, generator, 10_000, 1)[0])
    results = [figures(simulated(target, generator, units, size)[0]) for _ in range(trials)]
    spans = {key: np.array([result[f"{key}_interval"] for result in results]).T for key in keys[target]}
    assert target == "number" or all(np.mean(high - low) < 1.8 / units**0.5 for low, high in spans.values())
    return {key: np.mean((low <= truth[key]) & (truth[key] <= high)) for key, (low, high) in spans.items()}


def false_verdicts(target, units, size, trials=TRIALS):
    generator, task, found = np.random.default_rng(0), TASKS[target], []
    for _ in range(trials):
        scorers = simulated(target, generator, units, size, models=2)
        found.append(["more than noise" in verdict(task, key, scorers) for key in task.compared_by])
    return dict(zip(task.compared_by, np.mean(found, 0)))


def compared(task, key, scorers):
    measures = [one.measure(key, np.flatnonzero(one.read)) for one in scorers]
    return compare_measures(task, key, ["a", "b"], measures, scorers[0].source.groups)


def verdict(task, key, scorers):
    return compared(task, key, scorers)["models"][1]["verdict"]


@pytest.mark.parametrize("target", ["class", "number", "mask"])
@pytest.mark.parametrize(("units", "size"), [(8, 1), (8, 6), (30, 1)])
def test_the_intervals_cover_the_truth_with_and_without_families(target, units, size):
    assert min(coverages(target, units, size).values()) >= 0.9


@pytest.mark.parametrize("target", TASKS)
def test_equally_good_models_seldom_get_a_verdict(target):
    for units, size in ((2, 1), (4, 1), (4, 5)):
        assert not any(false_verdicts(target, units, size, trials=6).values())
    assert np.mean([list(false_verdicts(target, 8, size, trials=30).values()) for size in (1, 5)]) <= 0.05


@pytest.mark.parametrize("target", TASKS)
@pytest.mark.parametrize("size", [1, 5])
def test_one_sample_or_group_gets_no_verdict(target, size):
    task = TASKS[target]
    result = compared(task, task.compared_by[0], simulated(target, np.random.default_rng(0), 1, size, models=2))
    assert "too few" in result["models"][1]["verdict"] and comparison_table(task, result).rows[1][-1] == ""


def test_a_clear_difference_is_seen_on_eight_samples():
    source = source_of(Numbers(["y"], np.zeros((8, 1))))
    scorers = [scorer_of("number", source, np.linspace(least, least + 1, 8)[:, None]) for least in (3, 0)]
    assert "is better than" in verdict(TASKS["number"], "rmse", scorers)


def test_groups_are_counted_for_each_class():
    labels, groups = np.repeat([0, 1], [100, 48]), np.r_[np.arange(100), 100 + np.arange(48) % 5]
    result = scorer_of("class", source_of(Classes(["well", "sick"], labels), groups), np.eye(2)[labels]).result()
    assert [own["groups"] for own in result["per_class"].values()] == [100, 5]
    assert TASKS["class"].tables(result)[0].rows[1][:3] == ["sick", "48", "5"]
    assert (
        "'sick' (48 samples from 5 groups)" in result["warnings"][0] and result["balanced_accuracy_interval"][0] < 0.87
    )


def test_a_mask_summary_shows_each_class_beside_predicting_only_background():
    task, true = TASKS["mask"], np.full(10, 50.0)
    shown = task.headline(task.summary(mask_scorer(true, true - 1, 0 * true).result()))
    assert (
        "'defect' 2.0%" in shown and "only 'background' has a mean IoU of 49.8% and a pixel accuracy of 99.5%" in shown
    )


def doubted(scorer):
    scorer.is_cross_validated = True
    return {one["index"] for one in scorer.result()["suspects"]}


@pytest.mark.parametrize("seed", range(3))
def test_numbers_are_doubted_only_for_gross_errors(seed):
    generator = np.random.default_rng(seed)
    even, (first, second) = generator.uniform(400, 3000, (300, 1)), generator.normal(size=(2, 300, 1))
    tailed = np.exp(even / 400)
    for truth, said in ((even, even + 25 * first), (tailed, tailed * np.exp(second / 4)), (tailed, 300 + first)):
        assert not doubted(scorer_of("number", source_of(Numbers(["y"], truth)), said))
        typo = np.where(np.arange(300)[:, None] == truth.argmax(), 1000 * truth, truth)
        assert doubted(scorer_of("number", source_of(Numbers(["y"], typo)), said)) == {truth.argmax()}


def test_masks_are_doubted_only_for_gross_errors():
    generator = np.random.default_rng(0)
    true, false = generator.uniform(500, 2000, 40) * (np.arange(40) % 4 > 0), generator.uniform(0, 20, 40)
    assert not doubted(mask_scorer(true, true / 100, false))
    assert not doubted(mask_scorer(true, true * 0.9, false * 100))
    false[4] = 1200  # its mask was left empty
    assert doubted(mask_scorer(true, true / 100, false)) == {4}


def test_one_of_several_labels_is_doubted_only_by_a_model_that_has_skill():
    generator = np.random.default_rng(0)
    truth, noise = generator.random((200, 3)) < 0.3, generator.normal(size=(200, 3))
    given = truth ^ (np.arange(200)[:, None] == [7, -1, -1])
    assert doubted(scorer_of("labels", source_of(label_sets(given)), 8 * truth - 4 + noise)) == {7}
    assert not doubted(scorer_of("labels", source_of(label_sets(given)), 2 * noise))
