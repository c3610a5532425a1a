"""`fit --target anomaly`, and what the other commands make of its run."""

import csv
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import maskwork
from maskwork.core.measure.thresholds import exceeded_by
from maskwork.core.models.patch_memory import PatchMemory, oddness
from maskwork.errors import UserError
from maskwork.jobs.fit.patches import anomalies
from maskwork.jobs.models import open_model
from tests import runs
from tests.jobs.fit.patches.parts import hottest, inspected, part
from tests.jobs.fit.pictures import as_list, fit

HERE = {"device": "cpu", "num_workers": 0}


def detector(data, output, **settings):
    return fit(data, output, target="anomaly", **{"input_size": 48, **settings})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    spots = inspected(root / "data")
    return root / "data", root / "run", spots, detector(root / "data", root / "run")


def test_it_learns_from_good_images_and_finds_the_spots(made, cli):
    data, run, _, summary = made
    assert (summary["metric"], summary["auc"], summary["threshold"]) == ("false_alarms", None, {"false_alarms": 0.05})
    result = maskwork.evaluate(run, data, by="folder", **HERE)
    assert (result["auc"], result["recall"], result["count"]) == (1, 1, 16)
    assert result["false_alarms"] <= 0.25
    assert (result["unfamiliar"] >= 3, result["warnings"]) == (True, [])  # defects are no sign of another camera
    assert result["by"]["values"]["test/spot"]["recall"] == 1
    status, out, _ = cli("predict", run, data / "test/spot/s0.png")
    assert status == 0
    assert ": anomaly, score " in out


def test_the_heat_lies_on_the_spot_and_the_maps_are_no_data(made, tmp_path):
    data, run, spots, _ = made
    shutil.copytree(data / "test", tmp_path / "new")
    for _ in range(2):
        result = maskwork.predict(run, tmp_path / "new", heat_maps=tmp_path / "new/heat", **HERE)
        assert result["count"] == len(list((tmp_path / "new/heat").iterdir())) == 16
    for name, place in spots.items():
        assert abs(hottest(tmp_path / f"new/heat/{name}.heat-map.jpg", (48, 48)) - place).max() < 6
    good = min(result["predictions"], key=lambda one: one["score"])["path"].rpartition("/")[2][:-4]
    assert np.ptp(np.asarray(Image.open(tmp_path / f"new/heat/{good}.heat-map.jpg")), axis=2).max() < 60


