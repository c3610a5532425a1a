"""What the releases of formats 3 and 5 stored opens whole. They made the fixtures, and the outputs beside them."""

import json
import shutil

import pytest
import torch

import maskwork
from tests import runs

FIXTURES = runs.ROOT / "tests/fixtures"
STORED = FIXTURES / "runs-v3"  # whose data the runs of format 5 also have
LIST = STORED / "data/list.csv"


def restored(name, tmp_path):
    run = shutil.copytree(FIXTURES / f"runs-{name}", tmp_path / "run")
    text = (run / "config.yaml").read_text().replace("/tmp/stored/teacher.safetensors", runs.TEACHER)
    (run / "config.yaml").write_text(text.replace("/tmp/stored", str(STORED)).replace("/tmp/format-5", str(STORED)))
    return run


@pytest.mark.parametrize("name", ["v3/mae", "v3/ijepa", "v3/vjepa", "v3/distill", "v3/classifier", "v5/classifier"])
def test_a_run_opens_and_continues(name, tmp_path, cli):
    run, kind = restored(name, tmp_path), name.partition("/")[2]
    losses = runs.losses(run)
    assert cli("report", run)[0] == 0
    pixels = torch.linspace(-1, 1, 3 * 4 * 16 * 16).reshape(1, 3, 4, 16, 16)
    features = maskwork.load_encoder(run)[0](pixels if kind == "vjepa" else pixels[:, :, 0])[0].tolist()
    assert features == pytest.approx(json.loads((run / "features.json").read_text()), abs=1e-4)
    assert cli(runs.task_of(kind), "--output", run, "--resume")[0] == 0  # from step 2, the only checkpoint kept
    assert runs.losses(run) == pytest.approx(losses, abs=2e-3) and len(runs.losses(run)) == 4


@pytest.mark.parametrize(
    "name", ["v3/fit-class", "v3/fit-labels", "v3/fit-number", "v3/fit-mask", "v5/fit-class", "v5/fit-mask"]
)
def test_a_fitted_head_gives_its_outputs_and_can_be_fine_tuned(name, tmp_path, cli):
    run = restored(name, tmp_path)
    stored, result = json.loads((run / "outputs.json").read_text()), maskwork.evaluate(run, LIST, split="test")
    assert {key: result[key] for key in stored["scores"]} == pytest.approx(stored["scores"], abs=5e-3)
    found = maskwork.predict(run, [STORED / f"data/images/{n}.png" for n in (12, 13)])["predictions"]
    for now, then in zip(found, stored["predictions"]):
        assert {key: now[key] for key in then} == {key: pytest.approx(value, abs=5e-3) for key, value in then.items()}
    assert cli("report", run)[0] == 0
    assert cli("finetune", "--finetune", run, "--max_steps", 1, "--output", tmp_path / "tuned")[0] == 0


def test_a_run_is_scored_on_what_it_held_out(tmp_path):
    run = restored("v5/classifier", tmp_path)
    stored, result = json.loads((run / "summary.json").read_text()), maskwork.evaluate(run, LIST)
    assert [result[key] for key in ("count", "top1", "auc")] == [stored[key] for key in ("count", "top1", "auc")]


@pytest.mark.parametrize(("name", "pack"), [("v3/fit-class", "pack-v3"), ("v5/fit-class", "pack-v4")])
def test_a_pack_opens(name, pack, tmp_path):
    result = maskwork.evaluate(restored(name, tmp_path), FIXTURES / pack, split="test")
    assert (result["count"], result["classes"], result["top1"]) == (4, ["blue", "red"], 1)
