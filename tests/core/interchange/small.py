"""Small models whose every weight matters, and ways to compare them with other libraries'."""

import pytest
import torch

from maskwork.core.interchange.dinov3 import periods_of
from maskwork.core.models.spec import Architecture, ModelSpec, Stack
from maskwork.core.weights.model_file import Weights
from maskwork.jobs import models

ENCODER = Architecture(width=48, depth=2, heads=3, patch_size=4, input_size=(16, 16))
DECODER = Stack(width=24, depth=2, heads=2)
CLASSES = ("daisy", "pâquerette <b>", "tulip")
VIDEO = {"class_token": False, "tubelet_size": 2, "frames": 6}
DINOV3 = {"positions": "rotary_dinov3", "rotary_periods": periods_of(100.0, 16), "registers": 2, "layer_scale": True}
CLIP = {"positions": "learned", "pre_norm": True, "gelu": "quick", "norm_eps": 1e-5}
SIGLIP = {"positions": "learned", "class_token": False, "gelu": "tanh"}
FAMILIES = {"dinov3": DINOV3, "clip": CLIP, "siglip": SIGLIP}


def scramble(module, seed=0):
    """Starting values such as zero biases would hide a weight that goes to the wrong place."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = 0.1 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise + ("norm" in name and name.endswith("weight")))
    return module.eval()


def small_spec(method="encoder", pool="mean", **changes):
    return ModelSpec(
        method=method,
        encoder=ENCODER.replace(**changes),
        decoder=DECODER if method in ("mae", "jepa") else None,
        **({"target": "class", "outputs": CLASSES} if method == "classifier" else {}),
        pool=pool,
    )


def build_method(spec, seed=0, **settings):
    return models.untrained(models.method_of(Weights(spec, {})).replace(**settings), spec, seed)


def small_weights(method="encoder", seed=0, **changes):
    spec = small_spec(method, **changes)
    return Weights(spec, dict(scramble(build_method(spec), seed).state_dict()))


def pixels_for(encoder, count=2):
    shape = (count, 3, *[encoder.frames] * encoder.video, *encoder.input_size)
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


def pixels_of(*size):
    return torch.randint(256, (2, 3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def normalised(pixels, mean, std):
    mean, std = (torch.tensor(values).reshape(-1, *[1] * (pixels.ndim - 2)) for values in (mean, std))
    return (pixels / 255 - mean) / std


def outputs(weights, pixels):
    """A classifier's logits, or else the encoder's normed tokens."""
    method = models.build(weights if weights.spec.outputs else models.encoder_of(weights))
    with torch.no_grad():
        return method({"pixels": pixels}) if weights.spec.method == "classifier" else method.encoder(pixels)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def transformers_class(name):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)
