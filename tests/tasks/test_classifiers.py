"""Fine-tuning on real labels: the best weights, rare classes, several labels, splits and comparisons."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.interchange.opening import open_weights
from maskwork.core.measure.familiar import Familiar
from maskwork.core.run.checkpoints import read_checkpoint
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from maskwork.tasks.scorer import Scorer
from tests import runs

PLAIN = {"aa": None, "reprob": 0, "cutmix": 0, "mixup": 0, "drop_path": 0, "clip_grad": None, "lr": 3e-3}


def write_list(path, header, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
    return path


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Each picture may have red, green and blue in it. The labels are in one column, and in three."""
    root, generator = tmp_path_factory.mktemp("tagged"), np.random.default_rng(0)
    flags, names = generator.random((120, 3)) < 0.5, np.array(["red", "green", "blue"])
    for number, row in enumerate(flags):
        pixels = (60 + 130 * row + generator.normal(0, 20, (32, 32, 3))).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number}.png")
    write_list(
        root / "tags.csv",
        ["path", "label"],
        [(f"{n}.png", "|".join(names[row]) or "[]") for n, row in enumerate(flags)],
    )
    write_list(root / "flags.csv", ["path", *names], [(f"{n}.png", *row.astype(int)) for n, row in enumerate(flags)])
    settings = {**PLAIN, "mixup": 0.4, "max_steps": 80, "validation_share": 0.25}
    runs.train("classifier", root / "run", data_path=root / "tags.csv", target="labels", **settings)
    return root, flags, settings


@pytest.fixture(scope="module")
def split_list(tmp_path_factory):
    root = tmp_path_factory.mktemp("splits")
    runs.make_classes(root, train=22, validation=None)
    rows = [
        (f"train/{name}/{n}.jpg", name, "train" if n < 20 else "test") for name in ("blue", "red") for n in range(22)
    ]
    data = write_list(root / "list.csv", ["path", "label", "split"], rows)
    runs.train("classifier", root / "run", data_path=data, **PLAIN, max_steps=20)
    return data, root / "run"


def test_the_best_weights_outlive_pruning_resuming_and_branching(tmp_path, monkeypatch, cli):
    result = Scorer.result

    def train(output, scores, **changes):
        monkeypatch.setattr(Scorer, "result", lambda self: {**result(self), "top1": scores.pop(0)})
        return runs.train("classifier", tmp_path / output, eval_every=2, checkpoint_steps=2, **changes)

    train("kept", [0.5, 0.9, 0.6, 0.9, 0.7], max_steps=10, keep_checkpoints=9)
    wanted = read_checkpoint(tmp_path / "kept/checkpoints/step-00000004.safetensors").weights.tensors
    summaries = {"pruned": train("pruned", [0.5, 0.9, 0.6, 0.9, 0.7], max_steps=10)}
    assert not (tmp_path / "pruned/checkpoints/step-00000004.safetensors").exists()
    summaries["pruned"] = train("pruned", [0.8], max_steps=12, resume=True)
    summaries["branch"] = train(
        "branch", [0.1, 0.2], max_steps=10, resume=str(tmp_path / "kept/checkpoints/step-00000006.safetensors")
    )
    for name, summary in summaries.items():
        assert (summary["best_step"], summary["best_by"], summary["best_score"]) == (4, "top1", 0.9)
        best = Familiar.apart_from(open_weights(tmp_path / name / "best.safetensors").tensors)
        torch.testing.assert_close(best, wanted, rtol=0, atol=0)
        assert not torch.equal(runs.weights(tmp_path / name)["head.weight"], wanted["head.weight"])
    assert cli("report", tmp_path / "pruned")[0] == 0
    assert "top-1 90.0% at step 4" in (tmp_path / "pruned/report.html").read_text()


def test_a_run_that_finds_no_defect_says_so_and_balance_draws_them(tmp_path, cli):
    runs.make_pictures(tmp_path / "data/good", 60)
    runs.make_pictures(tmp_path / "data/defect", 4, seed=1)
    shown = cli(*runs.command("classifier", tmp_path / "run", data_path=tmp_path / "data", lr=0.01, max_steps=10))[1]
    assert "no better than always answering" in shown and "never predicts 'defect'" in shown
    assert "Best balanced accuracy" in shown and "top-5" not in shown
    plan = runs.job("classifier", data_path=tmp_path / "data", balance=True, global_batch_size=57).feed
    epochs = [plan.plan.indices(plan.step(number)) for number in range(6)]
    assert all(abs((plan.collate.source.targets.numbers[epoch] == 0).sum() - 28.5) < 1 for epoch in epochs)
    assert len(set(np.concatenate(epochs))) > 50 and len(set(epochs[0])) > 30


def test_balance_resumes_exactly(tmp_path):
    runs.train("classifier", tmp_path / "whole", balance=True, checkpoint_steps=3)
    run = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    (run / "checkpoints/step-00000006.safetensors").unlink()
    runs.train("classifier", run, balance=True, resume=True, batch_size=8)
    runs.assert_identical(run, tmp_path / "whole")


def test_several_labels_are_learned_and_predicted(tagged, cli):
    root, flags, _ = tagged
    result = maskwork.evaluate(root / "run", root / "tags.csv")
    assert result["classes"] == ["blue", "green", "red"] and result["map"] > 0.99 and 24 < result["count"] < 36
    said = [set(found["labels"]) for found in maskwork.predict(root / "run", root / "flags.csv")["predictions"]]
    assert np.mean([[name in one for name in ("red", "green", "blue")] for one in said] == flags) > 0.95
    assert "mAP 100.0%" in cli("evaluate", root / "run", "--data_path", root / "flags.csv")[1]
    assert cli("report", root / "run")[0] == 0 and "average precision" in (root / "run/report.html").read_text()


