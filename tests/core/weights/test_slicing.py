"""A student that is sliced from its teacher."""

import pytest
import torch
import torch.nn.functional as F

from maskwork.core.models.vit import VisionTransformer
from maskwork.core.weights import slicing
from maskwork.core.weights.slicing import as_slice_of, refit, slice_encoder
from tests.core.interchange.small import CLIP, DINOV3, ENCODER, VIDEO, pixels_for, scramble

KINDS = {
    "plain": {},
    "dinov2": {"layer_scale": True, "registers": 2, "gated_mlp": True, "positions": "learned", "table_size": (24, 24)},
    "video": {**VIDEO, "positions": "rotary_vjepa2", "gelu": "tanh"},
    "dinov3": DINOV3,
}


def sliced(teacher, pixels, **sizes):
    known = teacher.architecture
    own = known.replace(layer_scale=False, registers=0, gated_mlp=False, gelu="erf", table_size=None, **sizes)
    student = VisionTransformer(as_slice_of(own, known))
    slice_encoder(student, teacher, pixels)
    return student


def likeness(encoder, pixels, depth):
    """The cosines between a sample's tokens after so many blocks, which turning the stream does not change."""
    with torch.no_grad():
        x = list(encoder.block_outputs(pixels))[depth - 1]
    x = F.normalize(x - x.mean(-1, keepdim=True), dim=-1)
    return x @ x.mT


@pytest.mark.parametrize("refits", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_shallower_slice_computes_what_the_first_blocks_do(kind, refits, monkeypatch):
    if not refits:  # which would make up for a wrong folding
        monkeypatch.setattr(slicing, "refit", lambda *_: None)
    teacher = scramble(VisionTransformer(ENCODER.replace(depth=3, **KINDS[kind])))
    pixels = pixels_for(teacher.architecture, 10)
    student = sliced(teacher, pixels[:8], depth=2, mean=(0.1, 0.5, 0.7), std=(0.5, 0.2, 0.3))
    torch.testing.assert_close(likeness(student, pixels[8:], 2), likeness(teacher, pixels[8:], 2), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_heads_and_units_that_do_nothing_are_the_ones_left_out(kind):
    """The teacher's stream lies in 31 directions, and only two heads and some hidden units write to it."""
    teacher, generator = scramble(VisionTransformer(ENCODER.replace(**KINDS[kind]))), torch.Generator().manual_seed(0)
    directions = torch.linalg.qr(F.layer_norm(torch.randn(31, 48, generator=generator), [48]).T).Q
    inside = directions @ directions.T
    with torch.no_grad():
        for name, tensor in teacher.state_dict().items():
            if "gamma" in name:
                tensor.fill_(0.3)
            elif "." not in name:
                tensor.copy_(tensor @ inside)
            elif ".proj." in name or ".fc2." in name:
                tensor.copy_(torch.tensordot(inside, tensor, 1))
        for idle, block in enumerate(teacher.blocks):
            block.attn.proj.weight[:, 16 * idle : 16 * idle + 16] = 0
            block.mlp.fc2.weight[:, idle::3] = 0
    pixels = pixels_for(teacher.architecture, 10)
    student = sliced(teacher, pixels[:8], width=32, heads=2)
    torch.testing.assert_close(likeness(student, pixels[8:], 2), likeness(teacher, pixels[8:], 2), atol=1e-3, rtol=0)


def test_a_slice_has_its_teachers_first_norm():
    """Its own norm follows the projection, so each token's length is a little off."""
    teacher = scramble(VisionTransformer(ENCODER.replace(**CLIP)))
    pixels = pixels_for(teacher.architecture, 10)
    student = sliced(teacher, pixels[:8], mean=(0.1, 0.5, 0.7))
    torch.testing.assert_close(likeness(student, pixels[8:], 1), likeness(teacher, pixels[8:], 1), atol=0.02, rtol=0)


def test_a_tiny_stream_is_scaled_up():
    teacher = scramble(VisionTransformer(ENCODER.replace(norm_eps=1e-12)))
    for name, tensor in teacher.state_dict().items():
        tensor *= 0.01 if "." not in name or ".proj." in name or ".fc2." in name else 1
    pixels = pixels_for(ENCODER, 8)
    assert 2 < next(sliced(teacher, pixels, width=32, heads=2).block_outputs(pixels)).std() < 4


def test_refitting_finds_a_linear_map_and_survives_inputs_that_never_vary():
    torch.manual_seed(0)
    layer, wanted, inputs = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3), 2 + torch.randn(4000, 5)
    refit(layer, inputs, wanted(inputs))
    torch.testing.assert_close(layer.state_dict(), wanted.state_dict(), atol=0.01, rtol=0)
    refit(layer, torch.ones(8, 5), torch.zeros(8, 3))
    torch.testing.assert_close(layer(torch.ones(5)), torch.zeros(3), atol=1e-4, rtol=0)
