"""Checkpoints laid out as Meta's and Graphcore's training scripts save them."""

import argparse
import json

import numpy as np
import pytest
import torch

from maskwork.core.interchange.opening import open_weights
from maskwork.core.weights.model_file import with_prefix
from maskwork.errors import UserError
from maskwork.jobs import models
from tests.core.interchange.small import CLASSES, VIDEO, small_weights

HEADS = {"heads": 3, "decoder_heads": 2}


def research_names(weights):
    renamed = {name.replace("encoder.", "").replace("decoder.", "decoder_"): t for name, t in weights.tensors.items()}
    return {name.replace("decoder_mask_token", "mask_token"): tensor for name, tensor in renamed.items()}


@pytest.fixture
def reopen(tmp_path):
    def save_and_open(contents, facts=HEADS):
        torch.save(contents, tmp_path / "checkpoint.pth")
        if facts:
            (tmp_path / "checkpoint.pth.json").write_text(json.dumps(facts))
        return open_weights(tmp_path / "checkpoint.pth")

    return save_and_open


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def test_metas_training_checkpoint(reopen):
    mae = small_weights("mae")
    arguments = argparse.Namespace(mask_ratio=0.5, norm_pix_loss=True, lr=np.float64(0.1))
    found = reopen({"model": research_names(mae), "optimizer": {"state": {}}, "epoch": 3, "args": arguments})
    assert found.spec == mae.spec.replace(mask_ratio=0.5, norm_pix_loss=True)
    assert_same(found.tensors, mae.tensors)


def test_metas_released_encoder_has_the_heads_of_its_standard_width(reopen, caplog):
    encoder = small_weights(width=384, heads=6, depth=1, mlp_ratio=0.25)
    with caplog.at_level("INFO"):
        found = reopen({"model": research_names(encoder)}, facts=None)
    assert found.spec == encoder.spec
    assert "heads 6, gelu erf" in caplog.text


@pytest.mark.parametrize(("norm", "pool"), [("fc_norm", "mean"), ("norm", "cls")])
def test_fine_tuned_checkpoint(reopen, norm, pool):
    classifier = small_weights("classifier", pool=pool, positions="learned")
    tensors = research_names(classifier)
    tensors.update({f"{norm}.{leaf}": tensors.pop(f"norm.{leaf}") for leaf in ("weight", "bias")})
    assert reopen({"model": tensors}).spec.outputs == ("0", "1", "2")
    found = reopen({"model": tensors}, {**HEADS, "classes": CLASSES})
    assert found.spec == classifier.spec
    assert_same(found.tensors, classifier.tensors)


def test_graphcores_checkpoint_is_half_precision_with_tanh_gelu(reopen, caplog):
    mae = small_weights("mae", gelu="tanh")
    optimiser = {"ipu_state": {"Accl1": torch.ones(3)}, "ipu_param": {}, "param_groups": [{"type": torch.float16}]}
    halves = {name: tensor.half() for name, tensor in research_names(mae).items()}
    with caplog.at_level("INFO"):
        found = reopen({"model": halves, "optimizer": optimiser, "epoch": 10})
    assert found.spec == mae.spec.replace(norm_pix_loss=True)
    assert_same(found.tensors, {name: tensor.half().float() for name, tensor in mae.tensors.items()})
    assert "float16 is converted to float32" in caplog.text


def jepa_checkpoint(jepa, prefix):
    parts = {"encoder": "encoder.", "target_encoder": "teacher.", "predictor": "decoder."}
    return {
        entry: {prefix + name: tensor for name, tensor in with_prefix(jepa.tensors, ours).items()}
        for entry, ours in parts.items()
    }


@pytest.mark.parametrize(
    ("prefix", "changes", "facts"),
    [
        ("module.", {"class_token": False}, {}),
        ("module.backbone.", {**VIDEO, "frames": 16}, {"positions": "fixed"}),
        ("module.backbone.", {**VIDEO, "positions": "rotary_vjepa2", "fps": 4}, {"frames": 6, "input_size": 16}),
    ],
    ids=["I-JEPA", "V-JEPA", "V-JEPA 2"],
)
def test_jepa_checkpoint_gives_its_teacher(reopen, prefix, changes, facts):
    jepa = small_weights("jepa", **changes)
    found = reopen(jepa_checkpoint(jepa, prefix), {**HEADS, **facts})
    resizing = "linear" if facts.get("positions") == "fixed" else "bicubic"
    assert (found.spec.method, found.spec.encoder) == ("encoder", jepa.spec.encoder.replace(resizing=resizing))
    assert_same(
        with_prefix(models.encoder_of(found).tensors, "encoder."),
        with_prefix(models.encoder_of(jepa).tensors, "encoder."),
    )


