"""Released weights give the results of transformers."""

import huggingface_hub
import pytest
import torch

from maskwork.commands.export import export
from maskwork.core.interchange.opening import open_weights
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.jobs import models
from tests.commands.test_export import load
from tests.core.interchange.small import assert_close, normalised, outputs, transformers_class

pytestmark = pytest.mark.hub


def released(class_name, repository):
    model_class = transformers_class(class_name)
    try:
        for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")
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
