"""No patient and no file is on both sides, and nothing that was trained on is scored unasked."""

import json
import logging
import shutil

import numpy as np
import pytest
from PIL import Image

import maskwork
from maskwork.commands.pack import pack
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links import prints
from maskwork.datasets.sources.splitting.division import divide
from maskwork.errors import UserError
from maskwork.jobs.prepare.settings import reading_of
from tests import runs
from tests.datasets.sources.cases import picture, write

QUICK = {"max_steps": 2, "aa": None, "reprob": 0}


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level(logging.INFO, "maskwork")


def divided(data, share=0.1, **layout):
    return divide(data, Reading(layout=LayoutSettings(**layout)), labelled=True, validation_share=share)


def names(division, rows):
    return [division.catalog.listing.names[row] for row in rows]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """A run that held out 10 of 40 pictures. Leave it as it is."""
    root = tmp_path_factory.mktemp("seeded")
    data = runs.make_classes(root, train=20, validation=None) / "train"
    runs.train("classifier", root / "run", data_path=data, validation_share=0.25, **QUICK)
    return data, root / "run"


def test_patients_are_parted_by_a_column_that_nobody_named(cases, tmp_path, cli):
    data = cases / "patients/labels.csv"
    runs.train("classifier", tmp_path / "run", data_path=data, validation_share=0.3, **QUICK)
    patients = [
        {
            int(found["path"].rpartition("/")[2][:-4]) // 5
            for found in maskwork.predict(tmp_path / "run", data, split=split)["predictions"]
        }
        for split in ("train", "validation")
    ]
    assert list(map(len, patients)) == [14, 6] and not patients[0] & patients[1]
    moved = shutil.copytree(cases / "patients", tmp_path / "moved") / "labels.csv"
    result = maskwork.evaluate(tmp_path / "run", moved)
    assert (result["count"], result["groups"]) == (30, 6) and np.diff(result["top1_interval"]) > 0.38
    assert "on 30 samples of 6 groups" in cli("evaluate", tmp_path / "run", "--data_path", data)[1]


