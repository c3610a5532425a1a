"""Stored settings mean what they meant, whatever has become of the names, the defaults and the recipes."""

import shutil

import pytest

from maskwork.config.loading import layers
from maskwork.config.loading.yaml_file import read_yaml
from maskwork.config.schema.execution import RunSettings
from maskwork.errors import Problems, UserError
from maskwork.jobs.methods import METHODS
from maskwork.jobs.prepare.settings import OF_THE_MACHINE, load_config, load_run_config, of_other_methods
from maskwork.upgrade.configs import CONFIG
from tests import runs

FIXTURES = runs.ROOT / "tests/fixtures"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("runs-v*/*/config.yaml")), ids=lambda path: str(path.parts[-3:]))
def test_no_default_can_bear_on_a_stored_run(path):
    """When this fails, a setting was added: give earlier runs its value in upgrade/configs.py."""
    config = load_run_config(path.parent, problems := Problems())
    assert problems.messages == []
    harmless = {*OF_THE_MACHINE, *RunSettings.model_fields, "cache_size", *of_other_methods(METHODS[config.method]())}
    absent = type(config).model_fields.keys() - CONFIG.opened(read_yaml(path), path).keys() - harmless
    assert {name: getattr(config, name) for name in absent if getattr(config, name) is not None} == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("multi_label: true", {"target": "labels"}),
        ("multi_label: no\ntarget: number", {"target": "number"}),
        ("global_pool: false", {"pool": "cls"}),
        ("cls_token: true\neval: false", {"pool": "cls"}),
        ("global_pool: true\npool: levels", {"pool": "levels"}),
        ("nb_classes: 5\nremap_so: x.so", {"generated_classes": 5}),
    ],
)
def test_a_file_with_earlier_names_opens(text, expected, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    config = load_config("finetune", tmp_path / "c.yaml", {}, problems := Problems())
    assert ({name: getattr(config, name) for name in expected}, problems.messages) == (expected, [])


def test_a_file_that_asked_for_validation_alone_does_not_train(tmp_path):
    (tmp_path / "c.yaml").write_text("eval: true")
    with pytest.raises(UserError, match="maskwork evaluate"):
        load_config("finetune", tmp_path / "c.yaml", {}, Problems())


@pytest.mark.parametrize("source", ["mae_tiny", "own.yaml"])
def test_a_changed_recipe_does_not_change_a_resumed_run(source, tmp_path, monkeypatch, cli):
    stored, recipes = FIXTURES / "runs-v1/mae", tmp_path / "recipes"
    run = shutil.copytree(stored, tmp_path / "run")
    recipes.mkdir()
    (recipes / "mae_tiny.yaml").write_text("optimizer: muon\nepochs: 1\nmask_ratio: 0.5\nlr: 0.5")
    (tmp_path / "own.yaml").write_text("extends: mae_tiny\nprint_freq: 1")
    monkeypatch.setattr(layers, "RECIPES", recipes)
    monkeypatch.chdir(tmp_path)
    status, _, notices = cli("pretrain", "--config", source, "--output", run, "--resume")
    assert status == 0 and "keeps its own settings" in notices
    assert runs.losses(run) == pytest.approx(runs.losses(stored), abs=2e-3) and len(runs.losses(run)) == 4
