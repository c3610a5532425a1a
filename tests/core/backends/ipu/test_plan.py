"""`plan`, `--pipeline auto` and `doctor`."""

import json
import shutil
from types import SimpleNamespace

import pytest

from maskwork.cli import main
from maskwork.commands.doctor import doctor
from maskwork.commands.plan import plan
from maskwork.config.resolving.pipeline import balanced_pipeline
from maskwork.jobs.prepare.costs import costs_of
from maskwork.jobs.prepare.prepare_job import load_job
from tests.core.backends.ipu.runs import CLASSIFIER, IJEPA, LOOPED, MAE, SHAPES, STRAIGHT, train


def job_of(settings, **changes):
    settings = {**settings, **changes}
    return load_job(settings.pop("task"), None, settings, needs_hardware=False)


def test_the_pod_recipe_is_planned_without_sdk_or_data(no_sdk, capsys):
    assert main(["plan", "--config", "vit_base_pod64", "--data_path", "not/here", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["ipus"], found["global_batch_size"], found["least_accumulation"]) == (64, 4128, 15)
    assert found["lr"] == pytest.approx(1.5e-4 * 4128 / 256)
    assert found["parameters"] == 111_655_680
    assert [stage["device"] for stage in found["stages"]] == [0, 1, 2, 3] * 2
    assert all(0.22 < device["arithmetic_share"] < 0.28 for device in found["devices"])
    assert all(device["memory_bytes"] < found["ipu_memory_bytes"] for device in found["devices"])


def test_auto_plans_for_ipus_and_lists_each_graph(no_sdk, capsys):
    flags = "--config finetune_tiny --sampler views --resolutions 32x32 32x48 --depth 3 --ipus 3"
    assert main(["plan", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert "on 4 IPUs" in printed and "estimate" in printed
    assert printed.count("\ntraining ") == 2 and "32x48" in printed and "\nvalidation " in printed


def test_the_planned_graphs_are_the_compiled_ones(machine):
    job = {**CLASSIFIER, **STRAIGHT, **SHAPES}
    planned = plan(**job)
    train(None, job, compile_only=True)
    assert len(planned["graphs"]) == len(machine.compiled)
    assert [stage["device"] for stage in planned["stages"]] == [ipu for _, ipu in machine.compiled[0].trace.stages]


def test_a_blocks_cost_is_the_textbooks():
    job = job_of(CLASSIFIER)
    cost = costs_of(job.execution, job.method, job.spec, job.feed.shapes, job.maskers)[1]["encoder.blocks.1"]
    batch, tokens, width = 2, 17, 16
    assert cost.flops == 3 * 2 * batch * (12 * tokens * width**2 + 2 * tokens**2 * width)
    assert cost.trained == 12 * width**2 + 13 * width
    assert cost.carried_bytes == 4 * batch * tokens * width < cost.saved_bytes


def test_the_teacher_takes_memory_but_is_not_trained():
    job = job_of(IJEPA)
    cost = costs_of(job.execution, job.method, job.spec, job.feed.shapes, job.maskers)[1]["encoder.blocks.0"]
    assert cost.frozen == cost.trained


def test_each_way_to_save_memory_shows_in_the_estimate(notices):
    def memory(**changes):
        return plan(**{**MAE, **LOOPED, "replica": 2, **changes})["devices"][0]["memory"]

    plain, saving = memory(recompute=False), memory(precision="float16", half_accumulation=True, rts=True)
    assert all(saving[part] * 2 == plain[part] for part in ("weights", "gradients", "optimiser"))
    assert saving["activations"] * 2 < plain["activations"]
    assert "full" not in notices.text
    assert memory(optimizer_offchip=True, embed_dim=4096)["optimiser"] == 0
    assert "full before code" in notices.text


def test_auto_gives_the_encoder_to_the_device_that_has_no_decoder():
    layout = {
        "depth": 6,
        "decoder_depth": 1,
        "decoder_embed_dim": 32,
        "batch_size": 1,
        "gradient_accumulation_count": 7,
    }
    pipeline = job_of(MAE, **layout, pipeline="auto", ipus=2).stored_settings()["pipeline"]
    assert pipeline[0] < pipeline[1] and pipeline[2:] == [1, 0]
    assert job_of(MAE, **layout, pipeline=[3, 3, 1, 0]).stored_settings()["pipeline"] == [3, 3, 1, 0]


@pytest.mark.parametrize(
    ("even", "loads", "best"),
    [([2, 2], [1, 1, 1, 1], [2, 2]), ([2, 2], [9, 1, 1, 1], [1, 3]), ([1, 1, 1, 1], [9, 1, 1, 1], [1, 1, 1, 1])],
)
def test_balancing_never_empties_a_stage(even, loads, best):
    assert balanced_pipeline(even, 2, loads) == best


def test_doctor_says_what_to_do(no_sdk, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**26))
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "source SDK_FOLDER/enable" in printed and "--shm-size" in printed


def test_doctor_counts_the_ipus(machine):
    found = doctor()
    assert found["device"] == "ipu" and found["checks"]["ipus"]["found"].startswith("16")
    machine.ipus = 0
    assert "gc-monitor" in doctor()["checks"]["ipus"]["advice"]
