"""The labels here have nothing to do with the pixels, so only a leak scores above chance."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import maskwork
from maskwork.datasets.sources.splitting.division import divide
from maskwork.jobs.training_record import manifest_of
from tests import runs
from tests.jobs.fit.pictures import as_list, fit, review

QUICK = {"max_steps": 2, "aa": None, "reprob": 0}


def scene(rng):
    return np.asarray(Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32), Image.BICUBIC)) * 1.0


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, **options)


def scans(root, name, own=0.25):
    """Five of each of 20 patients, as rows of a path, a label, a patient and a scan."""
    rng, rows = np.random.default_rng(0), []
    for patient in range(20):
        base, label = scene(rng), "ab"[patient % 2]
        for scan in range(5):
            rows.append(
                [name.format(label=label, patient=patient, scan=scan, any=rng.integers(2**40)), label, patient, scan]
            )
            save(root / rows[-1][0], (1 - own) * base + own * scene(rng))
    return rows


def is_chance(summary):
    return summary["interval"][0] < 0.5 and summary["score"] < 0.65


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    root = tmp_path_factory.mktemp("patients")
    return root, scans(root, "{any}.png")


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("{label}/patient{patient}/scan{scan}.png", "their folder"),
        ("{label}/x{patient}y/{any}.png", "their folder"),
        ("{label}/patient{patient:02}_scan{scan}.png", "the start of their names"),
        ("{label}/{patient}-{scan}.png", "the start of their names"),
        ("{label}/img{patient}_jpg.rf.{any:032x}.png", "the name before .rf."),
    ],
)
def test_folders_and_names_link_and_the_flag_undoes_it(name, why, tmp_path, cli):
    scans(tmp_path / "data", name)
    status, out, notices = cli(
        "fit", runs.TEACHER, "--data_path", tmp_path / "data", "--output", tmp_path / "a", "--json"
    )
    assert status == 0 and is_chance(json.loads(out)) and f"100 samples by {why}" in notices
    unlinked = fit(tmp_path / "data", tmp_path / "b", find_links=False)
    assert "--no_find_links" in notices and unlinked["score"] > json.loads(out)["score"] + 0.1


@pytest.mark.parametrize(
    ("cell", "named"),
    [
        (lambda patient, scan: f"p{patient}", None),
        (lambda patient, scan: f"{patient:03}" if scan % 2 else patient, "who"),
        (lambda patient, scan: "" if scan else f"p{patient}", "who"),
    ],
    ids=["unnamed", "zeros", "merged cells"],
)
def test_a_column_links(cell, named, patients, tmp_path):
    root, rows = patients
    data = as_list(
        tmp_path / "list.csv", [[root / path, label, cell(*at)] for path, label, *at in rows], "path,label,who"
    )
    summary = fit(data, tmp_path / "run", group_column=named)
    assert is_chance(summary) and summary["groups"] <= 20


def test_families_that_only_the_features_show(patients, tmp_path, cli, caplog):
    root, rows = patients
    data = as_list(root / "bare.csv", [row[:2] for row in rows], "path,label")
    status, out, _ = cli("fit", runs.TEACHER, "--data_path", data, "--output", tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert status == 0 and is_chance(summary) and summary["families"]["score_without"] > summary["score"] + 0.15
    assert "families that look alike" in out and cli("report", tmp_path / "run")[0] == 0
    assert "Hidden families" in (tmp_path / "run/report.html").read_text()

    caplog.set_level(logging.INFO, "maskwork")
    settings = {"device": "cpu", "num_workers": 0, "validation_share": 0.3, "pool": "levels", "input_size": 24, **QUICK}
    maskwork.finetune(output=tmp_path / "tuned", data_path=data, finetune=runs.TEACHER, **settings)
    held, who = manifest_of(tmp_path / "tuned").roles == 1, np.array([row[2] for row in rows])
    assert "divided again" in caplog.text and np.isin(who[held], who[~held]).mean() < 0.5
    caplog.clear()
    assert maskwork.probe(runs.TEACHER, data, pool="cls")["count"] and "divided again" in caplog.text


def test_copies_link_across_named_groups(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(80):
        pixels = scene(rng)
        for copy in (pixels, pixels[:, ::-1] * 0.9):
            rows.append([f"{rng.integers(2**40)}.png", "ab"[number % 2], f"p{len(rows)}"])
            save(tmp_path / rows[-1][0], copy)
    summary = fit(as_list(tmp_path / "list.csv", rows, "path,label,who"), tmp_path / "run", group_column="who")
    assert is_chance(summary) and summary["groups"] <= 80


def test_copies_of_a_mask_stay_in_one_fold(tmp_path, monkeypatch):
    monkeypatch.setattr("maskwork.jobs.fit.patches.mask_head._FEWEST_STEPS", 40)
    rng = np.random.default_rng(0)
    for _ in range(9):
        pixels, mask = scene(rng), (scene(rng)[..., 0] > 128) * 255
        for name in rng.integers(2**40, size=3):
            save(tmp_path / f"data/images/{name}.png", pixels)
            save(tmp_path / f"data/masks/{name}.png", mask)
    summary = fit(tmp_path / "data", tmp_path / "run", target="mask")
    assert summary["groups"] == 9 and summary["score"] < 0.45


def test_images_that_were_saved_again_are_left_out_and_counted(tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "data"
    for number in range(60):
        pixels, label = scene(rng), "ab"[number % 2]
        save(data / f"train/{label}/{number}.jpg", pixels, quality=95)
        save(data / f"test/{label}/t{number}.jpg", pixels if number < 30 else scene(rng), quality=85)
    assert "30 of the 60 test samples" in fit(data, tmp_path / "fit")["warnings"][0]
    assert sum(row["reason"] == "near-duplicate in another split" for row in review(tmp_path / "fit")) == 30
    runs.train("classifier", tmp_path / "tuned", data_path=data, **QUICK)
    for run in ("fit", "tuned"):
        trained = maskwork.predict(tmp_path / run, data, split="train")["predictions"]
        copies = sum(int(Path(one["path"]).stem) < 30 for one in trained)
        result = maskwork.evaluate(tmp_path / run, data, split="test")
        assert result["count"] == 60 - copies <= 36 and f"{copies} samples" in result["warnings"][0]


@pytest.mark.parametrize("heading", ["patient", "Patient ID"])
def test_later_scans_of_the_same_patients_are_not_scored(heading, patients, tmp_path):
    root, rows = patients
    first, later = (
        [[root / path, y, f"p{who}"] for path, y, who, scan in rows if (scan == 4) == last] for last in (0, 1)
    )
    fit(as_list(tmp_path / "first.csv", first, "path,label,patient"), tmp_path / "run", group_column="patient")
    data = as_list(tmp_path / "later.csv", later, f"path,label,{heading}")
    with pytest.raises(maskwork.UserError, match=r"others of their groups.*--no_find_links"):
        maskwork.evaluate(tmp_path / "run", data)
    assert maskwork.evaluate(tmp_path / "run", data, find_links=False)["count"] == 20


def test_a_model_knows_its_samples_when_they_are_renamed_and_saved_again(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        save(tmp_path / f"before/{'ab'[number % 2]}/IMG_{number}.png", pixels := scene(rng))
        save(tmp_path / f"after/{'ab'[number % 2]}/photo{number}.jpg", pixels.repeat(2, 0).repeat(2, 1), quality=90)
    fit(tmp_path / "before", tmp_path / "run")
    with pytest.raises(maskwork.UserError, match="only samples that the model was trained on"):
        maskwork.evaluate(tmp_path / "run", tmp_path / "after")


def test_a_fine_tuned_encoder_is_scored_only_on_what_it_has_not_learned(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(60):
        save(tmp_path / f"data/{'ab'[number % 2]}/{number}.png", scene(rng))
    runs.train("classifier", tmp_path / "tuned", data_path=tmp_path / "data", validation_share=0.2, **QUICK)
    for run, start in (("first", "tuned"), ("second", "first")):
        summary = fit(tmp_path / "data", tmp_path / run, tmp_path / start)
        assert (summary["count"], summary["train_count"]) == (12, 60) and "48 of the training" in summary["warnings"][0]
    for path in maskwork.predict(tmp_path / "tuned", tmp_path / "data", split="validation")["predictions"]:
        (tmp_path / "data" / path["path"]).unlink()
    with pytest.raises(maskwork.UserError, match=r"nothing is left to score.*--no_find_links"):
        fit(tmp_path / "data", tmp_path / "none", tmp_path / "tuned")
    assert fit(tmp_path / "data", tmp_path / "all", tmp_path / "tuned", find_links=False)["count"] == 48


def test_a_weak_encoder_links_no_different_images(plain_run, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(300):
        save(tmp_path / f"data/{'ab'[number % 2]}/{number}.png", scene(rng) * rng.uniform(0.2, 1))
    summary = fit(tmp_path / "data", tmp_path / "run", plain_run("mae"))
    assert not any(row["other_path"] for row in review(tmp_path / "run")) and "families" not in summary


def test_names_of_another_scheme_are_not_linked_with_the_leaves(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(120):
        label = "ab"[number // 3 % 2]
        name = f"{number // 3}_{rng.integers(10**6)}" if number < 60 else f"{label}photo{number}"
        save(tmp_path / f"data/{label}/{name}.png", scene(rng))
    assert len(set(divide(tmp_path / "data", labelled=True).catalog.links.sets)) == 20 + 60


def test_class_folders_are_no_groups_when_a_list_corrects_some_labels(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(120):
        folder, label = "abcdef"[number % 6], "abcdef"[(number + (number < 12)) % 6]
        rows.append([f"{folder}/{folder}{number}.png", label])
        save(tmp_path / rows[-1][0], scene(rng))
    division = divide(as_list(tmp_path / "list.csv", rows, "path,label"), labelled=True)
    assert len(set(division.catalog.links.sets)) == 120
