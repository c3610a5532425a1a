"""The figures are scikit-learn's, and the intervals cover the truth."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from maskwork.core.measure import intervals
from maskwork.datasets.sources.generated import GeneratedImages, class_names
from maskwork.datasets.sources.tags import Tags
from maskwork.jobs import comparing, scoring
from maskwork.jobs.inference import Part

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def source_with(labels, classes):
    source = GeneratedImages(len(labels), class_names(classes), "validation")
    source.labels = np.asarray(labels)
    return source


def scored(source, logits, unreadable=()):
    indices = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))
    readable = ~torch.isin(torch.arange(len(logits)), torch.tensor(unreadable, dtype=torch.int64))
    parts = (Part(rows, readable[rows], torch.as_tensor(logits)[rows, None].float()) for rows in indices.split(37))
    return scoring.Scores(source, parts).result()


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
    assert scoring.with_dense_confusion(result)["confusion"] == wanted.tolist()


def several_labels(seed, count=400):
    generator = np.random.default_rng(seed)
    truth, source = generator.random((count, 4)) < [0.5, 0.3, 0.1, 0.05], source_with(range(count), 4)
    source.tags = Tags.of([np.array(source.classes)[row] for row in truth], source.classes)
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
    assert worst["predicted"] == "|".join(np.array(source.classes)[logits[worst["index"]] > 0]) != worst["label"]
    times = np.random.default_rng(0).integers(0, 3, len(truth))
    weighted = comparing._weighted_map(*comparing._ranked(logits, truth), times)
    assert weighted == pytest.approx(metrics.average_precision_score(truth, logits, sample_weight=times))


def test_past_the_limit_the_rankings_are_close_and_all_else_is_exact(monkeypatch):
    source, _, logits = several_labels(1, 4000)
    exact = scored(source, logits)
    monkeypatch.setattr(scoring, "_KEPT_SCORES", 4 * 2000)
    result = scored(source, logits)
    assert result["macro_f1"] == exact["macro_f1"] and result["auc"] != exact["auc"]
    assert [result["auc"], result["map"]] == pytest.approx([exact["auc"], exact["map"]], abs=0.01)


def test_always_answering_the_commonest_class_gets_two_warnings():
    source = source_with([0] * 380 + [1] * 20, 2)
    result = scored(source, np.tile([1.0, 0.0], (400, 1)))
    assert (result["top1"], result["balanced_accuracy"], result["auc"]) == (0.95, 0.5, 0.5)
    assert "no better" in result["warnings"][0] and "never predicts 'class_1'" in result["warnings"][1]
    assert scored(source, np.eye(2)[source.labels])["warnings"] == []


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
    for _ in range(1000):
        shared, own = generator.random((2, len(groups)))
        other = np.where(generator.random(len(groups)) < 0.5, shared, own)  # the same samples tend to be hard for both
        a, b = shared < np.array(first)[groups], other < np.array(second)[groups]
        (low, high), (least, most) = intervals.difference_interval(b, a, groups), intervals.score_interval(a, groups)
        covered.append([low <= np.mean(second) - np.mean(first) <= high, least <= np.mean(first) <= most])
    assert np.mean(covered, 0) == pytest.approx([0.958, 0.958], abs=0.028)
