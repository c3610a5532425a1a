"""Folders that transformers wrote give transformers' results."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from maskwork.core.interchange.opening import open_weights
from maskwork.errors import UserError
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.jobs import models
from tests.core.interchange.small import assert_close, normalised, outputs, pixels_for, scramble, transformers_class

SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}
IMAGE = {**SIZES, "intermediate_size": 100, "image_size": 16}
MAE = {
    **IMAGE,
    "decoder_hidden_size": 24,
    "decoder_num_hidden_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_intermediate_size": 40,
}
MEAN, STD = (0.2, 0.4, 0.6), (0.3, 0.2, 0.5)


def saved(folder, class_name, settings, **how):
    model_class = transformers_class(class_name)
    model = scramble(model_class(model_class.config_class(**settings)))
    model.save_pretrained(folder, **how)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_mae_has_the_loss_and_gradients_of_vitmae(tmp_path, norm_pix_loss):
    theirs = saved(tmp_path / "model", "ViTMAEForPreTraining", {**MAE, "norm_pix_loss": norm_pix_loss})
    ours = models.build(open_weights(tmp_path / "model")).train()
    pixels, noise = pixels_for(ours.spec.encoder), torch.rand(2, 16, generator=torch.Generator().manual_seed(0))

    loss = ours({"pixels": pixels, "ids_shuffle": noise.argsort(1)})
    their_loss = theirs(normalised(pixels, MEAN, STD), noise=noise).loss
    assert_close(loss, their_loss)

    loss.backward()
    their_loss.backward()
    for parameter in theirs.parameters():  # saved in the weights' place, the gradients come back under our names
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    gradients = open_weights(tmp_path / "gradients").tensors
    for name, parameter in ours.named_parameters():
        if name != "encoder.pos_embed":  # which ViTMAE never trains
            assert parameter.grad.abs().max() > 1e-4
            assert_close(parameter.grad, gradients[name])


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("ViTModel", IMAGE),
        ("ViTModel", {**IMAGE, "image_size": (12, 20), "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-2}),
        ("ViTModel", {**IMAGE, "qkv_bias": False}),
        ("IJepaModel", IMAGE),
    ],
)
def test_encoder_gives_the_same_tokens(tmp_path, class_name, settings):
    theirs, weights = saved(tmp_path, class_name, settings), open_weights(tmp_path)
    pixels = pixels_for(weights.spec.encoder)
    assert weights.spec.method == "encoder"
    assert_close(outputs(weights, pixels), theirs(normalised(pixels, MEAN, STD)).last_hidden_state)


@pytest.mark.parametrize("heads", [1, 3])  # heads of 48 channels, all turned, and of 16, with 4 left over
def test_vjepa2_gives_the_same_tokens(tmp_path, heads):
    predictor = {"pred_hidden_size": 12, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 1}
    settings = {**SIZES, **predictor, "num_attention_heads": heads, "crop_size": 16, "frames_per_clip": 6}
    theirs, weights = saved(tmp_path, "VJEPA2Model", settings), open_weights(tmp_path)
    pixels = pixels_for(weights.spec.encoder)
    assert_close(outputs(weights, pixels), theirs.get_vision_features(normalised(pixels, MEAN, STD).transpose(1, 2)))


def test_classifier_keeps_its_names_and_logits(tmp_path):
    theirs = saved(tmp_path, "ViTForImageClassification", {**IMAGE, "id2label": {i: f"kind {i}" for i in range(12)}})
    weights = open_weights(tmp_path)
    pixels = pixels_for(weights.spec.encoder)
    assert (weights.spec.outputs, weights.spec.pool) == (tuple(f"kind {i}" for i in range(12)), "cls")
    assert_close(outputs(weights, pixels), theirs(normalised(pixels, MEAN, STD)).logits)


def test_a_head_that_pools_in_another_way_is_dropped_with_a_notice(tmp_path, caplog):
    saved(tmp_path, "IJepaForImageClassification", IMAGE)
    with caplog.at_level("INFO"):
        assert open_weights(tmp_path).spec.method == "encoder"
    assert "classifier is dropped" in caplog.text


def test_every_way_to_store_a_model_gives_the_same_weights(tmp_path):
    model = saved(tmp_path / "whole", "ViTMAEForPreTraining", MAE)
    saved(tmp_path / "shards", "ViTMAEForPreTraining", MAE, max_shard_size="60KB")
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin" / "pytorch_model.bin")
    first_shard, *others = sorted(tmp_path.glob("shards/*.safetensors"))
    wanted = open_weights(tmp_path / "whole").tensors
    for path in ("shards", "bin", "whole/model.safetensors", "bin/pytorch_model.bin", first_shard):
        torch.testing.assert_close(open_weights(tmp_path / path).tensors, wanted, atol=0, rtol=0)
    others[0].unlink()
    with pytest.raises(UserError, match=f"lacks {others[0].name}"):
        open_weights(tmp_path / "shards")


def test_a_processor_that_leaves_pixels_alone_is_honoured(tmp_path):
    theirs = saved(tmp_path, "ViTModel", IMAGE)
    edit_json(tmp_path / "preprocessor_config.json", do_normalize=False, rescale_factor=1 / 127.5)
    weights = open_weights(tmp_path)
    pixels = pixels_for(weights.spec.encoder)
    assert_close(outputs(weights, pixels), theirs(pixels / 127.5).last_hidden_state)


def test_without_a_processor_the_assumed_normalisation_is_announced(tmp_path, caplog):
    saved(tmp_path, "ViTMAEModel", MAE)
    (tmp_path / "preprocessor_config.json").unlink()
    spec = open_weights(tmp_path).spec
    assert (spec.method, spec.encoder.mean, spec.encoder.std) == ("encoder", IMAGENET_MEAN, IMAGENET_STD)
    assert "are assumed" in caplog.text


def test_a_renamed_weight_is_refused_by_the_name_it_has_there(tmp_path):
    saved(tmp_path, "ViTForImageClassification", IMAGE)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    name = "vit.encoder.layer.1.attention.attention.key.weight"
    tensors["renamed"] = tensors.pop(name)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"{name} is missing; renamed has no place"):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "swin"}, "is a swin model"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"num_attention_heads": 5}, "5 heads do not divide"),
        ({"image_size": 32}, r"embeddings.position_embeddings has shape \[1, 17, 48\], not \[1, 65, 48\]"),
        ({"num_hidden_layers": 1}, r"encoder.layer.1.\S+ has no place"),
        ({"hidden_size": None}, "malformed"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(tmp_path, changes, message):
    saved(tmp_path, "ViTModel", IMAGE)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        open_weights(tmp_path)


def test_beit_with_layer_scale_is_refused(tmp_path):
    saved(tmp_path, "BeitForImageClassification", {**IMAGE, "use_absolute_position_embeddings": True})
    with pytest.raises(UserError, match="lambda_1 has no place"):
        open_weights(tmp_path)


def test_reading_needs_no_transformers(tmp_path):
    saved(tmp_path, "ViTModel", IMAGE)
    script = (
        "import sys; sys.modules['transformers'] = None; from maskwork.core.interchange.opening import open_weights; "
        "print(open_weights(sys.argv[1]).spec.encoder.heads)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "3"