def test_columns_of_flags_a_pack_and_odd_micro_batches_give_the_same_run(tagged, tmp_path, cli):
    root, _, settings = tagged
    assert (
        cli("pack", root / "flags.csv", "--target", "labels", "--output", tmp_path / "pack", "--num_workers", 1)[0] == 0
    )
    found = []
    for number, (data, size) in enumerate([(root / "tags.csv", 8), (root / "flags.csv", 1), (tmp_path / "pack", 8)]):
        changes = {**settings, "max_steps": 3, "batch_size": size, "balance": True}
        runs.train("classifier", tmp_path / str(number), data_path=data, target="labels", **changes)
        found.append(runs.losses(tmp_path / str(number)))
    assert found[1] == pytest.approx(found[0], abs=1e-5) and found[2] == found[0]


def test_several_labels_without_the_flag_name_it(tagged):
    for name in ("tags.csv", "flags.csv"):
        with pytest.raises(UserError, match="give --target labels"):
            runs.job("classifier", data_path=tagged[0] / name)


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_an_export_still_has_several_labels(format, tagged, tmp_path):
    maskwork.export(tagged[0] / "run", format, tmp_path / "out")
    assert open_weights(tmp_path / "out").spec.target == "labels"


def test_each_split_by_name_and_training_data_only_when_asked_for(split_list, tmp_path):
    data, run = split_list
    counts = {split: maskwork.evaluate(run, data, split=split)["count"] for split in (None, "train", "test", "all")}
    assert counts == {None: 4, "train": 36, "test": 4, "all": 44}
    alone = shutil.copy(run / "model.safetensors", tmp_path)
    assert maskwork.evaluate(alone, data)["count"] == 4
    with pytest.raises(UserError, match=r"no validation split\. Give --split train or test or all"):
        maskwork.evaluate(alone, data, split="validation")
    assert sorted({path[-6:] for path in maskwork.embed(run, data, split="test")["paths"]}) == ["20.jpg", "21.jpg"]
    assert [maskwork.predict(run, data, split=split)["count"] for split in ("train", "validation")] == [36, 4]


def test_compare_tells_a_difference_from_none(split_list, tagged, tmp_path, cli):
    data, run = split_list
    weights = open_weights(run)
    weights.tensors["head.weight"].neg_()
    write_model_file(tmp_path / "wrong.safetensors", weights)
    first, same, wrong = maskwork.compare([run, run, tmp_path / "wrong.safetensors"], data, split="all")["models"]
    assert first["score"] == maskwork.evaluate(run, data, split="all")["top1"] and "difference" not in first
    assert same["difference"] == 0 and same["difference_interval"][0] <= 0 <= same["difference_interval"][1]
    assert (
        "could be noise" in same["verdict"] and "worse" in wrong["verdict"] and wrong["difference_interval"][1] < -0.5
    )
    several = maskwork.compare([tagged[0] / "run"] * 2, tagged[0] / "tags.csv")
    assert several["metric"] == "map" and several["models"][1]["difference_interval"] == [0, 0]
    with pytest.raises(UserError, match="no held-out samples in common"):
        maskwork.compare([run, tmp_path / "wrong.safetensors"], data)


def test_compare_gives_a_lists_notices_once(split_list, cli):
    data, run = split_list
    notices = cli("compare", run, run, "--data_path", data)[2].splitlines()
    assert 0 < len(notices) == len(set(notices))


def test_encoders_are_compared_by_fits_head_and_the_report_shows_comparisons(split_list, plain_run, tmp_path, cli):
    (data, run), page = split_list, tmp_path / "page.html"
    status, shown, _ = cli("compare", plain_run("mae"), run, "--data_path", data, "--json")
    models = json.loads(shown)["models"]
    assert status == 0 and [model["judged_by"] for model in models] == ["fitted head", "classifier"]
    fitted = maskwork.fit(plain_run("mae"), data, output=tmp_path / "fit")["output"]
    assert models[0]["score"] == maskwork.evaluate(fitted, data)["top1"]
    attentive = maskwork.compare([plain_run("mae"), run], data, pool="attentive")["models"][0]
    assert attentive["judged_by"] == "attentive probe"
    assert cli("report", plain_run("mae"), run, shutil.copytree(run, tmp_path / "<twin>"), "--output", page)[0] == 0
    text = page.read_text()
    assert "&lt;twin&gt; differs from run by +0.0" in text and "<twin>" not in text
    assert text.count("<figcaption>Loss") == 2
    assert cli("report", plain_run("mae"), run, "--data_path", data, "--split", "test", "--output", page)[0] == 0
    assert "fitted head" in page.read_text()


def test_many_classes_cost_no_matrix(tmp_path, cli):
    runs.train("classifier", tmp_path, generated_classes=21_000, max_steps=1, generated_length=8)
    assert (tmp_path / "validation.json").stat().st_size < 2 * 2**20
    assert "worst of 21,000 classes" in cli("evaluate", tmp_path, "--generated_data")[1]
    result = maskwork.evaluate(tmp_path, generated_data=True)
    assert sum(cell[2] for cell in result["confusion_cells"]) == 32
    assert cli("report", tmp_path)[0] == 0