def test_the_report_shows_heat_maps_unless_the_data_is_gone(made, tmp_path):
    shutil.copytree(made[0], tmp_path / "data")
    detector(tmp_path / "data", tmp_path / "run")
    maskwork.report(tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert page.count("<b>anomaly</b>, predicted: anomaly, score") == 5
    shutil.rmtree(tmp_path / "data")
    maskwork.report(tmp_path / "run")
    assert "Heat maps" not in (tmp_path / "run/report.html").read_text()


def test_a_spot_in_one_tile_counts_in_full_in_the_export_too(tmp_path):
    spots = inspected(tmp_path / "data", good=6, test=2, size=(96, 130))
    detector(tmp_path / "data", tmp_path / "run", tile=48)
    found = maskwork.predict(tmp_path / "run", tmp_path / "data/test", heat_maps=tmp_path / "heat", **HERE)
    maskwork.export(tmp_path / "run", "onnx", tmp_path / "export")
    script = runpy.run_path(str(tmp_path / "export/predict.py"))
    for one in found["predictions"]:
        assert script["predict"](one.pop("path")) == {**one, "score": pytest.approx(one["score"], rel=1e-3)}
    assert [one["class"] for one in found["predictions"][2:]] == ["anomaly"] * 2
    for name, place in spots.items():
        assert abs(hottest(tmp_path / f"heat/{name}.heat-map.jpg", (96, 130)) - place).max() < 6


def test_labelled_defects_are_scored_and_set_the_threshold_but_are_not_remembered(tmp_path):
    rows = [[f"{n}.png", "OK" if n < 20 else "scratch", "train" if n % 8 else "validation"] for n in range(32)]
    for n, (name, label, _) in enumerate(rows):
        part(tmp_path / name, n, None if label == "OK" else "red")
    summary = detector(as_list(tmp_path / "all.csv", rows), tmp_path / "all", min_recall=0.8)
    assert (summary["recall"], summary["validation"]["auc"], summary["threshold"]) == (1, 1, {"min_recall": 0.8})
    with open(tmp_path / "all/folds.csv", newline="") as file:
        folds = list(csv.DictReader(file))
    truth = [row["label"] == "anomaly" for row in folds]
    assert roc_auc_score(truth, [float(row["score"]) for row in folds]) == summary["auc"]
    alarms = [row["predicted"] == "anomaly" for row in folds if row["label"] == "good"]
    assert np.mean(alarms) == pytest.approx(summary["false_alarms"])
    detector(as_list(tmp_path / "good.csv", rows[:20]), tmp_path / "good")
    assert torch.equal(*(open_model(tmp_path / name).tensors["memory.patches"] for name in ("all", "good")))
    with pytest.raises(UserError, match="at least 19 anomalies"):
        detector(tmp_path / "all.csv", tmp_path / "few", min_recall=0.95)


def test_copies_do_not_lower_the_threshold_and_the_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(anomalies, "_MOST_PATCHES", 900)
    for n in range(40):
        part(path := tmp_path / f"data/{n:02}.png", n % 20)
        noise = np.random.default_rng(n).integers(0, 3, (48, 48, 3), np.uint8)
        Image.fromarray(np.asarray(Image.open(path)) + noise).save(path)
        part(tmp_path / f"new/{n}.png", 100 + n)
    summary = detector(tmp_path / "data", tmp_path / "run", false_alarms=0.03)
    assert summary["threshold"]["false_alarms"] >= 1 / 21
    assert open_model(tmp_path / "run").tensors["memory.patches"].shape[2] == 900
    found = maskwork.predict(tmp_path / "run", tmp_path / "new", **HERE)["predictions"]
    assert np.mean([one["class"] == "anomaly" for one in found]) <= 0.2


@pytest.mark.parametrize("split", ["test", "validation"])
def test_good_photographs_of_a_training_part_are_not_scored_but_its_defects_are(split, tmp_path):
    def photograph(number, own, spot=None):
        """A part has its colour, and each photograph its own faint pattern, so that no thumbnails are alike."""
        part(path := tmp_path / f"{len(rows)}.png", len(rows), spot, side=1, spread=2)
        colour = np.random.default_rng(number).integers(-100, 100, 3)
        Image.fromarray((np.asarray(Image.open(path)) + colour).clip(0, 255).astype(np.uint8)).save(path)
        rows.append([path.name, "spot" if spot else "good", own])

    rows = []
    for number in range(30):
        photograph(number, "train")
        photograph(number, "train")
    for number in range(10):
        photograph(number, split)
        photograph(100 + number, split)
        photograph(10 + number, split, "red")
    data = as_list(tmp_path / "all.csv", rows)
    detector(data, tmp_path / "run")
    counts = maskwork.evaluate(tmp_path / "run", data, split=split, **HERE)["per_class"]
    assert counts["anomaly"]["count"] == 10
    assert 5 <= counts["good"]["count"] <= 10  # a new part may have a colour close to an old one's


def test_labels_that_do_not_say_what_is_good_are_asked_about(tmp_path):
    for n in range(12):
        part(tmp_path / f"data/{('monday', 'friday')[n % 2]}/{n}.png", n)
    with pytest.raises(UserError, match="'friday', 'monday'"):
        detector(tmp_path / "data", tmp_path / "run")
    with pytest.raises(UserError, match="names 'sunday'"):
        detector(tmp_path / "data", tmp_path / "run", good_label="sunday")
    assert detector(tmp_path / "data", tmp_path / "one", good_label="Monday")["metric"] == "auc"
    summary = detector(tmp_path / "data", tmp_path / "all", good_label="all")
    assert (summary["train_count"], summary["threshold"]) == (12, {"false_alarms": 1 / 13})
    part(tmp_path / "new/cracked/0.png", 50, "red")
    chosen = maskwork.select(tmp_path / "all", tmp_path / "new", count=1, output=tmp_path / "next.csv", **HERE)
    assert (chosen["next"], "--good_label" in chosen["warnings"][0]) == (None, True)
    with pytest.raises(UserError, match="give --good_label good"):
        maskwork.evaluate(tmp_path / "all", tmp_path / "new", **HERE)
    assert maskwork.evaluate(tmp_path / "all", tmp_path / "new", good_label="good", **HERE)["recall"] == 1
    for name, split in (("data", "train"), ("new", "test")):
        shutil.copytree(tmp_path / name, tmp_path / "both" / split)
    with pytest.raises(UserError, match="give --good_label all good"):
        detector(tmp_path / "both", tmp_path / "split", good_label="all")
    assert detector(tmp_path / "both", tmp_path / "split", good_label=["all", "good"])["metric"] == "false_alarms"


@pytest.mark.parametrize(("second", "good_label"), [("spot", "good"), ("ok", None), ("fine", "fine")])
def test_a_folder_without_labels_stays_good_beside_a_list_with_some(second, good_label, made, tmp_path):
    rows = [[made[0] / f"test/spot/s{n}.png", label] for n, label in enumerate(["spot", second, "", ""])]
    shutil.copytree(made[0] / "train/good", tmp_path / "plain/train")
    if second == "ok":
        part(tmp_path / "plain/test/spot/0.png", 70, "red")
    rounds = (as_list(tmp_path / f"{n}.csv", own, "path,label") for n, own in enumerate([rows[:3], rows[3:]]))
    data = ",".join(map(str, [tmp_path / "plain", *rounds]))
    if good_label:
        with pytest.raises(UserError, match="If none is good, give --good_label good"):
            detector(data, tmp_path / "run")
    assert detector(data, tmp_path / "run", good_label=good_label)["train_count"] == 26
    with open(tmp_path / "run/folds.csv", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)].count("anomaly") == 1 + (second == "spot")


