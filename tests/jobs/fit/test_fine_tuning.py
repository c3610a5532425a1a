"""Fine-tuning from a fitted head."""

import logging
import shutil

import pytest
import torch

import maskwork
from maskwork.core.measure.familiar import Familiar
from maskwork.errors import UserError
from maskwork.jobs.models import open_model
from maskwork.jobs.training_record import TrainingRecord
from tests import runs
from tests.jobs.fit.pictures import as_list, coloured, fit

QUICK = {"device": "cpu", "num_workers": 0, "precision": "float32"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    rows = coloured(root)
    as_list(root / "unsplit.csv", [row[:2] for row in rows], "path,label")
    as_list(root / "split.csv", [[*row[:2], row[2].replace("test", "validation")] for row in rows])
    return root


def test_the_fitted_head_is_the_first_candidate_for_the_best_weights(data, tmp_path, cli):
    fit(data / "split.csv", tmp_path / "fit")
    status, out, _ = cli(
        "finetune", "--finetune", tmp_path / "fit", "--output", tmp_path / "run", "--lr", 3, "--max_steps", 3
    )
    assert status == 0 and "That is the fitted head" in out
    assert [record["step"] for record in runs.records(tmp_path / "run", "evaluations.jsonl")] == [0, 3]
    best, fitted = open_model(tmp_path / "run/best.safetensors").tensors, runs.weights(tmp_path / "fit")
    torch.testing.assert_close(Familiar.apart_from(best), Familiar.apart_from(fitted))
    assert "so it is too high" in out
    assert (
        "chosen as the best" in maskwork.evaluate(tmp_path / "run/best.safetensors", data / "split.csv")["warnings"][0]
    )


def test_a_head_that_saw_the_held_out_labels_is_fitted_again(data, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    fit(data / "unsplit.csv", tmp_path / "fit")
    summary = maskwork.finetune(finetune=tmp_path / "fit", output=tmp_path / "run", max_steps=0, **QUICK)
    assert "fitted again without them" in caplog.text and not summary["warnings"] and summary["top1"] > 0.8
    assert not torch.equal(runs.weights(tmp_path / "run")["head.weight"], runs.weights(tmp_path / "fit")["head.weight"])
    assert maskwork.evaluate(tmp_path / "run", data / "unsplit.csv")["count"] == summary["count"]


def test_released_weights_get_a_fitted_head_that_reads_what_fit_reads(data, plain_run, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    released = maskwork.export(plain_run("mae"), "timm", tmp_path / "released")["output"]
    maskwork.finetune(finetune=released, data_path=data / "split.csv", output=tmp_path / "run", max_steps=2, **QUICK)
    assert "the recipe finetune_fitted, with --balance --temperature 2.5 --global_batch_size 16" in caplog.text
    assert "First a head is fitted" in caplog.text and "contradicts" not in caplog.text
    assert runs.records(tmp_path / "run", "evaluations.jsonl")[0]["top1"] > 0.9
    assert open_model(tmp_path / "run").spec.pool == "levels"
    with pytest.raises(UserError, match="--pool cls"):
        maskwork.export(tmp_path / "run", "timm", tmp_path / "timm")
    settings = {"data_path": data / "split.csv", "output": tmp_path / "cls", "max_steps": 0, **QUICK}
    maskwork.finetune(finetune=released, pool="cls", **settings)
    assert maskwork.export(tmp_path / "cls", "timm", tmp_path / "timm")["kind"] == "classifier"


def test_released_weights_still_take_one_training_group_and_an_unshuffled_order(data, tmp_path):
    released = maskwork.export(runs.TEACHER, "timm", tmp_path / "released")["output"]
    rows = [[f"{n}.png", "abc"[n % 3], *["train" if n < 30 else "validation"] * 2] for n in range(40)]
    settings = {"data_path": as_list(data / "sites.csv", rows, "path,label,split,site"), "group_column": "site"}
    settings.update(finetune=released, start_shuffling_from_epoch=1, max_steps=0, **QUICK)
    assert maskwork.finetune(output=tmp_path / "run", **settings)["top1"] > 0.8
    assert not TrainingRecord.of(tmp_path / "run").config.balance


def test_moved_data_is_read_with_the_same_columns_where_it_has_them(data, tmp_path):
    rows = [[f"{n}.png", "xy"[n % 2], "abc"[n % 3], f"p{n // 3}"] for n in range(60)]
    fit(as_list(data / "own.csv", rows, "path,label,kind,g"), tmp_path / "fit", label_column="kind", group_column="g")
    moved = shutil.copytree(data, tmp_path / "moved")
    for name, outputs, group in (("own.csv", ("a", "b", "c"), "g"), ("split.csv", ("blue", "green", "red"), None)):
        maskwork.finetune(
            finetune=tmp_path / "fit", data_path=moved / name, output=tmp_path / name, max_steps=0, **QUICK
        )
        assert open_model(tmp_path / name).spec.outputs == outputs
        assert TrainingRecord.of(tmp_path / name).config.group_column == group


def test_a_head_without_balance_is_fitted_again_without_it(data, tmp_path):
    rows = [[f"{n}.png", "ab"[n % 7 == 0]] for n in range(70)]
    fit(as_list(data / "uneven.csv", rows, "path,label"), tmp_path / "fit", balance=False)
    for name, settings in (("plain", {}), ("balanced", {"balance": True})):
        maskwork.finetune(finetune=tmp_path / "fit", output=tmp_path / name, max_steps=0, **settings, **QUICK)
    assert not torch.equal(*(runs.weights(tmp_path / name)["head.bias"] for name in ("plain", "balanced")))


def test_it_resumes_exactly_and_keeps_the_target_and_the_columns(data, tmp_path):
    rows = [[f"{n}.png", 10 * (n % 3) + 0.5, n, f"p{n // 3}"] for n in range(60)]
    fit(
        as_list(data / "numbers.csv", rows, "path,y,other,g"),
        tmp_path / "fit",
        target="number",
        label_column="y",
        group_column="g",
    )
    summary = maskwork.finetune(
        finetune=tmp_path / "fit", output=tmp_path / "run", max_steps=4, checkpoint_steps=2, print_freq=1, **QUICK
    )
    assert summary["groups"] == 2 and summary["mean_absolute_error"] < summary["mean_predictor_error"] / 2
    losses, weights = runs.losses(tmp_path / "run"), runs.weights(tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000004.safetensors").unlink()
    maskwork.finetune(output=tmp_path / "run", resume=True)
    assert runs.losses(tmp_path / "run") == losses
    torch.testing.assert_close(runs.weights(tmp_path / "run"), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("lr", "is_warned"), [(1e-7, True), (1e-2, False)])
def test_a_loss_that_stays_at_chance_is_warned_of(lr, is_warned, data, tmp_path):
    plain = {"mixup": 0, "cutmix": 0, "aa": None, "reprob": 0}
    summary = runs.train("classifier", tmp_path, data_path=data / "split.csv", lr=lr, max_steps=30, **plain)
    assert any("barely left that of guessing, 1.1" in warning for warning in summary["warnings"]) == is_warned
