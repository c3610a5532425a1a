"""Each IPU setting reaches PopTorch, and each mistake is refused before anything is compiled."""

import pytest
import torch

from maskwork.cli import main
from maskwork.core.backends.base import Backend
from maskwork.errors import RunFailed, UserError
from tests.core.backends.ipu.runs import (
    CLASSIFIER,
    DISTILL,
    IJEPA,
    LOOPED,
    MAE,
    SHAPES,
    STRAIGHT,
    losses,
    on_cpu,
    train,
)
from tests.jobs.test_features import losing_entries
from tests.runs import TEACHER, flags, make_classes

HALF = {**MAE, **LOOPED, "precision": "float16", "compile_only": True, "generated_length": 40}


def test_the_defaults(machine, tmp_path):
    train(None, HALF, cache_dir=str(tmp_path), seed=7)
    graph = machine.compiled[0]
    expected = {
        "randomSeed": 7,
        "enableStochasticRounding": True,
        "setPartialsType": torch.float16,
        "setAutomaticLossScaling": False,
        "autoRecomputation": 3,
        "setAvailableMemoryProportion": {"IPU0": 0.15, "IPU1": 0.15},
        "enableExecutableCaching": str(tmp_path / "executables"),
        "useOfflineIpuTarget": 2,
        "useIpuModel": False,
        "enableFloatingPointExceptions": False,
    }
    assert {name: graph.options[name] for name in expected} == expected
    assert graph.options["setOptimizerLocation"].values == {
        "useOnChipStorage": True,
        "useReplicatedTensorSharding": False,
    }
    assert (graph.optimizer.loss_scaling, graph.optimizer.accum_type) == (128, torch.float32)
    assert graph.trace.checkpoints > 0


def test_every_setting_turned_the_other_way(poptorch, machine):
    on = dict.fromkeys(["use_als", "half_accumulation", "rts", "optimizer_offchip", "sharded", "fp_exceptions"], True)
    off = dict.fromkeys(["stochastic_rounding", "half_partials", "recompute", "executable_cache"], False)
    numbers = {"replica": 2, "device_iterations": 2, "ipu_version": 21, "loss_scale": 64, "clip_grad": 2}
    raw = {"popart_options": {"enableStableNorm": False}, "memory_proportion": [0.2, 0.3]}
    train(None, HALF, **on, **off, **numbers, **raw, gradient_accumulation_count=1)
    graph = machine.compiled[0]
    expected = {
        "replicationFactor": 2,
        "deviceIterations": 2,
        "enableStochasticRounding": False,
        "setPartialsType": torch.float32,
        "setAutomaticLossScaling": True,
        "autoRecomputation": 0,
        "setAvailableMemoryProportion": {"IPU0": 0.2, "IPU1": 0.3},
        "enableExecutableCaching": None,
        "useOfflineIpuTarget": 21,
        "enableFloatingPointExceptions": True,
        "enableStableNorm": False,
    }
    assert {name: graph.options[name] for name in expected} == expected
    assert graph.options["setOptimizerLocation"].values == {
        "useOnChipStorage": False,
        "useReplicatedTensorSharding": True,
    }
    assert isinstance(graph.options["setExecutionStrategy"], poptorch.ShardedExecution)
    optimizer = graph.optimizer
    assert (optimizer.loss_scaling, optimizer.accum_type, optimizer.max_grad_norm) == (64, torch.float16, 2)
    assert graph.trace.checkpoints == 0


def test_compile_only_covers_every_graph_without_hardware(machine, tmp_path):
    machine.ipus = 0
    job = {**CLASSIFIER, **STRAIGHT, **SHAPES, "generated_data": False}
    summary = train(tmp_path / "run", job, compile_only=True, profile=str(tmp_path))
    assert list(summary["graphs"]) == ["training-16x16-batch6", "training-16x24-batch6", "validation"]
    assert [graph.options["enableProfiling"] for graph in machine.compiled] == [
        str(tmp_path / n) for n in summary["graphs"]
    ]
    assert not machine.calls and not (tmp_path / "run").exists()


def test_what_an_ipu_does_differently_gets_one_notice(machine, notices):
    odd = {"clip_grad": 1, "clip_in_warmup": False, "rts": True, "ema_every": 3, "device_iterations": 2}
    train(None, IJEPA, **odd, sampler="views", resolutions=["32x32"], shape_steps=2, compile_only=True)
    for words in ("clipped during warm-up", "rts is not used", "every 4 steps", "--shape_steps 100"):
        assert notices.text.count(words) == 1


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({**LOOPED, "gradient_accumulation_count": 6}, "--gradient_accumulation_count 7"),
        ({**LOOPED, "pipeline": [2, 1, 1, 1]}, "--pipeline 1 1 1 1 would work"),
        ({"device": "ipu_model", "replica": 2}, "--replica 1"),
        ({"generated_length": 1}, "--global_batch_size 1"),
        ({**LOOPED, "replica": 16, "generated_length": 200}, "needs 32 IPUs.*--replica 8"),
        ({**SHAPES, "device_iterations": 2}, "--shape_steps 2"),
        ({"precision": "bfloat16"}, "float16 or float32"),
    ],
)
def test_a_mistake_is_refused_with_a_value_that_works(machine, tmp_path, changes, cure):
    with pytest.raises(UserError, match=cure):
        train(tmp_path, MAE, **changes)
    assert not machine.compiled


