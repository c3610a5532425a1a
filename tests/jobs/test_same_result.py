"""Workers, micro-batches, hardware forms, checks and resuming leave a run's result as it is."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

from maskwork.core.backends.pytorch import capabilities
from maskwork.datasets.decode import native
from tests import runs


@pytest.mark.parametrize("kind", ["mae", "views", "classifier"])
def test_workers(kind, plain_run, tmp_path):
    runs.train(kind, tmp_path, num_workers=2)
    runs.assert_identical(tmp_path, plain_run(kind))


@pytest.mark.parametrize("kind", runs.KINDS)
def test_micro_batches(kind, plain_run, tmp_path):
    runs.train(kind, tmp_path, batch_size=2)
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(plain_run(kind)), abs=1e-5)


@pytest.mark.parametrize(
    ("total", "sizes", "mode"), [(6, (6, 3, 2, 1), "elem"), (5, (5, 1), "pair"), (1, (1,), "batch")]
)
def test_odd_micro_batches_mix_the_same_pairs(total, sizes, mode, tmp_path):
    for size in sizes:
        runs.train(
            "classifier", tmp_path / str(size), global_batch_size=total, batch_size=size, mixup_mode=mode, lr=0.01
        )
    found = [runs.losses(tmp_path / str(size)) for size in sizes]
    assert len(set(found[0])) == 6
    assert all(other == pytest.approx(found[0], abs=1e-5) for other in found)


@pytest.mark.parametrize("kind", runs.KINDS)
def test_resuming_in_mid_epoch(kind, plain_run, tmp_path):
    run = shutil.copytree(plain_run(kind), tmp_path / "run")
    (run / "model.safetensors").unlink()
    (run / "checkpoints/step-00000006.safetensors").unlink()
    assert runs.records(run)[2]["epoch"] == runs.records(run)[3]["epoch"]
    runs.train(kind, run, resume=True)
    runs.assert_identical(run, plain_run(kind))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mae", {"masking": "matmul"}),
        ("fast", {"masking": "matmul", "device_masks": True}),
        ("vjepa", {"masking": "matmul", "attention": "matmul"}),
        ("ijepa", {"attention": "fused", "activation_checkpointing": True}),
        ("classifier", {"activation_checkpointing": True}),
    ],
)
def test_hardware_forms(kind, changes, plain_run, tmp_path):
    runs.train(kind, tmp_path, **changes)
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(plain_run(kind)), abs=1e-5)


@pytest.mark.skipif(not capabilities.HAS_HALF_ON_CPU, reason="this torch has no half precision on the CPU")
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_follows_float32(precision, plain_run, tmp_path):
    runs.train("mae", tmp_path, precision=precision, masking="matmul")
    assert runs.losses(tmp_path) != runs.losses(plain_run("mae"))
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(plain_run("mae")), abs=2e-2)


@pytest.mark.parametrize("kind", ["mae", "ijepa", "classifier"])
def test_checks_during_training(kind, plain_run, tmp_path):
    runs.train(kind, tmp_path, eval_every=3)
    assert [record["step"] for record in runs.records(tmp_path, "evaluations.jsonl")] == [3, 6]
    runs.assert_identical(tmp_path, plain_run(kind))


def test_the_stored_config_repeats_the_run(plain_run, tmp_path, cli):
    for kind in ("views", "classifier"):
        assert cli(runs.task_of(kind), "--config", plain_run(kind) / "config.yaml", "--output", tmp_path / kind)[0] == 0
        runs.assert_identical(tmp_path / kind, plain_run(kind))


def test_the_memory_cache(tmp_path):
    data = runs.make_pictures(tmp_path / "data", 16)
    runs.train("mae", tmp_path / "plain", data_path=data)
    runs.train("mae", tmp_path / "cached", data_path=data, memory_cache=True)
    runs.assert_identical(tmp_path / "plain", tmp_path / "cached")


def test_global_random_state_is_neither_used_nor_disturbed(plain_run, tmp_path):
    expected = plain_run("classifier")

    def seed_and_draw(between):
        random.seed(7), np.random.seed(7), torch.manual_seed(7)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert seed_and_draw(lambda: runs.train("classifier", tmp_path)) == seed_and_draw(lambda: None)
    runs.assert_identical(tmp_path, expected)


def test_the_seed_does_change_it(plain_run, tmp_path):
    runs.train("mae", tmp_path, seed=1)
    assert not set(runs.losses(tmp_path)) & set(runs.losses(plain_run("mae")))


@pytest.mark.parametrize(("kind", "losses"), json.loads((runs.ROOT / "tests/fixtures/losses.json").read_text()).items())
def test_each_method_gives_the_losses_that_it_always_gave(kind, losses, plain_run):
    """Resumed runs depend on it. Processors round differently, and torch 2.0 resizes otherwise without C kernels."""
    same_pixels = native.resize or torch.__version__ >= "2.1"
    assert runs.losses(plain_run(kind)) == pytest.approx(losses, abs=2e-5 if same_pixels else 2e-3)
