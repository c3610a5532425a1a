"""Released weights give the results of transformers and timm."""

import huggingface_hub
import pytest
import timm
import torch

from maskwork.commands.export import export
from maskwork.core.interchange.opening import open_weights
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.jobs import models
from tests.commands.test_export import load
from tests.core.interchange.small import assert_close, normalised, outputs, transformers_class

pytestmark = pytest.mark.hub


def download(repository, *others):
    try:
        for file in ("config.json", "model.safetensors", *others):
            huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")


def released(class_name, repository):
    model_class = transformers_class(class_name)
    download(repository, "preprocessor_config.json")
    return model_class.from_pretrained(repository).eval().requires_grad_(False), open_weights(repository)


@pytest.fixture
def pixels():
    coarse = torch.rand(1, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    return (255 * torch.nn.functional.interpolate(coarse, 224, mode="bilinear")).to(torch.uint8)


def test_vit_mae_base_has_the_same_loss_and_features(pixels):
    theirs, weights = released("ViTMAEForPreTraining", "facebook/vit-mae-base")
    ours, floats = models.build(weights).requires_grad_(False), normalised(pixels, IMAGENET_MEAN, IMAGENET_STD)
    noise = torch.rand(1, 196, generator=torch.Generator().manual_seed(0))
    assert weights.spec.encoder.positions == "fixed"
    assert_close(ours({"pixels": pixels, "ids_shuffle": noise.argsort(1)}), theirs(floats, noise=noise).loss)

    theirs.vit.embeddings.config.mask_ratio = 0.0
    assert_close(ours.encoder(pixels), theirs.vit(floats, noise=torch.arange(196.0)[None]).last_hidden_state)


def test_vit_base_has_the_same_logits(pixels):
    theirs, weights = released("ViTForImageClassification", "google/vit-base-patch16-224")
    assert weights.spec.outputs[1] == "goldfish, Carassius auratus"
    assert_close(outputs(weights, pixels), theirs(normalised(pixels, [0.5] * 3, [0.5] * 3)).logits)


def test_dinov2_has_the_same_features_at_two_sizes_and_exports(pixels, tmp_path):
    theirs, weights = released("Dinov2Model", "facebook/dinov2-small")
    assert weights.spec.encoder.input_size == (224, 224)
    for shown in (pixels[..., :112, :154], pixels):
        floats = normalised(shown, IMAGENET_MEAN, IMAGENET_STD)
        wanted = theirs(floats).last_hidden_state
        assert_close(outputs(weights, shown), wanted)
    exports = {to: load(export("facebook/dinov2-small", to, str(tmp_path / to))) for to in ("timm", "transformers")}
    assert_close(exports["timm"].forward_features(floats), wanted)
    assert_close(exports["transformers"](floats).last_hidden_state, wanted)


def test_timms_dinov2_opens_by_timms_name_at_224(pixels):
    download(repository := "timm/vit_small_patch14_dinov2.lvd142m")
    theirs = timm.create_model(f"hf-hub:{repository}", pretrained=True, dynamic_img_size=True).eval()
    weights = open_weights(f"hf-hub:{repository}@main")
    assert weights.spec.encoder.input_size == (224, 224)
    assert_close(outputs(weights, pixels), theirs.forward_features(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD)))


def test_siglip_has_the_same_features_at_two_sizes(pixels):
    """Single tokens are compared in float64, since in float32 transformers' own rounding passes 1e-4."""
    theirs, weights = released("SiglipVisionModel", "google/siglip-base-patch16-224")
    ours = models.build(weights).encoder.requires_grad_(False)
    for dtype, compared in ((torch.float32, lambda tokens: tokens.mean(1)), (torch.float64, lambda tokens: tokens)):
        for shown in (pixels[..., :112, :160], pixels):
            wanted = theirs.to(dtype)(shown.to(dtype) / 127.5 - 1, interpolate_pos_encoding=True).last_hidden_state
            assert_close(compared(ours.to(dtype)(shown)), compared(wanted))
