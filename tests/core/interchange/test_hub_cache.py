"""Hugging Face's refusals, and its cache, which stands in for it and need not record what a repository lacks."""

import functools
import http.server
import json
import threading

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

    def offline(repository, file, revision):
        failed.append(file)
        path = download(repository, file, revision=revision, local_files_only=True)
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


@pytest.mark.parametrize("name", ["owner/model@v1.0", "hf-hub:owner/model@refs/pr/1", f"hf://owner/model@{'b' * 40}"])
def test_a_revision_chooses_the_weights(name, snapshot):
    for seed, commit in enumerate([COMMIT, "b" * 40]):
        write_model_file(snapshot.with_name(commit) / "model.safetensors", small_weights(seed=seed))
    for reference in (snapshot.parents[1] / "refs" / name for name in ("v1.0", "refs/pr/1")):
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text("b" * 40)
    torch.testing.assert_close(open_weights(name).tensors, small_weights(seed=1).tensors)
    torch.testing.assert_close(open_weights("hf-hub:owner/model").tensors, small_weights(seed=0).tensors)


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, "GatedRepo", r"gated.*access at https://huggingface.co/owner/model\. .*HF_TOKEN"),
        (403, "GatedRepo", "Ask for access"),
        (404, "RevisionNotFound", "owner/model has no branch, tag or commit v2"),
    ],
)
def test_a_refusal_of_the_hub_is_explained(status, code, advice, tmp_path, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        own = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False, "cache_dir": tmp_path}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **own)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(UserError, match=advice):
            open_weights("owner/model@v2")
        server.shutdown()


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
