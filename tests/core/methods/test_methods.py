"""Each method against a plain reference that follows its paper step by step."""

import pytest
import torch
import torch.nn.functional as F

from maskwork.core.backends.pytorch import capabilities
from maskwork.core.methods.supervised import mix_pixels
from maskwork.core.models.forms import SelectByMatmul, matmul_attention
from maskwork.core.models.vit import grid_of, normalise, to_patches
from tests import runs
from tests.core.interchange.small import build_method


def method_and_batch(kind, **changes):
    job = runs.job(kind, **changes)
    method, generator = job.build_method(), torch.Generator().manual_seed(0)
    # Nothing may be hidden by a zero, or by a teacher that equals its student.
    for parameter in method.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return method, job.feed.example(job.feed.shapes[-1])


def with_gradients(method, loss):
    return loss, torch.autograd.grad(loss, [p for p in method.parameters() if p.requires_grad])


def assert_same(method, loss, reference):
    torch.testing.assert_close(with_gradients(method, loss), with_gradients(method, reference), rtol=0, atol=1e-5)


def run_blocks(stack, x, rotation=None):
    for block in stack.blocks:
        x = block(x, None, rotation)
    return stack.norm(x)


def plain_mae(method, batch):
    tokens, kept = method.encoder.embed(batch["pixels"]), int((1 - batch["mask"][0]).sum())
    rows = torch.arange(len(tokens))[:, None]
    x = torch.cat([tokens[:, :1], tokens[:, 1:][rows, batch["ids_shuffle"][:, :kept]]], 1)
    x = method.decoder.embed(run_blocks(method.encoder, x))
    filled = torch.cat([x[:, 1:], method.decoder.mask_token.expand(len(x), batch["mask"].shape[1] - kept, -1)], 1)
    x = torch.cat([x[:, :1], filled[rows, batch["ids_restore"]]], 1) + method.decoder.pos_embed
    target = normalise(to_patches(batch["pixels"], method.spec.encoder), method.spec.encoder, torch.float32)
    if method.spec.norm_pix_loss:
        target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
    error = (method.decoder.pred(run_blocks(method.decoder, x))[:, 1:] - target).square().mean(-1)
    return (error * batch["mask"]).sum() / batch["mask"].sum()


@pytest.mark.parametrize("norm_pix_loss", [False, True])
@pytest.mark.parametrize("masking", ["gather", "matmul"])
def test_mae_on_a_rectangle(masking, norm_pix_loss):
    method, batch = method_and_batch(
        "mae", input_size=(24, 40), mask_ratio=0.6, masking=masking, norm_pix_loss=norm_pix_loss
    )
    if masking == "matmul":
        method.use_forms(SelectByMatmul(torch.float32), matmul_attention)
    assert_same(method, method({name: batch[name] for name in method.inputs(batch)}), plain_mae(method, batch))


@pytest.mark.skipif(not capabilities.HAS_HALF_ON_CPU, reason="this torch has no half precision on the CPU")
def test_maes_two_forms_agree_in_float16():
    method, batch = method_and_batch("mae", masking="matmul", precision="float16")
    assert batch["keep_mat"].dtype == batch["restore_mat"].dtype == torch.float16
    gathered = with_gradients(method.half(), method({name: batch[name] for name in ("pixels", "ids_shuffle")}))
    method.select = SelectByMatmul(torch.float16)
    multiplied = with_gradients(method, method(batch))
    assert multiplied[0].dtype == torch.float32
    torch.testing.assert_close(multiplied, gathered, rtol=0, atol=1e-4)


def test_mae_predicts_without_seeing_hidden_pixels():
    method, batch = method_and_batch("mae", decode_ratio=0.5)
    hidden = batch["mask"].reshape(-1, 1, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3).bool()
    predicted = method.predict(batch)
    assert predicted.shape[1] == (batch["mask"][0].sum() / 2).round()
    assert torch.equal(predicted, method.predict({**batch, "pixels": batch["pixels"].masked_fill(hidden, 0)}))


