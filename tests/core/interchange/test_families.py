"""DINOv3, CLIP and SigLIP: in from each layout with the source library's features, and out again."""

import json

import pytest
import safetensors.torch
import timm
import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models._hub import save_for_hf

from maskwork.commands.export import export
from maskwork.core.interchange.opening import open_weights
from maskwork.core.weights.model_file import digest, write_model_file
from maskwork.errors import UserError
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from tests import runs
from tests.commands.test_export import both_inputs, load
from tests.core.interchange.small import (
    CLIP,
    DINOV3,
    SIGLIP,
    assert_close,
    normalised,
    outputs,
    pixels_of,
    scramble,
    small_weights,
    transformers_class,
)

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
VISION = {**SIZES, "patch_size": 4, "image_size": 16}
TIMM_SIZES = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 4, "img_size": 16, "dynamic_img_size": True}
SATELLITE = (0.430, 0.411, 0.296), (0.213, 0.156, 0.143)


def assert_same_features(model, theirs, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    weights = open_weights(model)
    assert weights.spec.method == "encoder"
    for pixels in (pixels_of(16, 16), pixels_of(12, 28)):
        assert_close(outputs(weights, pixels), theirs(normalised(pixels, mean, std)))


def save_with_transformers(model, folder, live):
    scramble(model).save_pretrained(folder)
    if live:
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "live"),
    [
        ({"num_register_tokens": 4}, False),
        ({"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "value_bias": False}, True),
        ({"key_bias": True, "proj_bias": False, "mlp_bias": False, "rope_theta": 30.0}, False),
    ],
)
def test_dinov3_from_transformers(changes, live, tmp_path):
    theirs = transformers_class("DINOv3ViTModel")(transformers_class("DINOv3ViTConfig")(**VISION, **changes))
    save_with_transformers(theirs, tmp_path, live)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(dict(zip(("image_mean", "image_std"), SATELLITE))))
    assert_same_features(tmp_path, lambda x: theirs(x).last_hidden_state, *SATELLITE)


@pytest.mark.parametrize(
    ("name", "live"),
    [
        ("CLIPModel", False),
        ("CLIPVisionModel", True),
        ("CLIPVisionModelWithProjection", False),
        ("SiglipModel", False),
        ("SiglipVisionModel", True),
    ],
)
def test_clip_and_siglip_from_transformers(name, live, tmp_path):
    kind = transformers_class(name)
    settings = VISION if "Vision" in name else {"vision_config": VISION, "text_config": {**SIZES, "vocab_size": 9}}
    save_with_transformers(model := kind(kind.config_class(**settings)), tmp_path, live)
    theirs = getattr(model, "vision_model", model)

    def tokens(x):
        found = theirs(x, interpolate_pos_encoding=True).last_hidden_state
        return theirs.post_layernorm(found) if "CLIP" in name else found  # its own norms the class token alone

    usual = (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD) if "CLIP" in name else ([0.5] * 3, [0.5] * 3)
    assert_same_features(tmp_path, tokens, *usual)


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("vit_small_patch16_dinov3", {}),
        ("vit_small_plus_patch16_dinov3_qkvb", {}),
        ("vit_large_patch16_dinov3_qkvb.sat493m", {}),
        ("vit_base_patch16_clip_224.laion2b", {"gelu": "erf"}),
        ("vit_base_patch16_clip_quickgelu_224.openai", {"gelu": "quick"}),
        ("vit_base_patch16_siglip_224", None),
    ],
)
def test_from_timm_and_from_its_state_dict_alone(name, stated, tmp_path):
    theirs = scramble(timm.create_model(name, **TIMM_SIZES))
    save_for_hf(theirs, tmp_path, model_args=TIMM_SIZES, safe_serialization=True)
    pixels = theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]
    assert_same_features(tmp_path, theirs.forward_features, *pixels)
    if stated is not None:
        torch.save(theirs.state_dict(), alone := tmp_path / f"{name}.pth")
        (facts := tmp_path / f"{name}.pth.json").write_text('{"heads": 3}')
        if stated:
            with pytest.raises(UserError, match="which GELU"):
                open_weights(alone)
        facts.write_text(json.dumps({"heads": 3, **stated}))
        assert_same_features(alone, theirs.forward_features, *pixels)