def test_its_own_predictions_are_not_taken_for_good_samples(made, tmp_path):
    data, run = made[:2]
    maskwork.predict(run, data / "test", output=tmp_path / "found.csv", **HERE)
    with pytest.raises(UserError, match="empty the cell of 'unfamiliar'"):
        detector(tmp_path / "found.csv", tmp_path / "run")
    shutil.copytree(data / "train/good", tmp_path / "plain")
    assert detector(f"{tmp_path / 'plain'},{tmp_path / 'found.csv'}", tmp_path / "both")["train_count"] == 24
    (tmp_path / "found.csv").write_text(re.sub('"(true|false)"', "", (tmp_path / "found.csv").read_text()))
    assert detector(tmp_path / "found.csv", tmp_path / "run")["auc"] == 1


def test_an_encoder_that_has_learned_every_label_is_named_as_the_cause(made, tmp_path):
    rows = [[path, path.parent.name, "train"] for path in sorted(made[0].glob("test/*/*.png"))]
    rows += [[made[0] / f"train/good/{n}.png", "good", "validation"] for n in range(3)]
    data, tuned = as_list(tmp_path / "list.csv", rows), tmp_path / "tuned"
    maskwork.finetune(data_path=data, finetune=runs.TEACHER, output=tuned, max_steps=1, **HERE)
    with pytest.raises(UserError, match=r"fine-tuned on all the training samples.*--no_find_links"):
        detector(data, tmp_path / "run", model=tuned)
    assert detector(data, tmp_path / "run", model=tuned, find_links=False)["train_count"] == 16


def test_what_cannot_be_done_is_refused(made, tmp_path):
    data, run = made[:2]
    with pytest.raises(UserError, match="Run `maskwork fit --target anomaly`"):
        maskwork.finetune(data_path=data, target="anomaly", output=tmp_path / "run", **HERE)
    with pytest.raises(UserError, match="false_alarms is for --target anomaly"):
        fit(data, tmp_path / "run", false_alarms=0.1)
    with pytest.raises(UserError, match="Give --format onnx"):
        maskwork.export(run, "timm", tmp_path / "export")


@pytest.mark.parametrize("count", [19, 40, 300])
def test_a_new_score_exceeds_the_threshold_with_the_stated_chance(count):
    draws = np.random.default_rng(0).random((2000, count))
    assert 0.044 < np.mean([1 - exceeded_by(0.05, scores) for scores in draws]) < 0.053


def test_the_score_is_the_mean_distance_of_the_farthest_hundredth():
    torch.manual_seed(0)
    memory, levels = PatchMemory(2, 5, 7), torch.randn(3, 10, 300)
    memory.patches, memory.scale = torch.nn.functional.normalize(torch.randn(2, 5, 7), dim=1), torch.tensor([2.0, 3.0])
    for image, score in zip(levels, oddness(memory(levels))):
        each = zip(image.view(2, 5, 300, 1), memory.patches[:, :, None], memory.scale)
        plain = sum(s * (1 - torch.cosine_similarity(own, known, dim=0)).min(1).values for own, known, s in each)
        assert score.item() == pytest.approx(plain.sort().values[-3:].mean().item(), rel=1e-4)
