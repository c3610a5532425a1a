"""The whole IPU path, against the double."""

import pytest
import torch

import maskwork
from maskwork.commands.evaluate import evaluate
from maskwork.core.run.checkpoints import list_checkpoints, newest_checkpoint, read_checkpoint
from maskwork.errors import RunFailed, UserError
from maskwork.jobs.fit import head
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.models import open_model
from tests.core.backends.ipu.runs import (
    CLASSIFIER,
    CONTRAST,
    DISTILL,
    IJEPA,
    LOOPED,
    MAE,
    SEGMENTER,
    SHAPES,
    STRAIGHT,
    VJEPA,
    assert_identical,
    losses,
    on_cpu,
    train,
    train_in_two_parts,
    weights,
)
from tests.jobs.fit.pictures import as_list, coloured, fit
from tests.runs import make_pictures
from tests.tasks.masks import shapes

HALF = {"precision": "float16"}
JOBS = {
    "mae on a pipeline": {**MAE, **LOOPED},
    "mae with replicas and schedules": {
        **MAE,
        "replica": 2,
        "clip_grad": 0.1,
        "weight_decay": 1,
        "final_weight_decay": 9,
    },
    "changing shapes": {**MAE, **SHAPES, "max_steps": 6},
    "ijepa on a pipeline": {**IJEPA, **LOOPED, "max_steps": 3},
    "vjepa": {**VJEPA, "max_steps": 3},
    "distillation on a pipeline": {**DISTILL, **STRAIGHT},
    "stored features, of which more come": {**DISTILL, "teacher_crops": 2, "generated_length": 2, "max_steps": 8},
    "contrast on a pipeline": {**CONTRAST, **STRAIGHT},
    "classifier": {**CLASSIFIER, **STRAIGHT, "eval_every": 2},
}


@pytest.mark.parametrize("name", JOBS)
def test_the_losses_are_the_cpu_back_ends(machine, tmp_path, name):
    ipu, cpu = train(tmp_path / "ipu", JOBS[name]), on_cpu(tmp_path / "cpu", JOBS[name])
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-4)
    assert [ipu.get(key) for key in ("top1", "count")] == [cpu.get(key) for key in ("top1", "count")]
    assert ipu["compile_seconds"] > 0 and not machine.holders


def test_half_precision_stays_close_and_keeps_the_tables_whole(machine, tmp_path):
    train(tmp_path / "ipu", MAE, **HALF)
    on_cpu(tmp_path / "cpu", MAE)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-2)
    ours, theirs = weights(tmp_path / "ipu"), weights(tmp_path / "cpu")
    assert {tensor.dtype for tensor in ours.values()} == {torch.float32}
    assert torch.equal(ours["encoder.pos_embed"], theirs["encoder.pos_embed"])
    sent = {name: tensor.dtype for name, tensor in machine.calls[0][0].items()}
    assert sent == {"pixels_0": torch.uint8, "keep_mat_0": torch.float16, "restore_mat_0": torch.float16}


def test_the_first_update_has_the_warm_up_rate(machine, tmp_path):
    train(tmp_path, MAE)
    assert [rate for _, rate in machine.calls[:2]] == pytest.approx([MAE["start_lr"], MAE["lr"]])


def test_device_iterations_report_each_steps_loss(machine, tmp_path):
    flat = {**MAE, "warmup_epochs": 0, "lr_decay": "none", "gradient_accumulation_count": 2}
    summary = train(tmp_path / "ipu", flat, device_iterations=2)
    on_cpu(tmp_path / "cpu", flat)
    expected = losses(tmp_path / "cpu")
    assert [summary["first_loss"], *losses(tmp_path / "ipu")] == pytest.approx([expected[i] for i in (0, 1, 3)], 1e-4)
    assert len(machine.calls) == 2


@pytest.mark.parametrize(
    "job",
    [{**MAE, **SHAPES, "max_steps": 6}, {**IJEPA, "ema_every": 3}, {**CLASSIFIER, "eval_every": 1}, DISTILL],
    ids=["changing shapes", "between updates of the teacher", "with validation", "distillation"],
)
def test_a_resume_is_exact(machine, tmp_path, job):
    train(tmp_path / "whole", job, **HALF)
    train_in_two_parts(tmp_path / "parts", {**job, **HALF}, stop=2)
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_a_resume_may_change_the_replicas(machine, tmp_path):
    train(tmp_path / "whole", MAE)
    train_in_two_parts(tmp_path / "parts", MAE, stop=2, replica=2, batch_size=1)
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)


