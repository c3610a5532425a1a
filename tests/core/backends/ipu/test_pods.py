"""Several instances under the double of poprun."""

import sys

import pytest
import torch

from maskwork.core.run.checkpoints import newest_checkpoint
from maskwork.errors import UserError
from tests.core.backends.ipu.runs import CLASSIFIER, MAE, STRAIGHT, assert_identical, losses, train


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


def test_another_launcher_is_refused(poptorch, tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="Start them with poprun"):
        train(tmp_path, MAE)
