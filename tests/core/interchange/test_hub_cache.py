"""Without a connection, a model opens from Hugging Face's cache, which need not record what a repository lacks."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import torch

from maskwork.core.interchange.opening import open_weights
from maskwork.core.interchange.transformers_export import to_transformers
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from tests.core.interchange.small import small_weights

COMMIT = "a" * 40


@pytest.fixture
def failed_requests(tmp_path, monkeypatch):
    """The library's own cache code, told to use no network."""
    download, failed = huggingface_hub.hf_hub_download, []

    def offline(repository, file):
        failed.append(file)
        path = download(repository, file, local_files_only=True)
        failed.pop()
        return path

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    return failed


@pytest.fixture
def snapshot(tmp_path, failed_requests):
    repository = tmp_path / "models--owner--model"
    for folder in ("refs", f"snapshots/{COMMIT}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def fill(snapshot, weights, file="model.safetensors", shards=1):
    exported = to_transformers(weights)
    for name, contents in exported.json_files.items():
        (snapshot / name).write_text(json.dumps(contents))
    places = {name: file if shards == 1 else f"{i % shards}-{file}" for i, name in enumerate(exported.tensors)}
    for shard in set(places.values()):
        tensors = {name: tensor.clone() for name, tensor in exported.tensors.items() if places[name] == shard}
        (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(tensors, str(snapshot / shard))
    if shards > 1:
        (snapshot / f"{file}.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_weights_open_in_any_form_after_one_wait_at_most(file, shards, snapshot, failed_requests, caplog):
    weights = small_weights()
    fill(snapshot, weights, file, shards)
    found = open_weights("owner/model")
    assert found.spec == weights.spec and len(failed_requests) <= 1 and "cannot be reached" not in caplog.text
    torch.testing.assert_close(found.tensors, weights.tensors)


def test_a_missing_processor_is_named_once_and_dinov2_keeps_its_usual_input(snapshot, caplog):
    sizes = {"patch_size": 14, "input_size": (224, 224), "table_size": (518, 518)}
    weights = small_weights(**sizes, layer_scale=True, positions="learned")
    fill(snapshot, weights)
    (snapshot / "preprocessor_config.json").unlink()
    assert open_weights("owner/model").spec == weights.spec
    assert caplog.text.count("has no preprocessor_config.json") == 1


def test_our_own_file_needs_no_config(snapshot):
    weights = small_weights("mae")
    write_model_file(snapshot / "model.safetensors", weights)
    assert open_weights("owner/model").spec == weights.spec


@pytest.mark.parametrize(
    ("lost", "fault"),
    [("1-model.safetensors", "lacks 1-model"), ("model.safetensors.index.json", "has a config but no")],
)
def test_missing_weights_are_blamed_on_the_connection(lost, fault, snapshot):
    fill(snapshot, small_weights(), shards=2)
    (snapshot / lost).unlink()
    with pytest.raises(UserError, match=f"cannot be reached, and the cached copy of owner/model {fault}"):
        open_weights("owner/model")


def test_a_model_that_is_not_cached_gets_both_explanations(snapshot):
    with pytest.raises(UserError, match="owner/other is not a file or folder here"):
        open_weights("owner/other")
