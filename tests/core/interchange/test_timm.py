"""Folders that timm wrote give timm's results."""

import json

import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from maskwork.core.interchange.opening import open_weights
from maskwork.errors import UserError
from tests.core.interchange.small import CLASSES, assert_close, normalised, outputs, pixels_for, scramble

IS_TORCH_2_0 = torch.__version__.startswith("2.0.")  # which cannot build EVA without weights
SIZES = {"img_size": (12, 20), "patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 3, "num_classes": 3}


def saved(folder, name="vit_base_patch16_224", **changes):
    arguments = {**SIZES, **changes}
    model = scramble(timm.create_model(name, **arguments))
    save_for_hf(model, folder, {"label_names": list(CLASSES)}, arguments, safe_serialization=True)
    return model


def both_inputs(weights, model):
    pixels = pixels_for(weights.spec.encoder)
    return pixels, normalised(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


@pytest.mark.parametrize(
    "changes",
    [{}, {"global_pool": "avg"}, {"no_embed_class": True}, {"qkv_bias": False, "act_layer": "gelu_tanh"}],
    ids=str,
)
def test_classifier_gives_the_same_logits(tmp_path, changes):
    model, weights = saved(tmp_path, **changes), open_weights(tmp_path)
    pixels, floats = both_inputs(weights, model)
    assert weights.spec.outputs == CLASSES
    assert_close(outputs(weights, pixels), model(floats))


@pytest.mark.parametrize(("name", "classes"), [("vit_base_patch16_224", 0), ("vit_huge_patch14_gap_224", 3)])
def test_encoder_gives_the_same_tokens(tmp_path, name, classes):
    model, weights = saved(tmp_path, name, num_classes=classes), open_weights(tmp_path)
    pixels, floats = both_inputs(weights, model)
    assert weights.spec.method == "encoder"
    assert_close(outputs(weights, pixels), model.forward_features(floats))


def test_a_weight_that_we_would_ignore_is_refused(tmp_path):
    saved(tmp_path, qk_norm=True)
    with pytest.raises(UserError, match=r"norm\.bias has no place"):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet18"}, "resnet18, which is not a plain"),
        ({"architecture": "eva02_tiny_patch14_224"}, "timm cannot build" if IS_TORCH_2_0 else "not a plain"),
        ({"architecture": "vit_small_patch16_dinov3", "model_args": {"rope_rotate_half": False}}, "not a plain"),
        ({"architecture": "vit_base_patch16_rpn_224"}, "not a plain"),
        ({"architecture": "vit_tiny_patch16_224", "model_args": {"act_layer": "silu"}}, "activation SiLU"),
        ({"architecture": "vit_tiny_patch16_224", "model_args": {"checkpoint_path": "x"}}, "sets checkpoint_path"),
        ({"architecture": "vit_tiny_patch16_224"}, "a config but no weights"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        open_weights(tmp_path)


def test_reading_leaves_global_random_state_alone(tmp_path):
    saved(tmp_path)
    before = torch.get_rng_state()
    open_weights(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
