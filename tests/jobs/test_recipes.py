"""What a command gets from the weights that it starts from, and the command that it suggests next."""

import shlex

import pytest
import torch

import maskwork
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from maskwork.jobs.prepare.prepare_job import load_job
from tests import runs
from tests.core.interchange.small import DECODER, VIDEO, small_weights

ANY_DATA = {"generated_data": True, "device": "cpu", "precision": "float32"}


@pytest.fixture
def saved(tmp_path):
    def save(method, **changes):
        weights = small_weights(method, **changes)
        write_model_file(tmp_path / "start.safetensors", weights._replace(spec=weights.spec.replace(mask_ratio=0.5)))
        return str(tmp_path / "start.safetensors")

    return save


@pytest.mark.parametrize("recipe", [None, "mae_continue"])
def test_pretraining_goes_on_with_the_weights_own_settings(recipe, saved, caplog):
    job = load_job("pretrain", recipe, {**ANY_DATA, "init_from": saved("mae")})
    own = job.start.spec.replace(encoder=job.start.spec.encoder.replace(pixel_depth="full_scale"))
    assert job.spec == own and (job.spec.decoder, job.spec.mask_ratio) == (DECODER, 0.5)
    assert job.schedule.peak_lr < 2e-5 and "contradicts" not in caplog.text
    torch.testing.assert_close(job.build_method().state_dict(), job.start.tensors, rtol=0, atol=0)


def test_video_weights_go_on_with_a_method_for_video(saved):
    job = load_job("pretrain", None, {**ANY_DATA, "init_from": saved("encoder", **VIDEO, input_size=(32, 32))})
    assert (job.stored_settings()["method"], job.spec.encoder.frames) == ("vjepa", 6)


def test_a_recipe_that_contradicts_the_weights_gets_a_warning(saved, caplog):
    load_job("pretrain", "mae_base", {**ANY_DATA, "init_from": saved("mae"), "input_size": 16})
    assert "norm_pix_loss true, where the weights have false" in caplog.text and "input_size" not in caplog.text
    with pytest.raises(UserError, match="--init_from"):
        load_job("pretrain", "mae_continue", ANY_DATA)


def test_the_tiny_recipes_own_weights_keep_the_tiny_recipes(tmp_path):
    maskwork.pretrain("mae_tiny", **ANY_DATA, max_steps=0, output=tmp_path)
    for task, flag, recipe in (("pretrain", "init_from", "mae_tiny"), ("finetune", "finetune", "finetune_tiny")):
        given = {**ANY_DATA, flag: str(tmp_path)}
        assert load_job(task, None, given).stored_settings() == load_job(task, recipe, given).stored_settings()


def test_a_teacher_alone_gives_a_slice_or_else_random_weights(saved, caplog):
    wide = saved("encoder", width=192, depth=6, heads=3, patch_size=14, input_size=(28, 28))
    sliced, random = (load_job("pretrain", None, {**ANY_DATA, "teacher": one}) for one in (wide, runs.TEACHER))
    assert sliced.sliced_from and sliced.spec.encoder.sizes == random.spec.encoder.sizes == (192, 6, 3)
    assert not (random.sliced_from or random.config.slice_teacher) and "starts from random weights" in caplog.text


@pytest.mark.parametrize(
    ("changes", "optimizer", "rate"),
    [
        ({}, "muon", 4e-3),
        ({"optimizer": "adamw"}, "adamw", 1e-3),
        ({"device": "ipu"}, "adamw", 1e-3),
        ({"device": "ipu", "lr": 3e-3}, "adamw", 3e-3),
    ],
)
def test_adamw_replaces_a_recipes_muon_at_its_own_rate(changes, optimizer, rate):
    schedule = load_job("finetune", None, {**ANY_DATA, **changes}, needs_hardware=False).schedule
    assert (schedule.optimizer, schedule.peak_lr) == (optimizer, pytest.approx(rate))


def test_finetuning_validates_on_the_way_at_a_small_cost(tmp_path):
    given = {"data_path": runs.make_classes(tmp_path, train=40), "device": "cpu", "epochs": 30}
    job = load_job("finetune", None, given)
    count = (job.feed.steps - 1) // job.config.eval_every
    assert 3 <= count < 10 and count * len(job.splits.validation) <= 0.1 * job.feed.steps * job.execution.batch.total
    assert load_job("finetune", None, {**given, "eval_every": 0}).config.eval_every == 0


def test_finetuning_takes_the_weights_own_input_and_a_gentle_rate(saved):
    job = load_job("finetune", None, {**ANY_DATA, "finetune": saved("encoder", width=600, mlp_ratio=0.1)})
    assert job.spec.encoder.input_size == (16, 16) and job.schedule.peak_lr < 1e-4


@pytest.mark.parametrize("width", [24, 600])
def test_the_next_command_runs_on_a_few_pictures(width, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = runs.make_classes(tmp_path / "data", train=6, validation=None)
    summary = runs.train("mae", "run", data_path=data, embed_dim=width, mlp_ratio=1, max_steps=1)
    assert str(data) in summary["next"]
    assert cli(*shlex.split(summary["next"])[1:], "--max_steps", 1)[0] == 0


def test_the_next_command_does_not_name_data_with_one_class(tmp_path):
    data = runs.make_classes(tmp_path / "data", classes=["only"], validation=None)
    assert "LABELLED_FOLDER" in runs.train("mae", tmp_path / "run", data_path=data, max_steps=1)["next"]


def test_jepa_checks_its_features_unless_it_is_told_not_to(plain_run, tmp_path):
    settings = runs.settings_of("ijepa", output=tmp_path)
    del settings["eval_every"]
    assert maskwork.pretrain(**settings)["collapsed"] is False
    runs.assert_identical(tmp_path, plain_run("ijepa"))
    assert runs.records(plain_run("ijepa"), "evaluations.jsonl") == []


def test_two_colours_are_not_a_collapse(tmp_path, caplog):
    for name, colour in (("red", (200, 30, 30)), ("blue", (30, 30, 200))):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(24):
            runs.Image.new("RGB", (32, 32), (colour[0] + number, *colour[1:])).save(
                tmp_path / f"data/{name}/{number}.png"
            )
    summary = runs.train("ijepa", tmp_path / "run", data_path=tmp_path / "data", eval_every=6, eval_samples=64)
    assert summary["effective_rank"] < 1.5 and summary["knn_top1"] == 1
    assert not summary["collapsed"] and "collapsed" not in caplog.text
