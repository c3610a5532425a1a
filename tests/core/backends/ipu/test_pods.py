"""Several instances under the double of poprun."""

import contextlib
import subprocess
import sys

import pytest
import torch

from maskwork.cli import main
from maskwork.commands.benchmark import benchmark
from maskwork.commands.plan import plan
from maskwork.core.backends.base import Steps
from maskwork.core.run.checkpoints import newest_checkpoint
from maskwork.datasets.feeds import SteadyFeed
from maskwork.errors import RunFailed, UserError
from maskwork.jobs.prepare.prepare_job import load_job
from tests.core.backends.ipu.runs import CLASSIFIER, IJEPA, LOOPED, MAE, STRAIGHT, assert_identical, losses, train
from tests.runs import flags


@pytest.fixture
def poprun(poptorch):
    import popdist

    return popdist.poprun


def test_two_instances_train_and_validate_as_one_does(poprun, machine, tmp_path):
    job = {**CLASSIFIER, **STRAIGHT, "batch_size": 1, "lr": None, "blr": 0.2, "max_steps": 3}
    alone = train(tmp_path / "alone", job, replica=4)
    whole = machine.calls[0][0]["pixels_0"]
    del machine.calls[:]
    summaries = poprun(lambda: train(tmp_path / "pod", job), instances=2, replicas=4, ipus_per_replica=2)
    assert losses(tmp_path / "pod") == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)
    assert [(s["top1"], s["count"]) for s in summaries] == [(alone["top1"], alone["count"])] * 2
    shares = [inputs["pixels_0"] for inputs, _ in machine.calls[:2]]
    assert any(torch.equal(torch.cat(order), whole) for order in (shares, shares[::-1]))


def test_each_instance_resumes_with_its_own_random_state(poprun, tmp_path):
    job = {**MAE, "precision": "float16", "checkpoint_steps": 2, "keep_checkpoints": 3}
    pod = {"instances": 2, "replicas": 2, "ipus_per_replica": 1}
    poprun(lambda: train(tmp_path / "whole", job), **pod)
    poprun(lambda: train(tmp_path / "parts", job), **pod)
    (tmp_path / "parts/checkpoints/step-00000004.safetensors").unlink()
    assert sum(name.startswith("random/") for name in newest_checkpoint(tmp_path / "parts").state) == 2
    poprun(lambda: train(tmp_path / "parts", job, resume=True), **pod)
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_only_several_instances_need_horovod(poprun, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)
    (summary,) = poprun(lambda: train(tmp_path / "one", MAE, max_steps=1), instances=1, replicas=2, ipus_per_replica=1)
    assert summary["steps"] == 1
    with pytest.raises(UserError, match="pip install horovod"):
        poprun(lambda: train(tmp_path / "two", MAE), instances=2, replicas=2, ipus_per_replica=1)