def test_optimiser_state_that_does_not_fit_is_refused(machine, tmp_path, monkeypatch):
    from maskwork.core.backends.ipu.backend import IpuBackend

    state = IpuBackend.state
    monkeypatch.setattr(IpuBackend, "state", lambda self: dict(list(state(self).items())[1:]))
    with pytest.raises(UserError, match="does not fit this graph"):
        train_in_two_parts(tmp_path, MAE, stop=1)


@pytest.mark.parametrize("mode", ["async", "rebatch"])
def test_the_loader_modes_agree_and_resume(machine, tmp_path, mode):
    job = {**CLASSIFIER, "gradient_accumulation_count": 2, "device_iterations": 2}
    train(tmp_path / "normal", job)
    train_in_two_parts(tmp_path / mode, {**job, "async_type": mode, "rebatched_worker_size": 3}, stop=1)
    assert_identical(tmp_path / "normal", tmp_path / mode)
    assert [(loader.worker_size, loader.terminated) for loader in machine.loaders] == [(8, True), (3, True), (3, True)]


def test_each_shape_is_compiled_once(machine, tmp_path):
    train(tmp_path, MAE, **SHAPES, max_steps=6)
    widths = [inputs["pixels_0"].shape[-1] for inputs, _ in machine.calls]
    changes = sum(a != b for a, b in zip(widths, widths[1:]))
    assert changes >= 2 and len(machine.compiled) == 2 and len(machine.loaders) == changes + 1


def test_the_teacher_moves_in_float32_by_the_compounded_momentum(machine, tmp_path):
    train(tmp_path, IJEPA, **HALF, ema=(0.999, 0.999), ema_every=2, max_steps=2)

    start, end = (read_checkpoint(path).weights.tensors for path in list_checkpoints(tmp_path))
    name = "blocks.0.mlp.fc1.weight"
    expected = torch.lerp(start[f"teacher.{name}"], end[f"encoder.{name}"], 1 - 0.999**2)
    torch.testing.assert_close(end[f"teacher.{name}"], expected, rtol=0, atol=1e-8)
    assert not torch.equal(expected, start[f"teacher.{name}"])


def test_pretrained_weights_are_fine_tuned_and_evaluated_anywhere(machine, tmp_path):
    train(tmp_path / "mae", MAE, **HALF, max_steps=1)
    summary = train(tmp_path / "tuned", CLASSIFIER, **STRAIGHT, finetune=str(tmp_path / "mae"), max_steps=1)
    ipu, cpu = (evaluate(tmp_path / "tuned", generated_data=True, device=d, num_workers=0) for d in ("ipu", "cpu"))
    assert ipu["confusion_cells"] == cpu["confusion_cells"] and ipu["count"] == summary["count"]
    assert [ipu for _, ipu in machine.compiled[-1].trace.stages] == [0, 1]


def spoil_call(machine, number, what):
    """That call's samples go wrong whenever they come."""

    def sabotage(inputs):
        spoilt = len(machine.calls) > number and torch.equal(inputs["pixels_0"], machine.calls[number][0]["pixels_0"])
        return what if spoilt else None

    machine.sabotage = sabotage


def test_a_non_finite_loss_goes_back_to_the_last_checkpoint_whichever_it_is(machine, tmp_path):
    spoil_call(machine, 2, "loss")
    first = train(tmp_path / "to the start", IJEPA, **HALF)
    second = train(tmp_path / "one step", IJEPA, **HALF, checkpoint_steps=1)
    assert first["skipped_steps"] == second["skipped_steps"] == [3]
    assert [loss is None for loss in losses(tmp_path / "one step")] == [False, False, True, False]
    assert_identical(tmp_path / "to the start", tmp_path / "one step")


def test_a_non_finite_gradient_is_found_although_it_shows_a_step_late(machine, tmp_path):
    spoil_call(machine, 1, "gradient")
    summary = train(tmp_path, MAE, max_steps=6)
    assert summary["status"] == "finished" and 2 in summary["skipped_steps"]