@pytest.mark.parametrize(
    ("heading", "cell", "is_group"),
    [
        ("x", lambda n: 100 + n // 5, True),
        ("x", lambda n: f"S{n % 25}", False),
        ("x", lambda n: n // 5 % 10, True),
        ("slide", lambda n: n % 3, True),
        ("sex", lambda n: "MF"[n % 2], False),
        ("width", lambda n: 100 * (n % 7), False),
        ("weight", lambda n: n // 5 / 3, False),
        ("number", lambda n: n, False),
        ("class_id", lambda n: 7 + n // 5 % 2, False),
    ],
)
def test_a_group_is_known_by_its_values_whatever_its_heading(heading, cell, is_group, cases, tmp_path):
    rows = (f"{cases}/patients/{n}.png,{n // 5 % 2},{cell(n)}" for n in range(100))
    assert bool(divided(write(tmp_path / "list.csv", [f"path,label,{heading}", *rows])).catalog.links.keys) == is_group


def test_groups_by_pattern_with_mixed_labels_and_against_a_given_split(tmp_path):
    for n in range(60):
        write(tmp_path / f"train/{'abc'[n % 3]}/part{n // 6}_{n}.png", picture(n))
    division = divided(tmp_path, 0.2, group_pattern=r"part(\d+)")
    sides = [{name.split("part")[1][0] for name in names(division, rows)} for rows in (division.train, division.held)]
    assert list(map(len, sides)) == [8, 2] and not sides[0] & sides[1]
    write(tmp_path / "val/a/part3_x.png", picture(99))
    write(tmp_path / "val/a/part77_x.png", picture(98))
    division = divided(tmp_path, group_pattern=r"part([0-9]+)")
    assert names(division, division.held) == ["val/a/part77_x.png"]
    with pytest.raises(UserError, match="does not match"):
        divided(tmp_path, group_pattern=r"_(\d+)")
    with pytest.raises(UserError, match="None of the 3 groups can be held out"):
        divided(tmp_path / "train", group_pattern=r"^(\w)/")


@pytest.mark.parametrize(("name", "count"), [("copies", 8), ("lists/overlap.csv", 10)])
def test_copies_across_splits_are_counted_and_named_and_not_scored_unasked(name, count, cases, tmp_path, cli):
    status, _, notices = cli(*runs.command("classifier", tmp_path, data_path=cases / name, **QUICK))
    assert (
        status == 0
        and f"{count} of the {count} validation samples are linked to samples that are trained on" in notices
    )
    assert "0.png" in notices and notices.index("are linked") < notices.index("parameters")
    assert "samples are held out" in notices
    assert "were trained on" in maskwork.evaluate(tmp_path, cases / name, split="all")["warnings"][0]


def test_a_few_copies_are_left_out_of_validation(cases, tmp_path):
    data = shutil.copytree(cases / "copies", tmp_path / "data")
    for n in range(3):
        write(data / f"validation/a/new{n}.png", picture(100 + n))
    assert runs.train("classifier", tmp_path / "run", data_path=data, **QUICK)["count"] == 3
    assert maskwork.evaluate(tmp_path / "run", data)["count"] == 3


def test_repeated_rows_and_files_stay_on_one_side(cases, tmp_path):
    for n in range(90):
        write(tmp_path / f"{'ab'[n % 2]}/{n}.png", picture(n % 30))
    for data, period in ((cases / "lists/repeats.csv", 40), (tmp_path, 30)):
        for share in (0.1, 0.15, 0.3):
            division = divided(data, share)
            train, held = ({int(name[2:-4]) % period for name in names(division, rows)} for rows in division[1:3])
            assert held and len(train | held) == period and not train & held


def test_only_files_of_one_size_are_read_and_large_data_remembers_the_answer(tmp_path, monkeypatch):
    for n in range(30):
        write(tmp_path / f"{'train' if n < 20 else 'val'}/{'ab'[n % 2]}/{n}.png", bytes([n]) * (1 + n % 27))
    read, digests_of = [], prints.digests_of
    monkeypatch.setattr(
        prints, "digests_of", lambda data, rows, *more: read.extend(rows) or digests_of(data, rows, *more)
    )
    monkeypatch.setattr(prints, "MOST_SAMPLES", 10)
    monkeypatch.setattr("maskwork.datasets.sources.containers.index._SETTLE_NS", 0)
    assert len(divided(tmp_path).held) == 10 and len(read) == 6
    assert len(divided(tmp_path).held) == 10 and len(read) == 6


@pytest.mark.parametrize("hashed", [0, 1000])
def test_only_what_the_run_held_out_is_scored_wherever_the_files_go(hashed, seeded, tmp_path, monkeypatch):
    monkeypatch.setattr(prints, "MOST_SAMPLES", hashed)
    data, run = shutil.copytree(seeded[0], tmp_path / "data"), tmp_path / "run"
    runs.train("classifier", run, data_path=data, validation_share=0.25, **QUICK)
    held = [found["path"] for found in maskwork.predict(run, data, split="validation")["predictions"]]
    for path in held[:5]:
        (data / path).unlink()
    runs.make_pictures(tmp_path / "new/red", 3, seed=9)
    shutil.copy(tmp_path / "new/red/0.jpg", data / "red/new.jpg")
    assert len(held) == 10 and maskwork.evaluate(run, data)["count"] == 5
    assert maskwork.evaluate(run, pack(str(data), str(tmp_path / "pack"), short_side=20)["output"])["count"] == 5
    assert maskwork.evaluate(run, data.rename(tmp_path / "moved"))["count"] == 5
    trained = maskwork.predict(run, tmp_path / "moved", split="train")["predictions"][-1]["path"]
    shutil.copy(trained, tmp_path / "new/red" / ("renamed.jpg" if hashed else trained.rpartition("/")[2]))
    result = maskwork.evaluate(run, tmp_path / "new")
    assert result["count"] == 3 and "linked to them: 1 sample" in result["warnings"][0]


def test_a_trained_file_under_a_held_out_name_is_not_scored(seeded, tmp_path):
    data, run = shutil.copytree(seeded[0], tmp_path / "data"), tmp_path / "run"
    runs.train("classifier", run, data_path=data, validation_share=0.25, **QUICK)
    shutil.copy(*(maskwork.predict(run, data, split=one)["predictions"][0]["path"] for one in ("train", "validation")))
    assert maskwork.evaluate(run, data)["count"] == 9


def test_samples_are_known_in_a_dataset_and_a_smaller_pack_but_not_without_the_run(seeded, tmp_path):
    items = [(Image.open(path), path.parent.name) for path in sorted(seeded[0].glob("*/*"))]
    smaller = pack(str(shutil.copytree(seeded[0], tmp_path / "data/more").parent), str(tmp_path / "pack"), 20)["output"]
    alone = shutil.copy(seeded[1] / "model.safetensors", tmp_path)
    assert [maskwork.evaluate(seeded[1], data)["count"] for data in (items, smaller)] == [10, 10]
    assert "whether or not they were trained on" in maskwork.evaluate(alone, seeded[0])["warnings"][0]


def test_an_unlabelled_test_split_does_not_hide_a_group_among_several_labels(cases, tmp_path):
    rows = (
        f"{cases}/patients/{n}.png,{'a|b'[: n % 2 * 2 + 1] + ',train' if n < 80 else ',test'},S{n % 12}"
        for n in range(100)
    )
    data = write(tmp_path / "list.csv", ["path,labels,split,site", *rows])
    assert (
        "'site'"
        in divide(data, reading_of(LayoutSettings(target="labels"), False), labelled=True).catalog.links.keys[0].title
    )


def test_a_probe_is_judged_as_evaluate_judges(seeded, cases, plain_run, cli):
    data, encoder = cases / "lists/overlap.csv", plain_run("mae")
    assert maskwork.probe(encoder, data)["count"] < 10
    result = maskwork.probe(encoder, cases / "lists/phases.csv", split="test")
    low, high = result["linear_top1_interval"]
    assert (result["train_count"], result["count"]) == (20, 10) and low <= result["linear_top1"] <= high > low
    assert maskwork.probe(seeded[1], seeded[0])["count"] == 10
    status, out, notices = cli("compare", seeded[1], encoder, "--data_path", seeded[0], "--json")
    assert status == 0 and json.loads(out)["count"] == 10 and "Samples: 30 train, 10 validation." in notices


def test_comparing_on_the_test_split_counts_each_sample_once(seeded, plain_run, tmp_path, cli):
    data = runs.make_classes(tmp_path, train=20)
    (data / "validation").rename(data / "test")
    notices = cli("compare", seeded[1], plain_run("mae"), "--data_path", data, "--split", "test")[2]
    assert "Samples: 40 train, 11 test." in notices


def test_weights_are_validated_only_on_what_they_have_not_learned(seeded, tmp_path):
    summary = runs.train("classifier", tmp_path, data_path=seeded[0], finetune=seeded[1], validation_share=0.5, **QUICK)
    assert summary["count"] == 10


def test_a_run_that_starts_afresh_does_not_inherit_best_weights(seeded, tmp_path):
    run = shutil.copytree(seeded[1], tmp_path / "run")
    for name in ("model.safetensors", "summary.json", "checkpoints/step-00000002.safetensors"):
        (run / name).unlink()
    before = (run / "best.safetensors").read_bytes()
    other = runs.make_classes(tmp_path / "other", classes=("x", "y"))
    summary = runs.train("classifier", run, data_path=other, resume=True, max_steps=1, lr=0)
    assert (summary["best_step"], summary["best_score"]) == (1, summary["top1"])
    assert maskwork.evaluate(run / "best.safetensors", other)["classes"] == ["x", "y"]
    assert (run / "earlier-best.safetensors").read_bytes() == before


def test_the_best_weights_are_validated_again_when_the_validation_files_change(tmp_path, caplog):
    data = runs.make_classes(tmp_path / "data", validation=(5, 5))
    settings = {**QUICK, "data_path": data, "max_steps": 20, "lr": 3e-3, "eval_every": 10, "mixup": 0, "cutmix": 0}
    assert runs.train("classifier", tmp_path / "run", **settings)["best_score"] == 1
    runs.train("classifier", tmp_path / "run", **settings, resume=True)
    assert "validated again" not in caplog.text
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (data / "validation" / old).rename(data / "validation" / new)
    summary = runs.train("classifier", tmp_path / "run", **settings, resume=True)
    assert summary["best_score"] == summary["top1"] == 0 and "validated again" in caplog.text


def test_the_best_weights_are_scored_on_a_split_that_did_not_choose_them(tmp_path):
    data = runs.make_classes(tmp_path / "data", validation=(5, 5))
    runs.make_pictures(data / "test/red", 3, seed=9)
    runs.train("classifier", tmp_path / "run", data_path=data, **QUICK)
    assert [maskwork.evaluate(tmp_path / model, data)["count"] for model in ("run", "run/best.safetensors")] == [10, 3]