@pytest.mark.parametrize("layout", [{}, STRAIGHT, {**STRAIGHT, "generated_length": 3}])
def test_the_advice_for_too_little_data_works(machine, tmp_path, cli, layout):
    job = {**CLASSIFIER, "generated_length": 10, **layout, "batch_size": 4, "replica": 2, "max_steps": 1}
    words = [job.pop("task"), *flags({**job, "gradient_accumulation_count": 8}), "--output", tmp_path]
    status, _, error = cli(*words)
    assert status == 2 and cli(*words, *error.partition("as in ")[2].strip(".\n").split())[0] == 0


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_deep_bands_travel_in_float16_and_give_the_cpus_losses(machine, tmp_path, precision):
    job = {**CLASSIFIER, **STRAIGHT, "in_chans": 5, "pixel_range": [0, 4095]}
    train(tmp_path / "ipu", job, precision=precision)
    on_cpu(tmp_path / "cpu", job)
    assert machine.compiled[0].inputs["pixels_0"] == ((6, 5, 16, 16), torch.float16)
    assert losses(tmp_path / "ipu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.01)


@pytest.mark.parametrize(
    ("text", "kind", "advice"),
    [
        ("'poplar_graph_memory_allocation_error': Out of memory on tile 0", UserError, "Lower --batch_size"),
        ("'poptorch_cpp_error': Unknown option", RunFailed, "Finding faults"),
    ],
)
def test_the_compilers_errors_are_explained(machine, tmp_path, text, kind, advice):
    machine.compiler_error = text
    with pytest.raises(kind, match=advice):
        train(tmp_path, MAE)
    assert all(loader.terminated for loader in machine.loaders)


@pytest.mark.parametrize("flags", ["--device ipu", "--device ipu_model", "--compile_only"])
def test_without_the_sdk_there_is_no_fall_back(no_sdk, tmp_path, capsys, flags):
    assert main(["pretrain", "--generated_data", "--output", str(tmp_path / "run"), *flags.split()]) == 2
    assert "Poplar SDK" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_auto_takes_hardware_and_never_the_simulator(machine, tmp_path, monkeypatch):
    assert train(tmp_path / "a", MAE, device="auto", max_steps=0)["device"] == "ipu"
    machine.ipus = 0
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert train(tmp_path / "b", MAE, device="auto", max_steps=0)["device"] in ("cpu", "cuda")
    with pytest.raises(UserError, match="Unset POPTORCH_IPU_MODEL"):
        train(tmp_path / "c", MAE)


@pytest.mark.parametrize("recipe", ["mae_tiny_ipu", "finetune_tiny_ipu"])
def test_the_simulators_recipes_run(machine, tmp_path, recipe):
    command = "pretrain" if recipe.startswith("mae") else "finetune"
    small = ["--embed_dim", "24", "--max_steps", "1", "--num_workers", "0"]
    assert main([command, "--config", recipe, "--output", str(tmp_path), *small]) == 0
    assert all(graph.options["useIpuModel"] and graph.trace.stages[-1][1] == 1 for graph in machine.compiled)


@pytest.mark.parametrize(
    ("line", "graphs"),
    [
        ("fit {encoder} --data_path {data} --output {out}", 1),
        ("fit {encoder} --generated_data --generated_length 8 --target mask --output {out}", 1),
        ("fit {encoder} --data_path {data} --unlabelled {data}/train --max_steps 1 --output {out}", 2),
        ("evaluate {classifier} --generated_data", 1),
        ("predict {classifier} {data}/train", 1),
        ("predict {classifier} {data}/train --output {out}.csv", 1),
        ("embed {encoder} --data_path {data} --output {out}.npz", 1),
        ("probe {encoder} --data_path {data} --pool attentive", 1),
        ("compare {encoder} {encoder} --data_path {data}", 2),
    ],
)
def test_a_frozen_model_is_only_compiled(machine, tmp_path, cli, line, graphs):
    data, classifier = make_classes(tmp_path / "data", train=32), tmp_path / "classifier"
    if "classifier" in line:
        on_cpu(classifier, CLASSIFIER, max_steps=1)
    words = line.format(encoder=TEACHER, classifier=classifier, data=data, out=tmp_path / "out").split()
    if line.startswith("embed"):  # features that are stored already
        assert cli(*words, "--output", tmp_path / "first.npz", "--num_workers", 0)[0] == 0
    machine.ipus, compiled, calls = 0, len(machine.compiled), len(machine.calls)
    status, shown, error = cli(*words, "--compile_only", "--num_workers", 0)
    assert status == 0 and "status: compiled" in shown, error
    assert (len(machine.compiled) - compiled, len(machine.calls)) == (graphs, calls) and not list(tmp_path.glob("out*"))


def test_a_teachers_features_that_are_gone_are_computed_again(machine, tmp_path, monkeypatch):
    job = {**DISTILL, "teacher_crops": 1, "cache_dir": tmp_path, "device_iterations": 2}
    train(tmp_path / "first", job)
    calls = losing_entries(monkeypatch, Backend, "next_batch", tmp_path, at=1)
    train(tmp_path / "second", job)
    assert next(calls) > 1 and losses(tmp_path / "first") == losses(tmp_path / "second")