def test_a_fine_tuned_clip_from_timm_keeps_its_head(tmp_path):
    theirs = scramble(timm.create_model("vit_base_patch16_clip_224.openai", **TIMM_SIZES, num_classes=3))
    save_for_hf(theirs, tmp_path, model_args=TIMM_SIZES, safe_serialization=True)
    pixels, floats = both_inputs(weights := open_weights(tmp_path))
    assert_close(outputs(weights, pixels), theirs(floats))


def in_metas_layout(model):
    """Its files have a bias for the keys, with a mask that hides it, and their periods in bfloat16."""
    model.rope.periods.copy_(model.rope.periods.bfloat16())
    tensors = {"rope_embed.periods": model.rope.periods.bfloat16(), "mask_token": torch.zeros(1, 48)}
    names = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    if hasattr(model.blocks[0].mlp, "fc1_g"):
        names.update(fc1_g="w1", fc1_x="w2", fc2="w3")
    for name, tensor in model.state_dict().items():
        if name.endswith("q_bias"):
            values = model.get_parameter(name.replace("q_bias", "v_bias"))
            tensors[name.replace("q_bias", "qkv.bias")] = torch.cat([tensor, torch.ones(48), values])
            tensors[name.replace("q_bias", "qkv.bias_mask")] = torch.tensor([1.0, 0, 1]).repeat_interleave(48)
        elif not name.endswith("v_bias"):
            tensors[".".join(names.get(part, part) for part in name.split("."))] = tensor
    return tensors


@pytest.mark.parametrize(
    ("name", "file"), [("vit_small_patch16_dinov3_qkvb", "lvd1689m.pth"), ("vit_7b_patch16_dinov3", "sat493m.pth")]
)
def test_dinov3_from_meta(name, file, tmp_path):
    theirs = scramble(timm.create_model(name, **TIMM_SIZES))
    torch.save({**in_metas_layout(theirs), "local_cls_norm.weight": torch.ones(48)}, tmp_path / file)
    assert_same_features(tmp_path / file, theirs.forward_features, *(SATELLITE if "sat" in file else ()))
    with pytest.raises(UserError, match=r"rounded periods.*--format onnx"):
        export(tmp_path / file, "transformers", tmp_path / "out")
    torch.save({**in_metas_layout(theirs), "cls_norm.weight": torch.ones(48)}, tmp_path / file)
    with pytest.raises(UserError, match=r"cls_norm\.weight has no place"):
        open_weights(tmp_path / file)


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("transformers", {**DINOV3, "input_size": (12, 20)}),
        ("transformers", {**DINOV3, "gated_mlp": True, "registers": 0, "layer_scale": False}),
        ("timm", CLIP),
        ("timm", {**CLIP, "method": "classifier", "norm_eps": 1e-3}),
        ("timm", SIGLIP),
        ("transformers", SIGLIP),
    ],
)
def test_an_export_gives_our_outputs_and_opens_again(format, changes, tmp_path):
    write_model_file(tmp_path / "ours.safetensors", weights := small_weights(**changes))
    theirs = load(export(tmp_path / "ours.safetensors", format, tmp_path / "out"))
    pixels, floats = both_inputs(weights)
    found = theirs.forward_features(floats) if format == "timm" and not weights.spec.target else theirs(floats)
    assert_close(getattr(found, "last_hidden_state", found), outputs(weights, pixels))
    assert_close(outputs(open_weights(tmp_path / "out"), pixels), outputs(weights, pixels))


@pytest.mark.parametrize(
    ("format", "changes", "reason"),
    [
        ("timm", DINOV3, "rotary positions.*--format transformers"),
        ("transformers", {**DINOV3, "method": "classifier"}, "has a head.*--format onnx"),
        ("transformers", CLIP, "norm before its first block.*--format timm"),
    ],
)
def test_an_export_that_the_library_cannot_hold_is_refused(format, changes, reason, tmp_path):
    write_model_file(tmp_path / "ours.safetensors", small_weights(**changes))
    with pytest.raises(UserError, match=reason):
        export(tmp_path / "ours.safetensors", format, tmp_path / "out")


def test_the_digest_of_a_stored_model_does_not_move():
    assert digest(open_weights(runs.TEACHER)) == "bedf0f3ab95a808e"
