"""What MODEL may name."""

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

from maskwork.commands.export import export
from maskwork.core.interchange.opening import open_weights
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from tests.core.interchange.small import small_weights


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """A hub whose repositories are the folders under tmp_path/hub. Lists the files that were asked for."""
    asked = []

    def download(repository, file, revision):
        asked.append(file)
        path = tmp_path / "hub" / repository / file
        if not path.is_file():
            raise (EntryNotFoundError if path.parent.is_dir() else LocalEntryNotFoundError)(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repository, file, revision: None)
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_run_gives_its_model_or_else_its_newest_sound_checkpoint(tmp_path, caplog):
    run = tmp_path / "run"
    (run / "checkpoints").mkdir(parents=True)
    with pytest.raises(UserError, match="no model and no readable checkpoint"):
        open_weights(run)

    models = [small_weights("mae", seed) for seed in range(4)]
    paths = [run / "checkpoints" / f"step-{step:08d}.safetensors" for step in (9, 10, 11)]
    for path, weights in zip(paths, models):
        progress = {"settings": {}, "fingerprint": "", "samples": 1}
        write_model_file(path, weights, {"moment": torch.ones(2)}, progress=progress)
    paths[2].write_bytes(paths[2].read_bytes()[:-9])
    torch.testing.assert_close(open_weights(run).tensors, models[1].tensors)
    assert "not finished" in caplog.text
    assert paths[2].name in caplog.text

    write_model_file(run / "model.safetensors", models[3])
    torch.testing.assert_close(open_weights(run).tensors, models[3].tensors)
    torch.testing.assert_close(open_weights(paths[0]).tensors, models[0].tensors)


@pytest.mark.parametrize("model", ["runs/mea", "./a/b", "a/b/c", "typo", "weights/mae.pth", "/no/such"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, downloads, model):
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="does not exist"):
        open_weights(model)
    assert not downloads


def test_a_name_that_is_nowhere_gets_both_explanations():
    with pytest.raises(UserError, match="runs/mae is not a file or folder here, and Hugging Face"):
        open_weights("runs/mae")


def test_only_the_needed_files_are_downloaded(tmp_path, downloads):
    weights = small_weights()
    write_model_file(tmp_path / "hub/owner/ours/model.safetensors", weights)
    export("hub/owner/ours", "transformers", "hub/owner/vit")
    assert open_weights("owner/vit").spec == weights.spec
    assert downloads == ["config.json", "preprocessor_config.json", "model.safetensors"]

    (tmp_path / "owner").mkdir()
    assert open_weights("hf://owner/ours").spec == weights.spec


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(tmp_path, downloads):
    (tmp_path / "hub/owner/bert").mkdir(parents=True)
    (tmp_path / "hub/owner/bert/config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="is a bert model"):
        open_weights("owner/bert")
    assert downloads == ["config.json"]


@pytest.mark.parametrize(
    ("file", "model", "message"),
    [
        ("notes.txt", ".", "holds neither a run nor"),
        ("notes.txt", "", "is empty"),
        ("notes.txt", "notes.txt", "not a PyTorch or safetensors checkpoint"),
        ("model.safetensors", ".", "model.safetensors is damaged"),
        ("config.json", ".", "not valid JSON"),
    ],
)
def test_what_is_no_model_is_refused(tmp_path, file, model, message):
    (tmp_path / file).write_text("some words")
    with pytest.raises(UserError, match=message):
        open_weights(model)
