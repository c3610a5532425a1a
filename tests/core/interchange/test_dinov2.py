"""Layer scale, registers and the gated MLP, in from transformers and timm, and out to both."""

import json

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F

from maskwork.commands.export import export
from maskwork.core.interchange.opening import open_weights
from maskwork.core.models.positions import resize_table
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from tests import runs
from tests.commands.test_export import both_inputs, load
from tests.core.interchange.small import (
    assert_close,
    normalised,
    outputs,
    scramble,
    small_weights,
    transformers_class,
)

MODERN = {"layer_scale": True, "positions": "learned"}
FORMS = {
    "plain": {},
    "registers": {"registers": 3, "resizing": "antialiased"},
    "gated": {"gated_mlp": True, "mlp_ratio": 8 / 3},
    "oblong": {"registers": 3, "input_size": (12, 20)},
}


def pixels_of(*size):
    return torch.randint(256, (2, 3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("how", "mode", "old", "new"),
    [
        ("antialiased", "bicubic", (37, 37), (8, 16)),
        ("antialiased", "bicubic", (4, 5), (9, 7)),
        ("linear", "trilinear", (4, 5, 5), (3, 8, 2)),
    ],
)
def test_resizing_is_torchs(how, mode, old, new):
    table = torch.randn(1, 6, *old, generator=torch.Generator().manual_seed(0))
    wanted = F.interpolate(table, new, mode=mode, antialias=how == "antialiased")
    assert_close(resize_table(table.flatten(2).mT, old, new, how), wanted.flatten(2).mT)


@pytest.mark.parametrize("live", [False, True], ids=["saved", "state_dict"])
@pytest.mark.parametrize(("kind", "gated"), [("Dinov2", False), ("Dinov2", True), ("Dinov2WithRegisters", True)])
def test_transformers_features_at_any_size(kind, gated, live, tmp_path):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4, "image_size": 28}
    theirs = scramble(
        transformers_class(f"{kind}Model")(transformers_class(f"{kind}Config")(**sizes, use_swiglu_ffn=gated))
    )
    theirs.save_pretrained(tmp_path)
    if live:
        safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 16, "width": 16}}))
    weights = open_weights(tmp_path)
    assert weights.spec.encoder.input_size == (16, 16)
    for pixels in (pixels_of(16, 16), pixels_of(28, 28), pixels_of(36, 20)):
        wanted = theirs(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD)).last_hidden_state
        assert_close(outputs(weights, pixels), wanted)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_giant_patch14_reg4_dinov2"])
def test_timms_features_at_any_size_and_its_state_dict_alone(name, tmp_path):
    sizes = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 4, "img_size": 28}
    theirs = scramble(timm.create_model(name, **sizes, dynamic_img_size=True))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "num_classes": 0, "model_args": sizes}))
    for pixels in (pixels_of(16, 24), pixels_of(28, 28)):
        wanted = theirs.forward_features(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD))
        assert_close(outputs(open_weights(tmp_path), pixels), wanted)
    torch.save(theirs.state_dict(), tmp_path / "alone.pth")
    (tmp_path / "alone.pth.json").write_text('{"heads": 3}')
    assert_close(outputs(open_weights(tmp_path / "alone.pth"), pixels), wanted)


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize("form", FORMS)
def test_an_export_gives_our_features_and_opens_again(form, format, tmp_path):
    weights = small_weights(**MODERN, table_size=(28, 28), **FORMS[form])
    write_model_file(tmp_path / "ours.safetensors", weights)
    theirs = load(export(str(tmp_path / "ours.safetensors"), format, str(tmp_path / "out")))
    pixels, floats = both_inputs(weights)
    found = theirs.forward_features(floats) if format == "timm" else theirs(floats).last_hidden_state
    assert_close(found, outputs(weights, pixels))
    assert_close(outputs(open_weights(tmp_path / "out"), pixels), found)


@pytest.mark.parametrize(("format", "form"), [("timm", "registers"), ("timm", "gated"), ("transformers", "plain")])
def test_a_classifier_keeps_its_logits(format, form, tmp_path):
    weights = small_weights("classifier", **MODERN, **FORMS[form])
    write_model_file(tmp_path / "ours.safetensors", weights)
    pixels, floats = both_inputs(weights)
    found = load(export(str(tmp_path / "ours.safetensors"), format, str(tmp_path / "out")))(floats)
    assert_close(getattr(found, "logits", found), outputs(weights, pixels))
    if format == "timm":
        with pytest.raises(UserError, match="Use --format timm"):
            export(str(tmp_path / "ours.safetensors"), "transformers", str(tmp_path / "other"))


@pytest.mark.parametrize(("kind", "flag"), [("mae", "init_from"), ("ijepa", "init_from"), ("classifier", "finetune")])
def test_every_method_starts_from_such_weights(kind, flag, tmp_path):
    sizes = {"embed_dim": 16, "depth": 3, "input_size": 48, "max_steps": 2, "lr": 1e-5}
    runs.train(kind, tmp_path, **{flag: runs.TEACHER}, **sizes)
    name, start = "encoder.blocks.2.ls2.gamma", open_weights(runs.TEACHER).tensors
    assert 0 < (runs.weights(tmp_path)[name] - start[name]).abs().max() < 1e-3
    assert ("encoder.reg_token" in runs.weights(tmp_path)) == (kind != "ijepa")