@pytest.mark.parametrize(
    ("changes", "ipus", "message"), [({}, 4, "--ipus-per-replica 1"), ({"compile_only": True}, 1, "alone")]
)
def test_a_wrong_launch_is_refused_before_compiling(poprun, machine, tmp_path, changes, ipus, message):
    with pytest.raises(UserError, match=message):
        poprun(lambda: train(tmp_path, MAE, **changes), instances=2, replicas=2, ipus_per_replica=ipus)
    assert not machine.compiled


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_another_launcher_is_refused(machine, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    for start in (lambda: train(tmp_path, MAE), lambda: plan("vit_base_pod16")):
        with pytest.raises(UserError, match="Start them with poprun"):
            start()
    assert not machine.compiled


def test_replicas_that_popart_refuses_are_refused_first(poprun, machine, tmp_path):
    for start in (lambda: train(tmp_path, MAE, replica=3), lambda: plan("vit_base_pod16", replica=3)):
        with pytest.raises(UserError, match="Use --replica 2 or 4"):
            start()
    with pytest.raises(UserError, match="Use --replica 4 or 8"):
        poprun(lambda: train(tmp_path, MAE, batch_size=1), instances=2, replicas=6, ipus_per_replica=1)
    assert not machine.compiled
    with pytest.raises(RunFailed, match="powers of two"):
        unchecked(batch=lambda batch: batch._replace(replicas=3, size=1))
    summaries = poprun(lambda: train(tmp_path, MAE, max_steps=1), instances=3, replicas=3, ipus_per_replica=1)
    assert [summary["steps"] for summary in summaries] == [1] * 3


def test_a_loss_scale_that_trips_the_checks_is_refused_first(machine, tmp_path):
    checked = {"precision": "float16", "fp_exceptions": True}
    with pytest.raises(UserError, match="--loss_scale 128"):
        train(tmp_path, MAE, **checked, loss_scale=2**23)
    with pytest.raises(UserError, match="--loss_scale 128"):
        plan("vit_base_pod16", fp_exceptions=True)
    assert not machine.compiled and train(tmp_path, MAE, **checked, loss_scale=128)["steps"] == 4
    with pytest.raises(RunFailed, match="overflow"):
        unchecked(checked, loss_scale=lambda scale: 2.0**23)


def unchecked(settings=(), **changes):
    """One step with an execution that was changed after the checks, to see that the double has the same rule."""
    job = load_job(None, None, {**MAE, **dict(settings)})
    changed = job.execution._replace(**{name: how(getattr(job.execution, name)) for name, how in changes.items()})
    job = job._replace(execution=changed)
    feed = SteadyFeed(job.feed, job.feed.shapes[0], changed.batch.total, changed.batch.micro_batches)
    with contextlib.closing(job.open_backend()) as backend:
        backend.begin(feed, Steps(0, 1))
        backend.step(job.schedule.at(0.0))


def test_graphcores_engine_options_are_the_defaults_and_the_users_win(machine, monkeypatch):
    def engine_options(**settings):
        train(None, MAE, compile_only=True, **settings)
        return machine.compiled[-1].options["engineOptions"]

    copies, timeout = {"opt.enableMultiAccessCopies": "false"}, "target.hostSyncTimeout"
    assert engine_options() == {**copies, timeout: "3000"}
    assert engine_options(popart_options={"engineOptions": {timeout: "5"}}) == {**copies, timeout: "5"}
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", f'{{"{timeout}": "7"}}')
    assert engine_options() == copies


def test_the_planned_command_starts_the_run(poprun, machine, tmp_path, monkeypatch, cli):
    """bash runs it, with a poprun that prints its arguments. The program among them then runs under the double."""
    monkeypatch.chdir(tmp_path)
    odd = "a run; $(touch pwned) 'x'"
    settings = {**MAE, **LOOPED, "generated_length": 14, "output": odd, "max_steps": 1, "replica": 2, "batch_size": 1}
    settings["popart_options"] = '{"enableStableNorm": false}'
    del settings["task"]
    status, shown, _ = cli("plan", "--config", "mae_tiny", *flags(settings), "--hosts", "one", "two")
    script = 'poprun() { printf "%s\\n" "$@"; }; ' + shown[shown.index("poprun --host") :]
    cluster = {"IPUOF_VIPU_API_HOST": "h", "IPUOF_VIPU_API_PARTITION_ID": "p", "VIPU_ALLOCATION_ID": "a"}

    def started(**variables):
        return subprocess.run(["/bin/bash", "-c", script], env=variables, capture_output=True, text=True)

    assert status == 0 and "IPUOF_VIPU_API_HOST" in started().stderr
    words = started(**cluster, TCP_IF_INCLUDE="10.1.0.0/16", POPLAR_ENGINE_OPTIONS="{}").stdout.splitlines()
    given = dict(word.split("=", 1) for word in words[: words.index(sys.executable)])
    assert (given["--host"], given["--vipu-partition"]) == ("one,two", "p")
    assert "btl_tcp_if_include 10.1.0.0/16" in given["--mpi-global-args"]
    forwarded = {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "OPAL_PREFIX", "POPLAR_SDK_ENABLED", "POPLAR_ENGINE_OPTIONS"}
    assert forwarded <= set(given["--mpi-local-args"].split())
    pod = (int(given[name]) for name in ("--num-instances", "--num-replicas", "--ipus-per-replica"))
    assert poprun(lambda: main(words[words.index("maskwork") + 1 :]), *pod) == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == [odd] and len(losses(tmp_path / odd)) == 1
    assert machine.compiled[0].options["enableStableNorm"] is False


def test_synthetic_data_says_that_it_leaves_out_the_teachers_transfers(machine, tmp_path):
    assert "left_out" not in train(None, MAE, synthetic_data=True)
    assert "transfer" in train(None, IJEPA, synthetic_data=True, ema_every=1)["left_out"]
    assert "transfer" in benchmark("step", seconds=0.01, **IJEPA)["left_out"]
    assert machine.weight_transfers == 0
    assert "left_out" not in train(tmp_path, IJEPA, ema_every=1) and machine.weight_transfers >= 8
