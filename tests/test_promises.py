"""What later releases must keep: the public API, and the formats that users have stored. Only add to this file."""

import inspect
import json
import shutil

import numpy as np
import pytest
import torch

import maskwork
import maskwork.datasets
from maskwork.datasets.decode import native
from maskwork.jobs.prepare.settings import schemas
from tests import runs, surface

FIXTURES = runs.ROOT / "tests/fixtures"
RELEASED = json.loads((FIXTURES / "api.json").read_text())


def public_names():
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (maskwork, maskwork.datasets)
        for name in module.__all__
    }


def parameters(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    function = thing.__init__ if inspect.isclass(thing) else thing  # Python 3.8 would show Generic's __new__
    return [
        str(p.replace(annotation=p.empty)) if p.kind != p.KEYWORD_ONLY else f"*, {p.replace(annotation=p.empty)}"
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def test_the_public_api_is_as_released_and_documented():
    now = {name: parameters(thing) for name, thing in public_names().items()}
    for name, released in RELEASED["python"].items():
        assert [one for one in now[name] if one in released] == released
        places = [one for one in released if not one.startswith("*")]
        assert now[name][: len(places)] == places
    added = [one for name, released in RELEASED["python"].items() for one in now[name] if one not in released]
    assert [one for one in added if "=" not in one] == [], "a new parameter needs a default"
    docs = (runs.ROOT / "docs/python.md").read_text() + (runs.ROOT / "docs/library.md").read_text()
    assert [name for name in public_names() if f"`{name.rpartition('.')[2]}" not in docs] == []


@pytest.mark.parametrize("task", schemas())
def test_no_released_setting_is_gone(task):
    assert set(RELEASED[task]) <= set(schemas()[task].model_fields)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags_with_their_defaults_and_choices(command):
    now = surface.flags_of(command)
    assert {name: now.get(name) for name in RELEASED["flags"][command]} == RELEASED["flags"][command]
    assert set(RELEASED["choices"][command]) <= set(surface.choices_of(command))


@pytest.mark.parametrize("recipe", RELEASED["recipes"])
def test_a_recipe_keeps_its_values(recipe):
    assert surface.recipe_values(recipe) == RELEASED["recipes"][recipe]


def test_json_results_keep_their_keys(tmp_path):
    now = surface.result_keys(tmp_path)
    assert [(name, key) for name, keys in RELEASED["results"].items() for key in keys if key not in now[name]] == []


@pytest.mark.parametrize(("kind", "losses"), json.loads((FIXTURES / "losses.json").read_text()).items())
def test_each_method_gives_the_released_losses(kind, losses, plain_run):
    """Processors round differently. Without the C kernels, torch 2.0 also resizes differently."""
    same_pixels = native.resize or torch.__version__ >= "2.1"
    assert runs.losses(plain_run(kind)) == pytest.approx(losses, abs=2e-5 if same_pixels else 2e-3)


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
