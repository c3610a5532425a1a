"""What the release of format 3 stored opens whole. That release made the fixtures, and the outputs beside them."""

import json
import shutil

import pytest
import torch

import maskwork
from tests import runs

STORED = runs.ROOT / "tests/fixtures/runs-v3"
LIST = STORED / "data/list.csv"


def restored(name, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    text = (run / "config.yaml").read_text().replace("/tmp/stored/teacher.safetensors", runs.TEACHER)
    (run / "config.yaml").write_text(text.replace("/tmp/stored", str(STORED)))
    return run


@pytest.mark.parametrize("kind", ["mae", "ijepa", "vjepa", "distill", "classifier"])
def test_a_run_opens_and_continues(kind, tmp_path, cli):
    run = restored(kind, tmp_path)
    assert cli("report", run)[0] == 0
    pixels = torch.linspace(-1, 1, 3 * 4 * 16 * 16).reshape(1, 3, 4, 16, 16)
    features = maskwork.load_encoder(run)[0](pixels if kind == "vjepa" else pixels[:, :, 0])[0].tolist()
    assert features == pytest.approx(json.loads((run / "features.json").read_text()), abs=1e-4)
    assert cli(runs.task_of(kind), "--output", run, "--resume")[0] == 0  # from step 2, the only checkpoint kept
    assert runs.losses(run) == pytest.approx(runs.losses(STORED / kind), abs=2e-3) and len(runs.losses(run)) == 4


@pytest.mark.parametrize("target", ["class", "labels", "number", "mask"])
def test_a_fitted_head_gives_its_outputs_and_can_be_fine_tuned(target, tmp_path, cli):
    run = restored(f"fit-{target}", tmp_path)
    stored, result = json.loads((run / "outputs.json").read_text()), maskwork.evaluate(run, LIST, split="test")
    assert {key: result[key] for key in stored["scores"]} == pytest.approx(stored["scores"], abs=5e-3)
    found = maskwork.predict(run, [STORED / f"data/images/{n}.png" for n in (12, 13)])["predictions"]
    for now, then in zip(found, stored["predictions"]):
        assert {key: now[key] for key in then} == {key: pytest.approx(value, abs=5e-3) for key, value in then.items()}
    assert cli("report", run)[0] == 0
    assert cli("finetune", "--finetune", run, "--max_steps", 1, "--output", tmp_path / "tuned")[0] == 0


def test_a_pack_opens(tmp_path):
    result = maskwork.evaluate(restored("fit-class", tmp_path), STORED.with_name("pack-v3"), split="test")
    assert (result["count"], result["classes"], result["top1"]) == (4, ["blue", "red"], 1)