def test_the_run_stops_after_three_recoveries(machine, tmp_path):
    machine.sabotage = lambda inputs: "loss"
    with pytest.raises(RunFailed, match=r"after 3 recoveries.*--loss_scale"):
        train(tmp_path, MAE, max_steps=6)
    assert all(tensor.isfinite().all() for tensor in newest_checkpoint(tmp_path).weights.tensors.values())
    assert not machine.holders


def test_synthetic_data_loads_nothing_saves_nothing_and_ignores_the_loss(machine, tmp_path):
    summary = train(tmp_path / "run", MAE, synthetic_data=True, generated_data=False)
    assert summary["samples_per_s"] > 0 and "final_loss" not in summary
    assert len(machine.calls) == 4 and not machine.loaders and not (tmp_path / "run").exists()


def test_global_random_state_is_left_alone(machine, tmp_path):
    before = torch.get_rng_state()
    train(tmp_path, CLASSIFIER, max_steps=1, seed=7)
    assert torch.equal(torch.get_rng_state(), before)


def test_muon_is_refused_by_name(machine, tmp_path):
    with pytest.raises(UserError, match=r"no Muon.*--optimizer adamw"):
        train(tmp_path, MAE, optimizer="muon")


@pytest.mark.parametrize("size", [2, 3])
def test_several_labels_give_the_cpus_losses_and_pass_the_audit(machine, tmp_path, size):
    make_pictures(tmp_path, 14)
    (tmp_path / "list.csv").write_text("".join(f"{n}.jpg,{['a|b', 'b', 'c|a'][n % 3]}\n" for n in range(14)))
    job = {**CLASSIFIER, **STRAIGHT, "batch_size": size, "target": "labels", "max_steps": 2}
    job.update(data_path=tmp_path / "list.csv", generated_data=False)
    ipu, cpu = train(tmp_path / "ipu", job), on_cpu(tmp_path / "cpu", job)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-4) and ipu["map"] == cpu["map"]
    train(None, job, **HALF, compile_only=True)
    assert "softplus" in machine.compiled[-2].trace.operators


def test_balance_gives_the_cpus_losses(machine, tmp_path):
    make_pictures(tmp_path / "data/common", 30)
    make_pictures(tmp_path / "data/rare", 4, seed=1)
    job = {**CLASSIFIER, **STRAIGHT, "balance": True, "max_steps": 2}
    job.update(data_path=tmp_path / "data", generated_data=False)
    train(tmp_path / "ipu", job)
    on_cpu(tmp_path / "cpu", job)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-4)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("target", "metric"), [("number", "rmse"), ("labels", "exact_match")])
def test_numbers_and_unknown_labels_give_the_cpus_losses_and_pass_the_audit(machine, tmp_path, size, target, metric):
    make_pictures(tmp_path, 14)
    cells = [f"{1000 + 70 * n},{n % 3 or ''}" if target == "number" else f"{n % 2},{n % 3 - 1}" for n in range(14)]
    (tmp_path / "list.csv").write_text("path,a,b\n" + "".join(f"{n}.jpg,{own}\n" for n, own in enumerate(cells)))
    job = {**CLASSIFIER, **STRAIGHT, "batch_size": size, "target": target, "max_steps": 2, "mixup": 0.5}
    job.update(data_path=tmp_path / "list.csv", generated_data=False, label_column="a,b", uncertain="ignore")
    ipu, cpu = train(tmp_path / "ipu", job), on_cpu(tmp_path / "cpu", job)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-4)
    assert ipu[metric] == pytest.approx(cpu[metric], rel=1e-4)
    train(None, job, **HALF, compile_only=True)
    assert ("abs" if target == "number" else "softplus") in machine.compiled[-2].trace.operators


@pytest.mark.parametrize("tile", [0, 16])
def test_masks_give_the_cpus_losses_and_scores(machine, tmp_path, tile):
    job = {**SEGMENTER, **STRAIGHT, "tile": tile, "max_steps": 2, "gradient_accumulation_count": 3, "batch_size": 1}
    job.update(data_path=shapes.folders(tmp_path / "data", 8), generated_data=False, replica=2, validation_share=0.25)
    ipu, cpu = train(tmp_path / "ipu", job), on_cpu(tmp_path / "cpu", job, replica=1, batch_size=2)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-4)
    assert ipu["mean_iou"] == pytest.approx(cpu["mean_iou"], abs=5e-3) and ipu["count"] == cpu["count"] > 1