def plain_jepa(method, batch):
    """One unpadded sequence at a time."""
    grid, decoder, per_config = grid_of(batch["pixels"], method.spec.encoder), method.decoder, []
    wanted = F.layer_norm(method.teacher(batch["pixels"]), [method.spec.encoder.width], eps=1e-5)
    tokens = method.encoder.embed(batch["pixels"])
    error = F.l1_loss if method.spec.encoder.video else F.smooth_l1_loss

    def rotation(stack, ids):
        return stack.rotation(grid, tokens, lambda table: table[:, ids])

    for m in range(method.spec.mask_configs):
        per_sample = []
        for row in range(len(tokens)):
            contexts, targets = (
                [ids[valid] for ids, valid in zip(batch[f"{part}_{m}"][row], batch[f"{part}_valid_{m}"][row])]
                for part in ("context", "target")
            )
            predictions = []
            for context in contexts:
                seen = decoder.embed(
                    run_blocks(method.encoder, tokens[None, row, context], rotation(method.encoder, context))
                )
                for target in targets:
                    ids = torch.cat([context, target])
                    x = torch.cat([seen, decoder.mask_token[m].expand(1, len(target), -1)], 1)
                    x = x if method.spec.encoder.rotary else x + decoder.pos_embed[:, ids]
                    predictions.append(decoder.pred(run_blocks(decoder, x, rotation(decoder, ids)))[0, len(context) :])
            per_sample.append(error(torch.cat(predictions), wanted[row, torch.cat(targets * len(contexts))]))
        per_config.append(torch.stack(per_sample).mean())
    return torch.stack(per_config).mean()


ROOMY = [{"num_blocks": n, "spatial_scale": 2 * [0.3], "context_budget": 60, "target_budget": 60} for n in (1, 2)]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("ijepa", {"nenc": 2, "context_budget": 40, "target_budget": 14}),
        ("vjepa", {"cfgs_mask": ROOMY}),
        ("vjepa", {"cfgs_mask": ROOMY, "rotary": False}),
    ],
)
def test_padded_jepa_equals_unpadded(kind, changes):
    method, batch = method_and_batch(kind, **changes)
    assert not batch["context_valid_0"].all() and not batch["target_valid_0"].all()
    assert_same(method, method(batch), plain_jepa(method, batch))


def test_rescaled_blocks_are_an_option():
    spec = method_and_batch("ijepa", embed_dim=64)[0].spec
    spreads = [
        build_method(spec, rescale_blocks=on).teacher.blocks[1].mlp.fc2.weight.std().item() for on in (False, True)
    ]
    assert spreads == pytest.approx([0.02, 0.01], rel=0.05)


def test_mixup_and_cutmix():
    method, batch = method_and_batch("classifier", mixup_mode="elem", drop_path=0, smoothing=0.2, global_batch_size=16)
    partner = torch.arange(16) ^ 1
    assert (batch["mix_blend"] < 1).any() and batch["mix_box"].any()
    pixels = batch["pixels"].float()
    mixed = torch.lerp(pixels[partner], pixels, batch["mix_blend"][:, None, None, None])
    for row, (top, left, bottom, right) in enumerate(batch["mix_box"].tolist()):
        mixed[row, :, top:bottom, left:right] = pixels[partner[row], :, top:bottom, left:right]
    torch.testing.assert_close(mix_pixels(batch, torch.float32), mixed, rtol=0, atol=1e-4)

    is_first = (torch.arange(16) % 2 == 0)[:, None, None, None].expand_as(pixels)
    own_share = (mix_pixels({**batch, "pixels": is_first}, torch.float32) - (~is_first).float()).abs().mean((1, 2, 3))
    torch.testing.assert_close(own_share, batch["mix_weight"])

    loss, logits = method(batch), method.eval()({"pixels": mixed})
    own, other = (
        F.cross_entropy(logits, y, reduction="none", label_smoothing=0.2)
        for y in (batch["label"], batch["label"][partner])
    )
    assert_same(method, loss, torch.lerp(other, own, batch["mix_weight"]).mean())


def test_balance_gives_a_class_of_few_samples_a_margin_in_training_only(tmp_path):
    for name, count in (("defect", 4), ("good", 25)):
        runs.make_pictures(tmp_path / "train" / name, count, seed=count)
        runs.make_pictures(tmp_path / "validation" / name, 1, seed=count + 1)
    method, batch = method_and_batch("classifier", data_path=tmp_path, balance=True, mixup=0, cutmix=0, drop_path=0)
    loss, logits = method(batch), method.eval()({"pixels": batch["pixels"]})
    assert torch.equal(method(batch), logits)
    margins = torch.tensor([2 / 1.04, 2 / 1.25])
    assert_same(method, loss, F.cross_entropy(logits - margins, batch["label"], label_smoothing=0.1))
    assert "margins" not in method_and_batch("classifier", data_path=tmp_path)[1]


@pytest.mark.parametrize("kind", ["mae", "ijepa", "vjepa", "classifier"])
def test_every_tensor_belongs_to_one_segment(kind):
    method, _ = method_and_batch(kind)
    segments = method.segments()
    assert {sum(segment.owns(name) for segment in segments) for name in method.state_dict()} == {1}
    assert [segment.block for segment in segments] == sorted(segment.block for segment in segments)
