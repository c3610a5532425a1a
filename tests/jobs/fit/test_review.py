"""What a reviewer asks for: folds.csv, scores by a column, and a threshold for a least recall."""

import csv
import json
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from sklearn import metrics

import maskwork
from maskwork.core.measure.intervals import wilson
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.jobs.fit import head
from maskwork.jobs.fit.patches import mask_head
from tests import runs
from tests.datasets.sources.cases import write
from tests.datasets.sources.test_labels import how
from tests.jobs.fit.pictures import as_list, fit, picture, review

HEADER = "path,state,kind,tags,red,blue,patient,site,split"
TRAIN, TEST = 120, 90
STORED = runs.ROOT / "tests/fixtures/runs-v3"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The classes overlap, so that every head makes mistakes. A patient has two images, and a site may be unknown."""
    root, generator, rows = tmp_path_factory.mktemp("review"), np.random.default_rng(0), []
    for n in range(TRAIN + TEST):
        red, blue = n % 3 == 0, n % 4 == 0
        picture(root / f"{n}.png", (120 + 22 * red, 128, 120 + 22 * blue), n)
        labels = "defect" if red else "good", "=crack" if red else "dent" if blue else "good"
        numbers = generator.normal(1e6 + red, 0.1), int(blue) if n % 5 else ""
        tags = "|".join(["red"] * red + ["blue"] * blue)
        patient, site = f"P{n // 2:03}" if n % 2 == 0 else f"p{n // 2}", ["Köln", "Oslo", ""][n // 2 % 3]
        rows.append([f"{n}.png", *labels, tags, *numbers, patient, site, "train" if n < TRAIN else "test"])
    return as_list(root / "list.csv", rows, HEADER)


@pytest.fixture(scope="module")
def fitted(data):
    """Without a threshold, and with one."""
    own = {"label_column": "state", "group_column": "patient"}
    return fit(data, data.parent / "plain", **own), fit(data, data.parent / "keen", min_recall=0.95, **own)


def table(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return {title: np.array([row[title] for row in rows]) for title in rows[0]}


def folds(summary):
    return table(f"{summary['output']}/folds.csv")


def numbers(columns, start):
    return np.array([[float(cell or "nan") for cell in own] for key, own in columns.items() if key.startswith(start)]).T


@pytest.mark.parametrize("settings", [{}, {"folds": 3}, {"min_recall": 0.9, "balance": False}])
def test_the_scores_of_classes_follow_from_the_folds(settings, data, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_MANY_LABELS", 50)  # so that by default only a part is held out
    summary = fit(data, tmp_path, label_column="kind", group_column="patient", **settings)
    own = folds(summary)
    truth, predicted, each = own["label"], own["predicted"], numbers(own, "probability of")
    assert len(truth) == summary["count"] == (TRAIN if settings else TRAIN / 5) and set(truth) == {
        "'=crack",
        "dent",
        "good",
    }
    assert summary["top1"] == pytest.approx(metrics.accuracy_score(truth, predicted)) != 1
    assert summary["score"] == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    assert summary["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert summary["auc"] == pytest.approx(metrics.roc_auc_score(truth, each, multi_class="ovr"))
    assert set(own["fold"]) == {str(n + 1) for n in range(summary["folds"])}
    assert len(set(zip(own["group"], own["fold"]))) == len(set(own["group"])) == summary["groups"]
    assert all(re.fullmatch(r"P\d{3}", group) for group in own["group"])
    if "min_recall" in settings:
        found = summary["min_recall"]["positives"]["=crack|dent"]
        assert found["recall"] == metrics.recall_score(truth != "good", predicted != "good") >= 0.85
        assert found["specificity"] == metrics.recall_score(truth == "good", predicted == "good")


def test_those_of_several_labels_and_of_numbers_do_too(data, tmp_path):
    labels = {"target": "labels", "label_column": "tags", "empty_labels": "none"}
    summary = fit(data, tmp_path / "labels", min_recall=0.9, positive="red", **labels)
    truth, predicted, each = (numbers(folds(summary), start) for start in ("true ", "predicted ", "probability of"))
    assert summary["score"] == pytest.approx(metrics.average_precision_score(truth, each))
    assert summary["auc"] == pytest.approx(metrics.roc_auc_score(truth, each))
    assert summary["exact_match"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert summary["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert (predicted[:, 0] == (each[:, 0] > 0.5)).all()
    (found,) = summary["min_recall"]["positives"].values()
    assert found["recall"] == metrics.recall_score(truth[:, 1], predicted[:, 1]) == pytest.approx(0.9, abs=0.05)
    for one in maskwork.predict(summary["output"], data, split="test")["predictions"]:
        assert ("red" in one["labels"]) == (one["probabilities"]["red"] >= found["threshold"])

    summary = fit(data, tmp_path / "numbers", target="number", label_column="red,blue")
    pairs = zip(*(numbers(folds(summary), start).T for start in ("true ", "predicted ")))
    pairs = [(truth[~np.isnan(truth)], predicted[~np.isnan(truth)]) for truth, predicted in pairs]
    assert [len(truth) for truth, _ in pairs] == [TRAIN, TRAIN * 4 // 5]
    for key, metric in (("mean_absolute_error", metrics.mean_absolute_error), ("r2", metrics.r2_score)):
        assert summary[key] == pytest.approx(np.mean([metric(*pair) for pair in pairs]))


def test_masks_have_each_image_s_pixels_and_scores_by_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 5)
    monkeypatch.setattr(mask_head, "_MOST_CROPS", 0)
    data = STORED / "data/list.csv"
    summary = fit(data, tmp_path, target="mask", mask_column="mask", folds=2)
    right, true, predicted = (numbers(folds(summary), f"{kind} pixels") for kind in ("right", "true", "predicted"))
    assert summary["score"] == pytest.approx((right.sum(0) / (true + predicted - right).sum(0)).mean())
    assert numbers(folds(summary), "mean_iou")[:, 0] == pytest.approx((right / (true + predicted - right)).mean(1))
    parts = maskwork.evaluate(tmp_path, data, by="kind")["by"]["values"]
    red = as_list(
        tmp_path / "red.csv",
        [[STORED / f"data/{k}/{n}.png" for k in ("images", "masks")] for n in (12, 14)],
        "path,mask",
    )
    alone = maskwork.evaluate(tmp_path, red)
    assert parts["red"] == {key: pytest.approx(alone[key]) for key in parts["red"]} and len(parts["red"]) == 5


def test_folds_are_never_data_and_a_user_s_own_are_kept(fitted, data, tmp_path):
    runs.make_pictures(tmp_path / "images", 2)
    run = shutil.copytree(fitted[0]["output"], tmp_path / "images/run")
    write(run / "folds.csv", ["path,label", "../0.jpg,a"])  # as a spreadsheet saves it
    assert "folds.csv" not in read_catalog(tmp_path / "images", how()).unlabelled
    write(tmp_path / "folds.csv", ["path,label,fold"])
    with pytest.raises(maskwork.UserError, match=r"already holds a folds\.csv"):
        fit(data, tmp_path)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")  # one site has only good parts
def test_each_value_of_a_column_is_scored(fitted, data, cli):
    run, rows = fitted[0]["output"], {key: own[TRAIN:] for key, own in table(data).items()}
    predicted = np.array([one["class"] for one in maskwork.predict(run, data, split="test")["predictions"]])
    by = json.loads(cli("evaluate", run, "--data_path", data, "--by", "Site", "--json")[1])["by"]
    assert list(by["values"]) == ["Köln", "Oslo", ""]
    for site, own in by["values"].items():
        pair = rows["state"][rows["site"] == site], predicted[rows["site"] == site]
        assert (own["count"], own["groups"], own["top1"]) == (30, 15, metrics.accuracy_score(*pair))
        assert own["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
        assert own["top1_interval"][0] < own["top1"] <= own["top1_interval"][1]
    patients = maskwork.evaluate(run, data, by="patient")["by"]["values"]
    assert patients == maskwork.evaluate(run, data, by="group")["by"]["values"] and len(patients) == TEST // 2
    assert patients["P060"]["top1_interval"] == pytest.approx(wilson(2 * patients["P060"]["top1"], 2))
    out = cli("evaluate", fitted[1]["output"], "--data_path", data, "--by", "site")[1]
    assert re.search(r"Oslo +30 +15 .*% to .*\n\(empty\)", out) and re.search("site .*recall .*specificity", out)
    status, _, error = cli("evaluate", run, "--data_path", data, "--by", "hospital")
    assert status == 2 and "state, kind, tags, red, blue, patient, site, split, group, folder." in error


def test_folders_and_groups_stand_in_for_a_table(fitted, data, tmp_path, cli):
    for n in range(TRAIN, TRAIN + 12):
        (folder := tmp_path / ("good" if n % 3 else "defect") / f"line{n % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(data.parent / f"{n}.png", folder / f"part{n // 6}_{n}.png")
    parts = maskwork.evaluate(fitted[0]["output"], tmp_path, by="folder")["by"]["values"]
    assert {name: own["count"] for name, own in parts.items()} == {
        "defect/line0": 2,
        "defect/line1": 2,
        "good/line0": 4,
        "good/line1": 4,
    }
    assert "--group_pattern" in cli("evaluate", fitted[0]["output"], "--data_path", tmp_path, "--by", "group")[2]
    parts = maskwork.evaluate(fitted[0]["output"], tmp_path, by="group", group_pattern=r"part(\d+)")["by"]["values"]
    assert {name: own["count"] for name, own in parts.items()} == {"20": 6, "21": 6}


def test_a_threshold_changes_the_decisions_and_nothing_else(fitted, data, tmp_path, cli):
    plain, keen = fitted
    found, before, after = keen["min_recall"]["positives"]["defect"], folds(plain), folds(keen)
    assert metrics.recall_score(before["label"], before["predicted"], pos_label="defect") < 0.9 < found["recall"]
    assert numbers(after, "probability of") == pytest.approx(numbers(before, "probability of"), abs=1e-5)
    assert review(data.parent / "keen") == review(data.parent / "plain") and "few groups" not in str(keen["warnings"])

    tested = maskwork.evaluate(keen["output"], data)["min_recall"]["positives"]["defect"]
    assert tested["recall_interval"][0] < 0.95 < tested["recall_interval"][1]
    old, new = (maskwork.predict(one["output"], data, split="test")["predictions"] for one in fitted)
    assert [one["probabilities"] for one in new] == [pytest.approx(one["probabilities"], abs=1e-5) for one in old]
    flagged = np.array([one["class"] == "defect" for one in new])
    assert flagged.tolist() == [one["probabilities"]["defect"] >= found["threshold"] for one in new]
    assert flagged[::3].mean() == tested["recall"]

    moved = next(one["path"] for one, other in zip(new, old) if one["class"] != other["class"])
    maskwork.export(keen["output"], "onnx", tmp_path / "onnx")
    assert runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](moved)["class"] == "defect"
    assert "defect, which is favoured" in cli("predict", keen["output"], moved)[1]
    maskwork.report(keen["output"], tmp_path / "r.html")
    assert "For a recall of 95.0%" in (tmp_path / "r.html").read_text()


def test_a_fold_is_scored_with_the_threshold_of_the_others(fitted):
    """So the positive with the lowest score is missed, and the folds do not agree on a threshold."""
    own = folds(fitted[1])
    odds, is_flagged = numbers(own, "probability of defect")[:, 0], own["predicted"] == "defect"
    assert odds[is_flagged].min() < odds[~is_flagged].max()
    assert not is_flagged[np.where(own["label"] == "defect", odds, 1).argmin()]


def test_timm_gets_the_threshold_and_fine_tuning_drops_it(data, tmp_path, cli):
    own = {"model": STORED / "mae", "label_column": "state", "pool": "cls"}
    plain, keen = fit(data, tmp_path / "plain", **own), fit(data, tmp_path / "keen", min_recall=0.95, **own)
    maskwork.export(keen["output"], "timm", tmp_path / "timm")
    models = plain["output"], keen["output"], tmp_path / "timm"
    answers = [maskwork.predict(one, data, split="test", eval_view="whole")["predictions"] for one in models]
    answers = [[one["class"] for one in each] for each in answers]
    assert answers[0] != answers[1] == answers[2]
    start = shutil.copy(tmp_path / "keen/model.safetensors", tmp_path)
    flags = runs.flags(
        {"data_path": data, "label_column": "state", "pool": "cls", "max_steps": 0, "output": tmp_path / "tuned"}
    )
    assert (
        "threshold of --min_recall is dropped"
        in cli("finetune", "--config", "finetune_tiny", "--finetune", start, "--num_workers", 0, *flags)[2]
    )
    torch.testing.assert_close(*(runs.weights(tmp_path / name)["head.bias"] for name in ("tuned", "plain")))


@pytest.mark.parametrize(
    ("flags", "message", "cure"),
    [
        (
            "--label_column site --min_recall 0.9",
            "which of 'Köln', 'Oslo' must not be missed.*--positive",
            "--positive Oslo",
        ),
        (
            "--label_column state --min_recall 0.99",
            "at least 99 .* 'defect' has 40.*--min_recall 0.97",
            "--min_recall 0.97",
        ),
        (
            "--label_column tags --target labels --empty_labels none --min_recall 0.97",
            "'blue' has 30.*--positive",
            "--positive red",
        ),
        ("--label_column state --min_recall 0.9 --positive bad", "the classes are 'defect', 'good'", None),
        ("--label_column state --min_recall 0.9 --positive good defect", "not all", None),
        ("--positive defect", "Give --min_recall", None),
        ("--min_recall 95", "less than 1", None),
        ("--target number --min_recall 0.9", "--target number has none", None),
        ("--target mask --min_recall 0.9", "--target mask has none", None),
    ],
)
def test_a_threshold_that_cannot_be_set_stops(flags, message, cure, data, tmp_path, cli):
    command = ["fit", runs.TEACHER, "--data_path", data, "--output", tmp_path, "--num_workers", 0, *flags.split()]
    status, _, error = cli(*command)
    assert status == 2 and re.search(message, error)
    if cure:
        status, out, _ = cli(*command, "--folds", 2, *cure.split())
        assert status == 0 and "is flagged from a probability of" in out