def test_what_cannot_be_known_is_asked_for(reopen):
    tensors = research_names(small_weights(input_size=(12, 20)))
    with pytest.raises(UserError, match=r'attention heads.*checkpoint\.pth\.json, for example \{"heads"'):
        reopen(tensors, facts=None)
    with pytest.raises(UserError, match="input size"):
        reopen(tensors)
    with pytest.raises(UserError, match="unknown key head"):
        reopen(tensors, {"head": 3})
    with pytest.raises(UserError, match="rotary_vjepa2"):
        reopen(jepa_checkpoint(small_weights("jepa", **VIDEO), ""))
    assert reopen(tensors, {**HEADS, "input_size": [12, 20]}).spec.encoder.grid == (3, 5)


@pytest.mark.parametrize(
    "name",
    [
        "cls_token",
        "pos_embed",
        "patch_embed.proj.weight",
        "blocks.0.mlp.fc1.weight",
        "blocks.1.attn.qkv.bias",
        "norm.weight",
        "decoder_pred.bias",
    ],
)
def test_a_renamed_weight_is_refused_by_name(reopen, name):
    tensors = research_names(small_weights("mae"))
    tensors["renamed"] = tensors.pop(name)
    with pytest.raises(UserError, match=f"{name} is missing"):
        reopen({"model": tensors})


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("norm.bias", torch.zeros(47), r"has shape \[47\], not \[48\]"),
        ("norm.bias", torch.zeros(48, dtype=torch.int8), "holds torch.int8"),
        ("blocks.0.attn.q_norm.weight", torch.ones(48), "has no place"),
    ],
)
def test_a_misshapen_or_surplus_weight_is_refused_by_name(reopen, name, tensor, fault):
    with pytest.raises(UserError, match=f"{name} {fault}"):
        reopen({**research_names(small_weights()), name: tensor})


def test_another_kind_of_network_is_refused(reopen):
    with pytest.raises(UserError, match="holds no vision transformer"):
        reopen({"state_dict": {"conv1.weight": torch.zeros(4, 3, 3, 3)}})


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


WRAPPERS = {
    "model_state_dict": lambda t: {"model_state_dict": t, "epoch": 1},
    "Lightning": lambda t: {"state_dict": {**under("model.", t), "loss.weight": torch.ones(2)}},
    "Lightly": lambda t: {"state_dict": {**under("backbone.vit.", t), "backbone.mask_token": torch.ones(1, 1, 48)}},
    "compiled": lambda t: under("module._orig_mod.net.", t),
    "nested": lambda t: {"model": {"state_dict": under("encoder.", t)}},
    "with a student": lambda t: {**under("student.", {n: 2 * v for n, v in t.items()}), **under("teacher.", t)},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_are_taken_off(reopen, wrapper):
    encoder = small_weights()
    assert_same(reopen(WRAPPERS[wrapper](research_names(encoder))).tensors, encoder.tensors)


def test_a_head_beside_the_backbone_is_named_and_two_backbones_are_refused(reopen, caplog):
    tensors = research_names(small_weights())
    with caplog.at_level("INFO"):
        reopen({**under("backbone.", tensors), "fc.weight": torch.ones(2, 48)})
    assert "not loaded: fc" in caplog.text
    with pytest.raises(UserError, match=r"several encoders, under left, right"):
        reopen({**under("left.", tensors), **under("right.", tensors)})


def test_metas_dinov2(reopen):
    ours = small_weights(registers=4, layer_scale=True, gated_mlp=True, positions="learned", resizing="antialiased")
    theirs = {"mask_token": torch.zeros(1, 48)}
    for name, tensor in research_names(ours).items():
        theirs[name.replace("reg_token", "register_tokens").replace("fc1", "w12").replace("fc2", "w3")] = tensor
    found = reopen(theirs)
    assert found.spec == ours.spec
    assert_same(found.tensors, ours.tensors)


@pytest.mark.parametrize(("name", "side"), [("vitl.pt", 256), ("vitg-384.pt", 384)])
def test_a_released_vjepa2_file_has_its_size_and_no_use_for_its_table(name, side, tmp_path, caplog):
    tensors = research_names(small_weights(**VIDEO, positions="rotary_vjepa2"))
    torch.save({"encoder": under("module.backbone.", {**tensors, "pos_embed": torch.rand(1, 99, 48)})}, tmp_path / name)
    (tmp_path / f"{name}.json").write_text('{"heads": 3}')
    with caplog.at_level("INFO"):
        found = open_weights(tmp_path / name).spec.encoder
    assert (found.positions, found.input_size) == ("rotary_vjepa2", (side, side))
    assert "pos_embed is dropped" in caplog.text and f"input_size ({side}, {side})" in caplog.text
