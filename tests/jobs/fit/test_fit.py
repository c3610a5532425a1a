"""`fit`, from the files to the exports."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.jobs.fit import head
from maskwork.jobs.fit.against_start import starting_weights
from maskwork.jobs.models import open_model
from tests import runs
from tests.jobs.fit.pictures import as_list, coloured, fit, picture, review


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    rows = coloured(root)
    return root, rows, fit(as_list(root / "list.csv", rows), root / "run")


def test_the_run_is_an_ordinary_one(fitted, cli, tmp_path):
    root, rows, summary = fitted
    run, data = root / "run", root / "list.csv"
    assert summary["interval"][0] < summary["score"] == summary["balanced_accuracy"] > 0.95
    assert (summary["count"], summary["folds"], summary["input_size"]) == (60, 10, [18, 30])
    result = maskwork.evaluate(run, data)
    predictions = maskwork.predict(run, data, split="test")["predictions"]
    assert (
        result["count"] == 15
        and result["top1"] == np.mean([p["class"] == r[1] for p, r in zip(predictions, rows[60:])]) > 0.9
    )
    assert cli("fit", runs.TEACHER, "--data_path", data, "--pool", "cls", "--output", tmp_path / "cls")[0] == 0
    assert maskwork.compare([run, tmp_path / "cls"], data)["count"] == 15
    assert cli("report", run, tmp_path / "cls", "--output", tmp_path / "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert all(
        text in page for text in ("ROC curve", "cross-validated in 10 folds", "On the same 60 samples", "true class")
    )
    status, _, error = cli("fit", runs.TEACHER, "--data_path", data, "--output", run)
    assert status == 2 and "already holds a run" in error


def test_stored_features_give_what_the_whole_model_gives(fitted, tmp_path):
    root, rows, _ = fitted
    alone = shutil.copy(root / "run/model.safetensors", tmp_path)  # which has no record that its encoder is frozen
    data = as_list(root / "wrong.csv", [[path, "red", split] for path, _, split in rows[60:]])
    ours, theirs = (maskwork.evaluate(model, data)["mistakes"] for model in (root / "run", alone))
    assert len(ours) == 10 and {m["path"]: m["probability"] for m in ours} == pytest.approx(
        {m["path"]: m["probability"] for m in theirs}, abs=1e-4
    )


def test_corrected_and_added_labels_compute_only_what_is_new(fitted, tmp_path):
    root, rows, _ = fitted
    picture(root / "new.png", (190, 70, 70), 999)
    changed = [["new.png", "red", "train"], [rows[0][0], "blue", "train"], *rows[1:]]
    assert fit(as_list(root / "changed.csv", changed), tmp_path / "run")["computed"] == 1
    assert (review(tmp_path / "run")[0]["path"], review(tmp_path / "run")[0]["predicted"]) == (
        str(root / "0.png"),
        "red",
    )


def test_an_export_that_cannot_hold_the_head_names_the_setting_that_works(fitted, tmp_path):
    root, *_ = fitted
    encoder = runs.train("mae", tmp_path / "mae")["output"]
    with pytest.raises(maskwork.UserError, match="--pool cls"):
        maskwork.export(fit(root / "list.csv", tmp_path / "levels", encoder)["output"], "timm", tmp_path / "no")
    for pool in ("cls", "mean"):
        assert fit(root / "list.csv", tmp_path / pool, encoder, pool=pool)["score"] > 0.9
        assert (
            maskwork.evaluate(
                maskwork.export(tmp_path / pool, "timm", tmp_path / f"timm-{pool}")["output"],
                root / "list.csv",
                eval_view="whole",
            )["top1"]
            > 0.9
        )


def test_int8_is_smaller_and_is_checked_on_held_out_samples(fitted, tmp_path, cli):
    root, *_ = fitted
    encoder = runs.train("mae", tmp_path / "mae", embed_dim=96)["output"]
    fit(root / "list.csv", tmp_path / "run", encoder)
    trial = maskwork.export(tmp_path / "run", "onnx", tmp_path / "int8", quantize="int8")["int8"]
    assert (trial["count"], trial["samples"], trial["agreement"]) == (15, "held-out", 1)
    assert (tmp_path / "int8/model.onnx").stat().st_size == trial["bytes"] < 0.6 * trial["float32_bytes"]
    assert json.loads(runs.start([tmp_path / "int8/predict.py", root / "61.png"]).communicate()[0])["class"] == "green"
    out = cli(
        "export", encoder, "--format", "onnx", "--quantize", "int8", "--data_path", root, "--output", tmp_path / "e"
    )[1]
    assert "cosine" in out and "ms for a sample" in out
    assert cli("export", encoder, "--format", "timm", "--quantize", "int8", "--output", tmp_path / "t")[0] == 2
    (tmp_path / "all").mkdir()
    for name, *_ in fitted[1]:
        shutil.copy(root / name, tmp_path / "all")
    seen = as_list(root / "seen.csv", [row[:2] for row in fitted[1][:60]], "path,label")
    with pytest.raises(maskwork.UserError, match=r"not trained on, and .* has 0\. Give 10 or more with --data_path"):
        maskwork.export(tmp_path / "run", "onnx", tmp_path / "new", quantize="int8", data_path=seen)
    unlabelled = maskwork.export(
        tmp_path / "run", "onnx", tmp_path / "new", quantize="int8", data_path=tmp_path / "all"
    )
    assert unlabelled["int8"]["count"] == 15


def test_shuffled_labels_score_chance(tmp_path):
    rows = coloured(tmp_path, 240, 0)
    labels = np.random.default_rng(0).permutation([row[1] for row in rows])
    summary = fit(
        as_list(tmp_path / "list.csv", [[row[0], label] for row, label in zip(rows, labels)], "path,label"),
        tmp_path / "run",
    )
    assert summary["interval"][0] < 1 / 3 < summary["interval"][1]
    assert (
        max(
            p["probabilities"][p["class"]]
            for p in maskwork.predict(tmp_path / "run", tmp_path / "list.csv")["predictions"]
        )
        < 0.5
    )
    with pytest.raises(maskwork.UserError, match="only samples that the model was trained on"):
        maskwork.evaluate(tmp_path / "run", tmp_path / "list.csv")


def test_near_duplicates_are_listed_and_stay_in_one_fold(tmp_path, cli):
    rows = []
    for n in range(60):
        picture(tmp_path / f"{n}.png", (128, 128, 128), n, spread=70)
        Image.open(tmp_path / f"{n}.png").save(tmp_path / f"{n}.jpg", quality=95, subsampling=0)
        rows += [
            [f"{n}.png", "ab"[n % 2], "train"],
            [f"{n}.jpg", "ab"[n % 2 - (n == 0)], "test" if n == 1 else "train"],
        ]
    summary = fit(as_list(tmp_path / "list.csv", rows), tmp_path / "run")
    assert summary["interval"][0] < 0.6 and "1 of the 1 test samples" in summary["warnings"][0]
    pairs = {(row["reason"], row["path"], row["other_path"]) for row in review(tmp_path / "run") if row["other_path"]}
    assert pairs == {
        ("near-duplicate with another label", str(tmp_path / "0.png"), str(tmp_path / "0.jpg")),
        ("near-duplicate in another split", str(tmp_path / "1.png"), str(tmp_path / "1.jpg")),
    }
    assert cli("report", tmp_path / "run")[0] == 0 and "Near-duplicates" in (tmp_path / "run/report.html").read_text()


def test_many_labels_hold_out_one_part(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_MANY_LABELS", 50)
    summary = fit(fitted[0] / "list.csv", tmp_path / "part")
    assert (summary["folds"], summary["count"], summary["train_count"]) == (1, 12, 60)
    assert fit(fitted[0] / "list.csv", tmp_path / "all", folds=3)["count"] == 60


@pytest.mark.parametrize("target", ["number", "labels"])
def test_the_other_targets_with_empty_cells(target, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for n in range(100):
        red, blue = rng.uniform(40, 210, 2)
        picture(tmp_path / f"{n}.png", (red, 128, blue), n, spread=15)
        cells = [1000 + 10 * red, blue / 100] if target == "number" else [int(red > 125), int(blue > 125)]
        rows.append(
            [
                f"{n}.png",
                cells[0],
                cells[1] if n % 4 else "" if target == "number" else -1,
                "train" if n < 80 else "validation",
            ]
        )
    data = as_list(tmp_path / "list.csv", rows, "path,x,y,split")
    summary = fit(data, tmp_path / "run", target=target, label_column="x,y", uncertain="ignore")
    key = "r2" if target == "number" else "map"
    assert summary[key] > 0.9 and maskwork.evaluate(tmp_path / "run", data)[key] == pytest.approx(
        summary["validation"][key], abs=0.01
    )
    assert summary["validation"][key] > 0.9


def test_many_deep_bands_keep_their_features_when_a_file_is_added(tmp_path):
    def scene(n):
        values = np.random.default_rng(n).normal(2000, 300, (24, 24, 5))
        values[..., 4] += 900 * (n % 2)
        (tmp_path / "data" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "data" / "ab"[n % 2] / f"{n}.npy", values.astype(np.uint16))

    for n in range(40):
        scene(n)
    assert fit(tmp_path / "data", tmp_path / "first")["score"] > 0.9
    scene(40)
    assert fit(tmp_path / "data", tmp_path / "second")["computed"] == 1
    assert maskwork.predict(tmp_path / "second", tmp_path / "data/b/1.npy")["predictions"][0]["class"] == "b"


def test_an_image_encoder_reads_video(tmp_path):
    import av

    for n in range(12):
        (tmp_path / "data" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        with av.open(str(tmp_path / "data" / "ab"[n % 2] / f"{n}.mp4"), "w") as file:
            stream = file.add_stream("mpeg4", rate=10)
            stream.width = stream.height = 32
            for frame in range(16):  # the classes differ only in the second half
                values = np.random.default_rng(n).normal(60 + 120 * (n % 2) * (frame > 8), 25, (4, 4, 3)).clip(0, 255)
                file.mux(
                    stream.encode(av.VideoFrame.from_image(Image.fromarray(values.astype(np.uint8)).resize((32, 32))))
                )
            file.mux(stream.encode())
    assert fit(tmp_path / "data", tmp_path / "run")["score"] > 0.9
    assert maskwork.predict(tmp_path / "run", tmp_path / "data/b/1.mp4")["predictions"][0]["class"] == "b"
    assert maskwork.export(tmp_path / "run", "onnx", tmp_path / "onnx")["largest_difference"] < 1e-3


@pytest.mark.parametrize("kind", ["vjepa", "ijepa"])
def test_an_encoder_is_set_against_its_start(kind, plain_run, tmp_path, cli):
    runs.train(kind, tmp_path / "idle", max_steps=0)
    start = starting_weights(plain_run(kind), open_model(plain_run(kind)))
    torch.testing.assert_close(start.tensors, runs.weights(tmp_path / "idle"), rtol=0, atol=0)
    status, out, _ = cli(
        "fit",
        plain_run(kind),
        "--generated_data",
        "--generated_length",
        40,
        "--against_start",
        "--output",
        tmp_path / "run",
    )
    assert status == 0 and "its start" in out and "On the same 40 samples" in out


def test_balance_does_not_give_the_held_out_class_away(fitted, tmp_path):
    cells = zip("abbbb" + "aaaabb", "p" * 5 + "q" * 6)
    copies = [[shutil.copy(fitted[0] / "0.png", tmp_path / f"{n}.png"), *row] for n, row in enumerate(cells)]
    data = as_list(tmp_path / "list.csv", copies, "path,label,g")
    assert fit(data, tmp_path / "run", group_column="g", find_links=False)["score"] == 0.5


def test_a_class_that_lies_in_one_fold_is_warned_of(fitted, tmp_path):
    root, rows, _ = fitted
    summary = fit(as_list(root / "single.csv", [*rows[:60], ["70.png", "odd", "train"]]), tmp_path / "run")
    assert any("too low for 'odd':" in warning for warning in summary["warnings"])


def test_unreadable_files_stop_it_with_the_cause(fitted, tmp_path):
    root, rows, _ = fitted
    (root / "bad.png").write_text("no picture")
    with pytest.raises(maskwork.UserError, match="In the test split: None of the files can be read"):
        fit(as_list(root / "bad.csv", [*rows[:60], ["bad.png", "red", "test"]]), tmp_path / "run")
    with pytest.raises(maskwork.UserError, match="only one training sample"):
        fit(as_list(root / "one.csv", [rows[0], ["bad.png", "blue", "train"]]), tmp_path / "run", max_bad_share=1)


def test_a_run_that_was_cut_short_can_be_repeated(fitted, tmp_path, monkeypatch, cli):
    data, run, replace, states = fitted[0] / "list.csv", tmp_path / "run", os.replace, {}

    def as_a_kill_leaves_it(partial, path):
        if run in Path(path).parents and Path(path).name in ("config.yaml", "model.safetensors", "summary.json"):
            states[Path(path).name] = shutil.copytree(run, tmp_path / f"before-{Path(path).name}")
        replace(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", as_a_kill_leaves_it)
        score = fit(data, run)["score"]
    with pytest.raises(maskwork.UserError, match=r"no model.*run its command again\.$"):
        maskwork.evaluate(states["model.safetensors"], data)
    for state in states.values():
        assert fit(data, state)["score"] == score and not list(state.rglob("*.partial"))
    assert len(states) == 3 and (states["summary.json"] / "earlier-model.safetensors").exists()

    assert "--resume" not in cli(*runs.command("mae", run))[2]
    status, _, error = cli("pretrain", "--output", run, "--resume")
    advised = shlex.split(error.split("`")[-2])[1:]
    assert status == 2 and cli(*advised, "--max_steps", 1, "--num_workers", 0, "--output", tmp_path / "on")[0] == 0


def test_one_run_is_reported_on_the_given_data(fitted, cli, tmp_path):
    root, *_ = fitted
    assert cli("report", root / "run", "--data_path", root / "list.csv", "--output", tmp_path / "r.html")[0] == 0
    assert "On 15 samples" in (tmp_path / "r.html").read_text()
    assert cli("compare", root / "run", "--data_path", root / "list.csv")[0] == 2
