"""What the releases of formats 1 and 2 stored opens whole. They made the fixtures, and the outputs beside them."""

import json
import shutil

import numpy as np
import pytest
import torch

import maskwork
import maskwork.datasets
from tests import runs

FIXTURES = runs.ROOT / "tests/fixtures"


@pytest.mark.parametrize("kind", ["mae", "vjepa", "classifier"])
def test_a_run_of_version_1_opens_and_continues(kind, tmp_path, cli):
    stored = FIXTURES / "runs-v1" / kind
    run = shutil.copytree(stored, tmp_path / "run")
    assert cli("report", run)[0] == 0
    encoder, _ = maskwork.load_encoder(run)
    pixels = torch.linspace(-1, 1, 3 * 4 * 16 * 16).reshape(1, 3, 4, 16, 16)
    features = encoder(pixels if kind == "vjepa" else pixels[:, :, 0])[0].tolist()
    assert features == pytest.approx(json.loads((stored / "features.json").read_text()), abs=1e-4)
    assert cli(runs.task_of(kind), "--output", run, "--resume")[0] == 0  # from step 2, the only checkpoint kept
    assert runs.losses(run) == pytest.approx(runs.losses(stored), abs=2e-3) and len(runs.losses(run)) == 4


def test_a_run_and_a_pack_of_version_2_open(tmp_path, cli):
    stored, pack = FIXTURES / "runs-v2/classifier", FIXTURES / "pack-v2"
    run = shutil.copytree(stored, tmp_path / "run")
    status, _, notices = cli("embed", run, "--data_path", pack, "--output", tmp_path / "f.npz")
    assert status == 0 and "(bands 4 1), from -30 to 0" in notices
    wanted = json.loads((stored / "features.json").read_text())
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"], wanted, atol=2e-3)
    assert cli("report", run, "--output", tmp_path / "r.html")[0] == 0
    assert "true class</th>" in (tmp_path / "r.html").read_text()
    best = json.loads(cli("evaluate", run / "best.safetensors", "--generated_data", "--json")[1])
    assert best["classes"] == json.loads((stored / "validation.json").read_text())["classes"]
    assert cli("finetune", "--output", run, "--resume")[0] == 0
    assert runs.losses(run) == pytest.approx(runs.losses(stored), abs=2e-3) and len(runs.losses(run)) == 4


def test_a_newer_run_is_refused(tmp_path, cli):
    run = shutil.copytree(FIXTURES / "runs-v1/mae", tmp_path / "run")
    (run / "summary.json").write_text('{"format_version": 99}')
    assert "Upgrade maskwork" in cli("report", run)[2]
