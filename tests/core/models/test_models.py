import math

import pytest
import torch
import torch.nn.functional as F

from maskwork.core.models import forms
from maskwork.core.models.blocks import Block
from maskwork.core.models.positions import resize_table, rotary_table, rotate, sincos_table
from maskwork.core.models.spec import Architecture, ModelSpec, Stack
from maskwork.core.models.vit import VisionTransformer
from maskwork.geometry import evaluation_resize, kept_tokens
from tests.core.interchange.small import build_method

SMALL = Architecture(width=24, depth=2, heads=2, patch_size=4, input_size=(12, 20))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("sizes", "count"),
    [((768, 12, 12, 16), 111_655_680), ((1024, 24, 16, 16), 329_239_296), ((1280, 32, 16, 14), 656_613_964)],
)
def test_mae_has_the_published_parameter_counts(sizes, count):
    encoder = Architecture(**dict(zip(("width", "depth", "heads", "patch_size"), sizes)), input_size=(224, 224))
    with torch.device("meta"):
        method = build_method(ModelSpec(method="mae", encoder=encoder, decoder=Stack(width=512, depth=8, heads=16)))
    assert sum(p.numel() for p in method.parameters() if p.requires_grad) == count


def test_positions_put_the_column_first_and_nothing_on_the_class_token():
    table = sincos_table((2, 3), 8, class_token=True)[0]
    assert not table[0].any()
    assert table[1 + 1 * 3 + 2].tolist() == pytest.approx(
        [0.9093, 0.02, -0.4161, 0.9998, 0.8415, 0.01, 0.5403, 1], abs=1e-4
    )


def test_video_positions_are_time_then_row_then_column_cut_to_the_width():
    token = sincos_table((2, 3, 4), 10, class_token=False)[0, (1 * 3 + 2) * 4 + 3]
    expected = [f(n * rate) for n in (1, 2, 3) for f in (math.sin, math.cos) for rate in (1, 0.01)]
    assert token.tolist() == pytest.approx(expected[:10], abs=1e-6)


@pytest.mark.parametrize("new", [(4, 6), (7, 3), (1, 9), (14, 14)])
def test_resized_positions_are_torchs_bicubic_ones(new):
    table = torch.randn(1, 24, 5)
    plain = F.interpolate(table.reshape(1, 4, 6, 5).permute(0, 3, 1, 2), new, mode="bicubic", align_corners=False)
    torch.testing.assert_close(resize_table(table, (4, 6), new), plain.flatten(2).transpose(1, 2))


@pytest.mark.parametrize(("as_vjepa2", "relative"), [(False, True), (True, False)])
def test_rotary_scores_depend_on_the_offset_alone(as_vjepa2, relative):
    table = rotary_table(torch.empty(0), (4, 4, 4), 20, as_vjepa2)
    query, key = (rotate(torch.randn(20).expand(1, 1, 64, 20), table)[0, 0] for _ in range(2))
    scores = torch.stack([query[at] @ key[at + 21] for at in (0, 5, 22, 42)])
    assert torch.allclose(scores, scores[0], atol=1e-4) == relative


@pytest.mark.parametrize("video", [False, True])
def test_embedding_cut_patches_equals_the_strided_convolution(video):
    vit = VisionTransformer(SMALL.replace(class_token=False, **({"tubelet_size": 2, "frames": 4} if video else {})))
    pixels = torch.randint(0, 256, (2, 3, *[4] * video, 12, 20), dtype=torch.uint8)
    mean, std = (torch.tensor(v).reshape(3, *[1] * (2 + video)) for v in (SMALL.mean, SMALL.std))
    plain = vit.patch_embed.proj((pixels / 255 - mean) / std).flatten(2).transpose(1, 2) + vit.pos_embed
    torch.testing.assert_close(vit.embed(pixels), plain)


def test_a_block_that_skips_leading_outputs_gives_the_same_others():
    block, x = Block(SMALL, SMALL), torch.randn(2, 8, 24)
    rotation = rotary_table(torch.empty(0), (2, 2, 2), 12, False)
    torch.testing.assert_close(block(x, None, rotation, start=5), block(x, None, rotation)[:, 5:])


def test_a_dropped_path_leaves_the_input():
    block, x = Block(SMALL, SMALL), torch.randn(2, 8, 24)
    dropped, kept = block(x, drop_path=torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
    torch.testing.assert_close((dropped, kept), (x[0], block(x)[1]))


def test_the_forms_of_attention_and_gelu_agree():
    q, k, v = torch.randn(3, 2, 2, 7, 8)
    bias = torch.tensor([0, 0, 0, 0, 0, -1e4, -1e4]).expand(2, 1, 1, 7)
    unpadded = forms.fused_attention(q, k[:, :, :5], v[:, :, :5], None)
    for attend in (forms.fused_attention, forms.matmul_attention):
        torch.testing.assert_close(attend(q, k, v, bias), unpadded)
    torch.testing.assert_close(forms.gelu_erf_spelled_out(q), forms.gelu_erf(q))


def test_geometry():
    assert (kept_tokens(196, 0.75), kept_tokens(100, 0.9)) == (49, 10)
    assert [evaluation_resize((side, side))[0] for side in (96, 224, 384)] == [109, 256, 384]
    for ratio in (0.0, 0.99):
        with pytest.raises(ValueError, match="mask_ratio"):
            kept_tokens(16, ratio)
