"""The figures are scikit-learn's, and the intervals cover the truth."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from maskwork.core.measure.intervals import Measure, difference_interval, score_interval
from maskwork.datasets.sources.generated import GeneratedImages, class_names
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.label_sets import LabelSets, Sets
from maskwork.tasks.classes import class_scores
from tests.tasks.scoring import scorer_of

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def source_with(labels, classes):
    source = GeneratedImages(len(labels), class_names(classes), "validation")
    source.targets = Classes(class_names(classes), np.asarray(labels))
    return source


def scored(source, logits, unreadable=()):
    return scorer_of(
        "labels" if isinstance(source.targets, LabelSets) else "class", source, logits, unreadable
    ).result()


def test_top5_counts_the_five_likeliest_classes_and_no_more():
    result = scored(source_with(range(8), 8), -torch.arange(8.0).expand(8, 8))
    assert (result["top1"], result["top5"]) == (1 / 8, 5 / 8)


@pytest.mark.parametrize(("seed", "classes"), list(enumerate([2, 3, 7, 20])))
def test_one_label(seed, classes):
    generator = np.random.default_rng(seed)
    labels = np.minimum(generator.geometric(0.4, 300) - 1, classes - 1)  # uneven, and some classes may be missing
    logits = (generator.normal(size=(300, classes)) + np.eye(classes)[labels]).astype(np.float32)
    logits[200:] = logits[100:200]  # ties
    result = scored(source_with(labels, classes), logits, unreadable=[0, 1])
    labels, odds = labels[2:], torch.from_numpy(logits[2:]).double().softmax(1).numpy()
    said, right = odds.argmax(1), int((odds.argmax(1) == labels).sum())
    assert result["count"] == 298 and result["top1"] == right / 298
    assert result["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, said))
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(labels, said, average="macro"))
    assert result["auc"] == pytest.approx(
        np.mean([metrics.roc_auc_score(labels == c, odds[:, c]) for c in set(labels)])
    )
    assert result["top1_interval"] == pytest.approx(
        stats.binomtest(right, 298).proportion_ci(method="wilson"), abs=1e-6
    )
    wanted = metrics.confusion_matrix(labels, said, labels=range(classes))
    assert result["confusion_cells"] == [[i, j, wanted[i, j]] for i, j in zip(*wanted.nonzero())]
    recalls = [own["recall"] for own in result["per_class"].values() if own["count"]]
    assert recalls == pytest.approx(metrics.recall_score(labels, said, labels=sorted(set(labels)), average=None))


def several_labels(seed, count=400):
    generator = np.random.default_rng(seed)
    truth, source = generator.random((count, 4)) < [0.5, 0.3, 0.1, 0.05], source_with(range(count), 4)
    source.targets = LabelSets.of([np.array(class_names(4))[row] for row in truth], np.arange(count))
    return source, truth, (generator.normal(size=truth.shape) + 2 * truth - 1).round(1).astype(np.float32)


def test_several_labels():
    source, truth, logits = several_labels(0)
    result = scored(source, logits)
    assert result["map"] == pytest.approx(metrics.average_precision_score(truth, logits))
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(truth, logits))
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(truth, logits > 0, average="macro"))
    assert result["exact_match"] == pytest.approx(metrics.accuracy_score(truth, logits > 0))
    each = map(metrics.balanced_accuracy_score, truth.T, logits.T > 0)
    assert result["balanced_accuracy"] == pytest.approx(np.mean(list(each)))
    worst = result["mistakes"][0]
    assert worst["predicted"] == "|".join(np.array(source.targets.names)[logits[worst["index"]] > 0]) != worst["label"]
    times = np.random.default_rng(0).integers(0, 3, len(truth))
    weighted = scorer_of("labels", source, logits).measure("map", np.arange(len(truth))).of(times)
    assert weighted == pytest.approx(metrics.average_precision_score(truth, logits, sample_weight=times))


def test_labels_that_are_not_known_count_in_no_metric():
    source, truth, logits = several_labels(2)
    known = np.random.default_rng(0).random(truth.shape) < 0.7
    names = np.array(source.targets.names)
    sets, unsure = (Sets.of([names[row] for row in flags], names.tolist()) for flags in (truth & known, ~known))
    source.targets = LabelSets(names.tolist(), np.arange(len(truth)), sets, unsure)
    result, columns = scored(source, logits), [(t[k], x[k]) for t, x, k in zip(truth.T, logits.T, known.T)]
    for key, metric in {"map": metrics.average_precision_score, "auc": metrics.roc_auc_score}.items():
        assert result[key] == pytest.approx(np.mean([metric(*column) for column in columns]))
    for key, metric in {"macro_f1": metrics.f1_score, "balanced_accuracy": metrics.balanced_accuracy_score}.items():
        assert result[key] == pytest.approx(np.mean([metric(t, x > 0) for t, x in columns]))


def test_past_the_limit_the_rankings_are_close_and_all_else_is_exact(monkeypatch):
    source, _, logits = several_labels(1, 4000)
    exact = scored(source, logits)
    monkeypatch.setattr(class_scores, "_KEPT_SCORES", 4 * 2000)
    result = scored(source, logits)
    assert result["macro_f1"] == exact["macro_f1"] and result["auc"] != exact["auc"]
    assert [result["auc"], result["map"]] == pytest.approx([exact["auc"], exact["map"]], abs=0.01)


def test_always_answering_the_commonest_class_gets_two_warnings():
    source = source_with([0] * 380 + [1] * 20, 2)
    result = scored(source, np.tile([1.0, 0.0], (400, 1)))
    assert (result["top1"], result["balanced_accuracy"], result["auc"]) == (0.95, 0.5, 0.5)
    assert "no better" in result["warnings"][0] and "never predicts 'class_1'" in result["warnings"][1]
    assert scored(source, np.eye(2)[source.targets.numbers])["warnings"] == []


@pytest.mark.parametrize(
    ("sizes", "first", "second"),
    [
        ([100], [0.8], [0.85]),
        ([40], [0.7], [0.7]),
        ([800], [0.95], [0.94]),
        ([380, 20], [0.97, 0.5], [0.9, 0.75]),
        ([80, 80, 80, 80, 8], [0.8, 0.7, 0.9, 0.8, 0.3], [0.8, 0.7, 0.85, 0.75, 0.6]),
        ([1] * 100 + [3] * 50, [0.6] * 150, [0.7] * 150),
    ],
)
def test_the_intervals_cover_the_truth_about_95_times_in_100(sizes, first, second):
    generator, groups = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    covered = []
    for _ in range(600):
        shared, own = generator.random((2, len(groups)))
        other = np.where(generator.random(len(groups)) < 0.5, shared, own)  # the same samples tend to be hard for both
        a, b = shared < np.array(first)[groups], other < np.array(second)[groups]
        before, after = Measure.mean_of(a, groups), Measure.mean_of(b, groups)
        (low, high), (least, most) = difference_interval(after, before), score_interval(before)
        covered.append([low <= np.mean(second) - np.mean(first) <= high, least <= np.mean(first) <= most])
    assert np.mean(covered, 0) == pytest.approx([0.958, 0.958], abs=0.028)


@pytest.mark.parametrize(("count", "size", "alike"), [(20, 10, 1.0), (8, 25, 0.7), (60, 3, 0.5)])
def test_with_groups_the_intervals_still_cover_the_truth_and_without_them_they_do_not(count, size, alike):
    generator, groups, covered = np.random.default_rng(0), np.arange(count).repeat(size), []
    for _ in range(150):
        shared, own = generator.random((2, count))[:, groups], generator.random((2, len(groups)))
        draws = np.where(generator.random(len(groups)) < alike, shared, own)
        a, b, size_of = Measure.mean_of(draws[0] < 0.7), Measure.mean_of(draws[1] < 0.8), Measure.mean_of(draws[0])
        found = [score_interval(a, groups), difference_interval(b, a, groups), score_interval(size_of, groups)]
        covered.append(
            [low <= truth <= high for (low, high), truth in zip([*found, score_interval(a)], [0.7, 0.1, 0.5, 0.7])]
        )
    *grouped, plain = np.mean(covered, 0)
    assert min(grouped) > 0.91 and plain < min(grouped) - 0.02