def test_fit_computes_the_tokens_for_masks_on_the_ipu(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 40)
    data, on_ipu = shapes.folders(tmp_path / "data"), {"device": "ipu", "pipeline": [2, 1], "batch_size": 2}
    ipu, cpu = shapes.fit(data, tmp_path / "ipu", folds=2, **on_ipu), shapes.fit(data, tmp_path / "cpu", folds=2)
    assert len(machine.compiled) == 1 and ipu["score"] == pytest.approx(cpu["score"], abs=0.03)


@pytest.mark.parametrize("target", ["class", "mask"])
def test_fit_adapts_on_the_ipu_and_its_two_encoders_run_there(machine, tmp_path, monkeypatch, target):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 10)
    monkeypatch.setattr(mask_head, "gain_in", lambda trial: 1)
    monkeypatch.setattr(head, "gain_in", lambda trial: 1)
    monkeypatch.setattr(head, "best_share", lambda *given: 0.5)
    data = (
        shapes.with_splits(tmp_path / "d")
        if target == "mask"
        else as_list(tmp_path / "a.csv", coloured(tmp_path, 12, 6))
    )
    on_ipu, pool = {"device": "ipu", "pipeline": [2, 1], "batch_size": 2}, make_pictures(tmp_path / "u", 96)
    fit(data, tmp_path / "run", target=target, unlabelled=pool, max_steps=1, folds=2, input_size=66, **on_ipu)
    assert "log_softmax" in " ".join(machine.compiled[0].trace.operators)
    ipu, cpu = (evaluate(tmp_path / "run", data, **how) for how in (on_ipu, {"device": "cpu"}))
    assert any("adapted." in name for name in machine.compiled[-1].trace.ipu_of)
    key = "mean_iou" if target == "mask" else "top1"
    assert ipu[key] == pytest.approx(cpu[key], abs=0.02)


def test_fit_computes_its_features_on_the_ipu_and_fine_tuning_goes_on_there(machine, tmp_path):
    data = as_list(tmp_path / "list.csv", coloured(tmp_path, 30, 6))
    on_ipu = {"device": "ipu", "precision": "float32", "pipeline": [2, 1], "batch_size": 2}
    fit(data, tmp_path / "ipu", **on_ipu)
    assert "amax" in machine.compiled[0].trace.operators
    fit(data, tmp_path / "cpu")
    torch.testing.assert_close(*(open_model(tmp_path / name).tensors for name in ("ipu", "cpu")), atol=0.02, rtol=0.02)
    job = {
        "task": "finetune",
        "finetune": tmp_path / "cpu",
        "max_steps": 3,
        "print_freq": 1,
        "num_workers": 0,
        **on_ipu,
    }
    train(tmp_path / "a", job, gradient_accumulation_count=3)
    on_cpu(tmp_path / "b", job, gradient_accumulation_count=3)
    assert losses(tmp_path / "a") == pytest.approx(losses(tmp_path / "b"), abs=1e-2)


def test_predict_embed_and_probe_give_the_cpus_results(machine, tmp_path):
    data = as_list(tmp_path / "list.csv", coloured(tmp_path, 13, 6))
    fit(data, run := tmp_path / "run", device="cpu")
    on_ipu = {"device": "ipu", "precision": "float32", "pipeline": [2, 1], "batch_size": 2, "replica": 2}

    def results(**how):
        found = maskwork.predict(run, data, **how)["predictions"]
        features = maskwork.embed(run, data, input_size=18, **how)["features"]
        probed = maskwork.probe(run, data, **how)["knn_top1"]
        return [one["path"] for one in found], [*(one["probability"] for one in found), *features.ravel(), probed]

    ipu, cpu = results(**on_ipu), results(device="cpu")
    assert ipu[0] == cpu[0] and ipu[1] == pytest.approx(cpu[1], abs=1e-3) and len(machine.compiled) >= 3
