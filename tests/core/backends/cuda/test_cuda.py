"""Each test runs on fake CUDA tensors, and with `-m cuda` on a GPU."""

import contextlib
import shutil

import numpy as np
import pytest
import torch

import maskwork
from maskwork.commands.embed import embed
from maskwork.core.backends.base import Steps
from maskwork.core.backends.pytorch.backend import PyTorchBackend
from maskwork.core.run.trainer import Trainer
from tests import runs

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory.*no accelerator")

CUDA = {"device": "cuda", "precision": "float32", "batch_size": 4}
GRAPHS = {**CUDA, "cuda_graphs": True}


@pytest.fixture
def cpu_run(kind, plain_run):
    """Name it before `gpu`, since it is made faster outside the imitation."""
    return plain_run(kind)


@pytest.fixture
def forbid_waits(gpu, monkeypatch):
    """In every step that is not logged, once its shape has been seen. Gives the steps that were watched."""
    advance, seen, watched = Trainer._advance, set(), []

    def watching(trainer, interrupts):
        step = trainer.progress.step
        shape = trainer.feed.step(step).shape
        quiet = shape in seen and step + 1 < trainer.feed.steps
        seen.add(shape)
        watched.extend([step] if quiet else [])
        with gpu.no_waits() if quiet else contextlib.nullcontext():
            return advance(trainer, interrupts)

    monkeypatch.setattr(Trainer, "_advance", watching)
    return watched


def test_waits_and_tensors_on_the_wrong_device_are_noticed(gpu):
    there, here = torch.ones(3, device="cuda") * 2, torch.ones(3)
    for wait in (there.sum().item, there.cpu, lambda: here.to("cuda"), lambda: there[there > 1]):
        with pytest.raises(RuntimeError, match="synchronizing"), gpu.no_waits():
            wait()
    with pytest.raises((AssertionError, RuntimeError), match="two devices"):
        there + here


@pytest.mark.parametrize("kind", runs.KINDS)
@pytest.mark.parametrize("settings", [CUDA, GRAPHS], ids=["eager", "graphs"])
def test_every_method_has_the_cpus_losses_and_never_waits(kind, settings, cpu_run, forbid_waits, tmp_path):
    runs.train(kind, tmp_path, **{**settings, "batch_size": 2 if kind == "multiscale" else 4}, print_freq=100)
    expected = runs.losses(cpu_run)
    assert runs.losses(tmp_path) == pytest.approx([expected[0], expected[-1]], rel=2e-3) and forbid_waits


@pytest.mark.parametrize("kind", ["mae", "vjepa", "classifier"])
@pytest.mark.parametrize(("precision", "graphs"), [("bfloat16", False), ("float16", False), ("float16", True)])
def test_half_precision(kind, precision, graphs, cpu_run, forbid_waits, tmp_path):
    runs.train(kind, tmp_path, **{**CUDA, "precision": precision}, cuda_graphs=graphs, print_freq=100)
    found, expected = runs.losses(tmp_path)[-1], runs.losses(cpu_run)[-1]
    assert found == pytest.approx(expected, rel=0.02) and found != expected and forbid_waits


@pytest.mark.parametrize(("kind", "graphs"), [("mae", True), ("classifier", False)])
def test_compiled(kind, graphs, cpu_run, forbid_waits, tmp_path):
    runs.train(kind, tmp_path, **{**CUDA, "precision": "bfloat16"}, compile=True, cuda_graphs=graphs, print_freq=100)
    assert runs.losses(tmp_path)[-1] == pytest.approx(runs.losses(cpu_run)[-1], rel=0.02) and forbid_waits


@pytest.mark.parametrize("settings", [CUDA, GRAPHS], ids=["eager", "graphs"])
def test_a_step_that_is_not_finite_changes_nothing(gpu, settings):
    job = runs.job("mae", **settings)
    with contextlib.closing(job.open_backend()) as backend:
        backend.begin(job.feed, Steps(0, 3))
        backend.step(job.schedule.at(0.5))
        token, before = backend.method.decoder.mask_token.data, (backend.weights(), backend.state())
        kept = token.clone()
        token.fill_(torch.inf)
        assert backend.step(job.schedule.at(0.5)).isnan().item()
        token.copy_(kept)
        torch.testing.assert_close((backend.weights(), backend.state()), before, rtol=0, atol=0)
        assert backend.step(job.schedule.at(0.5)).isfinite().item()


@pytest.mark.parametrize("settings", [{**CUDA, "precision": "float16"}, GRAPHS], ids=["eager", "graphs"])
def test_resume(gpu, settings, tmp_path):
    runs.train("ijepa", tmp_path / "whole", **settings, checkpoint_steps=3)
    shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    (tmp_path / "parts/checkpoints/step-00000006.safetensors").unlink()
    runs.train("ijepa", tmp_path / "parts", **settings, resume=True)
    assert runs.losses(tmp_path / "parts") == pytest.approx(runs.losses(tmp_path / "whole"), rel=1e-3)


@pytest.mark.parametrize("kind", ["classifier"])
@pytest.mark.parametrize(("precision", "close"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_inference_waits_for_no_batch(cpu_run, gpu, precision, close, tmp_path, monkeypatch):
    data, predict, watched = runs.make_classes(tmp_path / "data"), PyTorchBackend.predict, []
    embed(cpu_run, data, output=tmp_path / "cpu.npz", device="cpu")

    def watching(backend, feed):
        batches = predict(backend, feed)
        yield next(batches)
        with gpu.no_waits():
            for batch in batches:
                watched.append(None)
                yield batch

    monkeypatch.setattr(PyTorchBackend, "predict", watching)
    settings = {"device": "cuda", "precision": precision, "batch_size": 4, "num_workers": 0}
    embed(cpu_run, data, output=tmp_path / "gpu.npz", **settings)
    found, expected = (np.load(tmp_path / name)["features"] for name in ("gpu.npz", "cpu.npz"))
    assert np.abs(found - expected).max() < close and watched
    assert precision == "float32" or np.abs(found - expected).max() > 1e-4
    assert maskwork.probe(cpu_run, data, **settings)["linear_top1"] == 1
    assert maskwork.evaluate(cpu_run, generated_data=True, **settings)["count"] > 0


@pytest.mark.parametrize("kind", ["mae"])
def test_batch_size_auto_takes_all_that_fits(cpu_run, gpu, tmp_path):
    runs.train("mae", tmp_path, **{**CUDA, "batch_size": "auto"})
    assert "\nbatch_size: 8\n" in (tmp_path / "config.yaml").read_text()
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(cpu_run), rel=2e-3)


def test_out_of_memory_names_the_largest_batch_that_fits_and_auto_finds_it(imitated_gpu, tmp_path):
    imitated_gpu.largest_tensor = 20 * 3 * 32 * 32 * 4  # the float pixels of 20 samples
    settings = {**CUDA, "global_batch_size": 64, "generated_length": 64, "max_steps": 1}
    with pytest.raises(maskwork.RunFailed, match="--batch_size 16 --gradient_accumulation_count 4 fits"):
        runs.train("mae", tmp_path / "a", **{**settings, "batch_size": 64})
    runs.train("mae", tmp_path / "b", **{**settings, "batch_size": "auto"})
    assert "\nbatch_size: 16\n" in (tmp_path / "b/config.yaml").read_text()
    imitated_gpu.largest_tensor = 1000
    with pytest.raises(maskwork.UserError, match="Not even one"):
        runs.train("mae", tmp_path / "c", **{**settings, "batch_size": "auto"})
