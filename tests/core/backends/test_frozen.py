"""Frozen models against the plain ones."""

import json
import logging
import shutil

import pytest
import torch

import maskwork
from maskwork.cli import main
from maskwork.core.backends.pytorch import capabilities
from maskwork.core.backends.pytorch.frozen import check, model, products
from maskwork.core.backends.pytorch.frozen.check import relative_error
from maskwork.core.backends.pytorch.frozen.model import FrozenModel
from maskwork.core.models.vit import VisionTransformer
from maskwork.core.weights.model_file import write_model_file
from tests import runs
from tests.core.interchange.small import DINOV3, ENCODER, VIDEO, pixels_for, scramble, small_weights

packs = pytest.mark.skipif(not capabilities.HAS_PACKED_PRODUCTS, reason="this torch cannot pack weights")
KINDS = [{}, {"layer_scale": True, "registers": 2, "gated_mlp": True}, {**VIDEO, "positions": "rotary"}, DINOV3]


def compared(kind, precision):
    encoder = scramble(VisionTransformer(ENCODER.replace(depth=3, **kind))).requires_grad_(False)
    pixels = pixels_for(encoder.architecture, 7)
    exact, frozen = encoder(pixels), FrozenModel(encoder, encoder, precision)
    found = frozen(pixels)
    assert torch.equal(encoder(pixels), exact)
    return found, exact, frozen(pixels[2:3])


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=packs)])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_is_the_plain_model(kind, onednn, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda precision: onednn)
    monkeypatch.setattr(model, "_TOKENS_FOR_A_THREAD", 20)
    torch.testing.assert_close(*compared(kind, "float32")[:2])


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("int8", marks=packs)])
@pytest.mark.parametrize("kind", KINDS)
def test_fewer_bits_come_close_whatever_the_batch(kind, precision):
    if not capabilities.HAS_HALF_ON_CPU:
        pytest.skip("this torch has no half precision on a CPU")
    found, exact, alone = compared(kind, precision)
    assert 1e-4 < relative_error(found, exact) < 0.03
    assert (alone - found[2:3]).abs().mean() < 0.5 * (exact - found).abs().mean()


@packs
def test_int8_withstands_extreme_inputs():
    """Full inputs on full weights would overflow 16 bits, and one huge channel would take all of the range."""
    weight, typical = torch.ones(4, 64), torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    x = torch.stack([(torch.arange(64) > 0).float(), torch.zeros(64), torch.full([64], 3.0)])
    torch.testing.assert_close(products.Int8Product(weight, torch.ones(4), typical)(x), x @ weight.T + 1)
    torch.manual_seed(0)
    weight, x = torch.randn(4, 64), torch.randn(200, 64)
    weight[:, 0], x[:, 0], x[:, 1] = weight[:, 0] / 1000, x[:, 0] * 1000, x[:, 1] + 500
    assert relative_error(products.Int8Product(weight, torch.zeros(4), x[:100])(x), x @ weight.T) < 0.03


@pytest.fixture
def embedded(tmp_path, monkeypatch, caplog):
    """With int8 as this machine's fastest."""
    monkeypatch.setattr(capabilities, "processor", lambda: frozenset(["avx2"]))
    monkeypatch.setattr(check, "_FEWEST", 16)
    caplog.set_level(logging.INFO)
    write_model_file(weights := tmp_path / "model.safetensors", small_weights())
    runs.make_pictures(tmp_path / "data", 16)

    def embed(precision):
        settings = {"precision": precision, "device": "cpu", "cache_dir": tmp_path, "num_workers": 0}
        return torch.from_numpy(maskwork.embed(weights, tmp_path / "data", **settings)["features"])

    return embed


@packs
def test_fastest_is_checked_and_stored_apart(embedded, tmp_path, caplog):
    (tmp_path / "data/1.jpg").write_bytes(b"not a picture")
    assert 1e-4 < relative_error(embedded("fastest"), embedded("auto")) < 0.1
    assert "On 7 samples, int8 is off by" in caplog.text and "so it is used" in caplog.text


@packs
@pytest.mark.parametrize("factor", [3.0, float("nan")])
def test_a_precision_that_fails_its_check_is_not_used(embedded, factor, monkeypatch, caplog):
    product = products.Int8Product.__call__
    monkeypatch.setattr(products.Int8Product, "__call__", lambda self, x: factor * product(self, x))
    assert torch.equal(embedded("fastest"), embedded("float32"))
    assert "so float32 is used" in caplog.text


@packs
def test_a_few_added_files_get_the_precision_of_the_others(embedded, tmp_path, caplog):
    embedded("fastest")
    for number, path in enumerate(runs.make_pictures(tmp_path / "more", 2, seed=1).iterdir()):
        path.rename(tmp_path / f"data/new{number}.jpg")
    warm = embedded("fastest")
    shutil.rmtree(tmp_path / "features")
    torch.testing.assert_close(warm, embedded("fastest"))
    assert ((warm - embedded("float32")).abs().amax(1) > 1e-4).all()


@packs
@pytest.mark.parametrize(("flags", "used"), [([], "int8"), (["--no_half"], "float32")])
def test_fit_takes_the_fastest_and_checks_only_once(embedded, flags, used, tmp_path, caplog):
    given = [tmp_path / "model.safetensors", "--data_path", runs.make_classes(tmp_path / "classes"), *flags]
    for run in (tmp_path / "first", tmp_path / "second"):
        assert main(list(map(str, ["fit", *given, "--device", "cpu", "--cache_dir", tmp_path, "--output", run]))) == 0
        assert json.loads((run / "summary.json").read_text())["precision"] == used
    assert caplog.text.count("is off by") == (used == "int8")


@packs
def test_evaluate_reuses_the_test_features_of_a_fast_fit(embedded, tmp_path, monkeypatch):
    data, settings = runs.make_classes(tmp_path / "classes"), {"device": "cpu", "cache_dir": tmp_path}
    (data / "validation").rename(data / "test")
    assert (
        maskwork.fit(tmp_path / "model.safetensors", data, output=tmp_path / "run", **settings)["precision"] == "int8"
    )
    uncached = maskwork.evaluate(tmp_path / "run", data, split="test", device="cpu", cache_size=0)
    monkeypatch.delattr(FrozenModel, "__call__")
    assert maskwork.evaluate(tmp_path / "run", data, split="test", **settings)["top1"] == uncached["top1"]


@packs
def test_predictions_are_checked_too(embedded, tmp_path, caplog):
    write_model_file(path := tmp_path / "classifier.safetensors", small_weights("classifier"))
    maskwork.predict(path, tmp_path / "data", precision="fastest", device="cpu")
    assert "On 8 samples, int8 is off by" in caplog.text


def test_a_few_samples_stay_in_float32(embedded, tmp_path, caplog):
    (tmp_path / "data/1.jpg").unlink()
    assert torch.equal(embedded("fastest"), embedded("float32"))
    assert "int8" not in caplog.text.replace("uint8", "")


@packs
@pytest.mark.parametrize(
    ("words", "fastest", "onednn"),
    [
        ("AuthenticAMD avx2", "int8", False),
        ("GenuineIntel avx2 avx512f avx512_vnni", "int8", False),
        ("AuthenticAMD avx2 avx512f avx512_bf16", "bfloat16", True),
        ("asimd", "float32", False),
    ],
)
def test_the_processor_decides(words, fastest, onednn, monkeypatch):
    monkeypatch.setattr(capabilities, "processor", lambda: frozenset(words.split()))
    assert (capabilities.fastest_precision("cpu"), capabilities.prefers_onednn("float32")) == (fastest, onednn)
