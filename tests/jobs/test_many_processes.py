"""Replicas and pipelines over gloo give one process's results. Each launch runs several jobs, to start torch once."""

import json
import shutil

import pytest
import torch

from maskwork.core.backends.pytorch import capabilities
from maskwork.core.measure.familiar import Familiar
from tests import runs
from tests.tasks.masks import shapes

needs_pipelining = pytest.mark.skipif(not capabilities.HAS_PIPELINING, reason="this torch has no pipelining")

pytestmark = pytest.mark.slow
SCRIPT = """
import json, sys, torch.distributed
from maskwork.cli import main
torch.distributed.init_process_group("gloo")
sys.exit(any(main(words) for words in json.loads(sys.argv[1])))
"""


def launch(processes, commands, tmp_path):
    (tmp_path / "jobs.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", processes, "--master_addr", "127.0.0.1"]
    jobs = json.dumps([[str(word) for word in words] for words in commands])
    process = runs.start([*launcher, "--master_port", runs.free_port(), tmp_path / "jobs.py", jobs])
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def assert_same(run, expected):
    assert runs.losses(run) == pytest.approx(runs.losses(expected), abs=1e-5)
    # Adam turns the rounding noise of a gradient that should be zero, as the keys' bias has, into whole steps.
    ours, theirs = ({n: t for n, t in runs.weights(r).items() if "qkv.bias" not in n} for r in (run, expected))
    torch.testing.assert_close(Familiar.apart_from(ours), Familiar.apart_from(theirs), rtol=0, atol=2e-4)
    torch.testing.assert_close(ours, theirs, rtol=5e-3, atol=5e-3)  # the remembered samples are in float16


def test_two_replicas(plain_run, tmp_path):
    data = runs.make_classes(tmp_path / "data")
    commands = [runs.command(kind, tmp_path / kind, gradient_accumulation_count=2) for kind in runs.KINDS]
    commands.append(runs.command("classifier", tmp_path / "photos", data_path=data))
    commands.append(["evaluate", tmp_path / "photos", "--data_path", data, "--batch_size", 4, "--json"])
    commands.append(["fit", runs.TEACHER, "--data_path", data, "--batch_size", 4, "--output", tmp_path / "fit"])
    commands.append(["finetune", "--finetune", tmp_path / "fit", "--max_steps", 2, "--output", tmp_path / "tuned"])
    pool = ["--unlabelled", runs.make_pictures(tmp_path / "pool", 70, seed=5), "--max_steps", 2]
    commands.append(["fit", runs.TEACHER, "--data_path", data, *pool, "--output", tmp_path / "adapted"])
    output = launch(2, commands, tmp_path)
    assert json.loads((tmp_path / "adapted/summary.json").read_text())["adapted"]["unlabelled"]["used"] == 70
    assert runs.records(tmp_path / "tuned", "evaluations.jsonl")[0]["top1"] == 1
    for kind in runs.KINDS:
        assert_same(tmp_path / kind, plain_run(kind))
    assert "x 2 replicas" in output
    assert json.loads((tmp_path / "photos/summary.json").read_text())["count"] == 11
    assert [json.loads(line)["count"] for line in output.splitlines() if line.startswith("{")] == [11]


@needs_pipelining
@pytest.mark.parametrize("processes", [2, 4])
def test_a_pipeline_alone_and_with_replicas(processes, plain_run, tmp_path):
    pipelines = {"mae": [1, 1, 1, 1], "classifier": [1, 1], "multiscale": [2, 0, 0, 2], "vjepa": [1, 1, 2, 0]}
    pipelines.update(distill=[1, 1], stored=[1, 1], contrast=[1, 1])
    commands = [runs.command(k, tmp_path / k, pipeline=p, gradient_accumulation_count=2) for k, p in pipelines.items()]
    commands.append(
        runs.command("classifier", tmp_path / "levels", pool="levels", pipeline=[1, 1], gradient_accumulation_count=2)
    )
    masks = {"target": "mask", "data_path": shapes.folders(tmp_path / "data", 12), "tile": 32, "validation_share": 0.2}
    masks.update(aa=None, mixup=0, cutmix=0)
    commands.append(
        runs.command("classifier", tmp_path / "masks", pipeline=[1, 1], gradient_accumulation_count=2, **masks)
    )
    resumed = shutil.copytree(plain_run("ijepa"), tmp_path / "resumed")
    (resumed / "checkpoints/step-00000006.safetensors").unlink()
    commands.append(runs.command("ijepa", resumed, resume=True, pipeline="auto", ipus=2, checkpoint_steps=5))
    launch(processes, commands, tmp_path)
    for kind in pipelines:
        assert_same(tmp_path / kind, plain_run(kind))
    assert_same(resumed, plain_run("ijepa"))
    runs.train("classifier", tmp_path / "whole", pool="levels")
    assert_same(tmp_path / "levels", tmp_path / "whole")
    alone = runs.train("classifier", tmp_path / "alone", **masks)
    assert_same(tmp_path / "masks", tmp_path / "alone")
    assert runs.records(tmp_path / "masks", "evaluations.jsonl")[-1]["mean_iou"] == pytest.approx(
        alone["mean_iou"], abs=2e-3
    )

    (resumed / "checkpoints/step-00000006.safetensors").unlink()  # and back again, from a pipeline's checkpoint
    runs.train("ijepa", resumed, resume=True)
    assert_same(resumed, plain_run("ijepa"))


def test_srun(plain_run, tmp_path):
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(runs.free_port())}
    slurm["WORLD_SIZE"] = "2"  # as many batch scripts export it
    words = ["-m", "maskwork", *runs.command("mae", tmp_path)]
    tasks = [runs.start(words, env={**slurm, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    first, second = (task.communicate(timeout=300)[0] for task in tasks)
    assert "x 2 replicas" in first and "Finished" in first and "Finished" not in second
    assert_same(tmp_path, plain_run("mae"))
