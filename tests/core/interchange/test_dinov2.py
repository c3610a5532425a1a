"""Layer scale, registers and the gated MLP, in from transformers and timm, and out to both."""

import json

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F

from maskwork.commands.export import export
from maskwork.core.interchange.naming import at_input_size
from maskwork.core.interchange.opening import open_weights
from maskwork.core.models.positions import resize_table
from maskwork.core.weights.model_file import digest, write_model_file
from maskwork.errors import UserError
from maskwork.geometry import IMAGENET_MEAN, IMAGENET_STD
from maskwork.jobs.prepare.teaching.teacher import fit_teacher, open_teacher
from tests import runs
from tests.commands.test_export import both_inputs, load
from tests.core.interchange.small import (
    assert_close,
    normalised,
    outputs,
    pixels_of,
    scramble,
    small_weights,
    transformers_class,
)

MODERN = {"layer_scale": True, "positions": "learned"}
FORMS = {
    "plain": {},
    "registers": {"registers": 3, "resizing": "antialiased"},
    "gated": {"gated_mlp": True, "mlp_ratio": 8 / 3},
    "offset": {"resizing": "bicubic_offset"},
    "oblong_offset": {"resizing": "bicubic_offset", "input_size": (12, 20)},
    "oblong": {"registers": 3, "input_size": (12, 20)},
}


@pytest.mark.parametrize(
    ("how", "mode", "old", "new"),
    [
        ("antialiased", "bicubic", (37, 37), (8, 16)),
        ("antialiased", "bicubic", (4, 5), (9, 7)),
        ("linear", "trilinear", (4, 5, 5), (3, 8, 2)),
    ],
)
def test_resizing_is_torchs(how, mode, old, new):
    table = torch.randn(1, 6, *old, generator=torch.Generator().manual_seed(0))
    wanted = F.interpolate(table, new, mode=mode, antialias=how == "antialiased")
    assert_close(resize_table(table.flatten(2).mT, old, new, how), wanted.flatten(2).mT)


@pytest.mark.parametrize("live", [False, True], ids=["saved", "state_dict"])
@pytest.mark.parametrize(("kind", "gated"), [("Dinov2", False), ("Dinov2", True), ("Dinov2WithRegisters", True)])
def test_transformers_features_at_any_size(kind, gated, live, tmp_path):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4, "image_size": 28}
    theirs = scramble(
        transformers_class(f"{kind}Model")(transformers_class(f"{kind}Config")(**sizes, use_swiglu_ffn=gated))
    )
    theirs.save_pretrained(tmp_path)
    if live:
        safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 16, "width": 16}}))
    weights = open_weights(tmp_path)
    assert weights.spec.encoder.input_size == (16, 16)
    for pixels in (pixels_of(16, 16), pixels_of(28, 28), pixels_of(36, 20)):
        wanted = theirs(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD)).last_hidden_state
        assert_close(outputs(weights, pixels), wanted)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_giant_patch14_reg4_dinov2"])
def test_timms_features_at_any_size_and_its_state_dict_alone(name, tmp_path):
    sizes = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 4, "img_size": 28}
    theirs = scramble(timm.create_model(name, **sizes, dynamic_img_size=True))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "num_classes": 0, "model_args": sizes}))
    for pixels in (pixels_of(16, 24), pixels_of(28, 28)):
        wanted = theirs.forward_features(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD))
        assert_close(outputs(open_weights(tmp_path), pixels), wanted)
    torch.save(theirs.state_dict(), tmp_path / "alone.pth")
    (tmp_path / "alone.pth.json").write_text('{"heads": 3}')
    assert_close(outputs(open_weights(tmp_path / "alone.pth"), pixels), wanted)


@pytest.mark.parametrize(("given", "side"), [({}, 224), ({"img_size": 518}, 518), ({"num_classes": 3}, 518)])
def test_timms_opens_at_224_unless_it_was_made_for_its_size_and_a_teacher_resumes_at_either(given, side, tmp_path):
    name, sizes = "vit_small_patch14_dinov2", {"embed_dim": 8, "depth": 1, "num_heads": 1, **given}
    safetensors.torch.save_file(timm.create_model(name, **sizes).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "model_args": sizes}))
    teacher = open_teacher(str(tmp_path))
    encoder = teacher.spec.encoder
    assert encoder.input_size == (side, side) and encoder.table_grid == (37, 37)
    for then in (encoder, encoder.replace(input_size=(518, 518), table_size=None)):
        stored = fit_teacher(teacher._replace(spec=teacher.spec.replace(encoder=then)), encoder)[1]
        assert digest(open_teacher(str(tmp_path), stored)) == stored.digest


def metas_checkpoint(path, **others):
    """Saves a model in the layout of Meta's files. Returns its function, with positions resized by Meta's formula."""
    sizes = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 4, "img_size": 28}
    model = scramble(timm.create_model("vit_small_patch14_dinov2", **sizes, dynamic_img_size=True))
    torch.save({**model.state_dict(), **others}, path)
    path.with_name(f"{path.name}.json").write_text('{"heads": 3}')

    @torch.no_grad()
    def features(pixels, offset=0.1):
        patches = model.patch_embed.proj(normalised(pixels, IMAGENET_MEAN, IMAGENET_STD))
        table = model.pos_embed[:, 1:].mT.unflatten(2, (7, 7))
        if patches.shape[2:] != (7, 7):
            table = F.interpolate(table, scale_factor=[(n + offset) / 7 for n in patches.shape[2:]], mode="bicubic")
        first = (model.cls_token + model.pos_embed[:, :1]).expand(len(pixels), -1, -1)
        return model.norm(model.blocks(torch.cat([first, (patches + table).flatten(2).mT], 1)))

    return features


def test_metas_offset_is_honoured_at_any_size_and_kept_in_our_file(tmp_path):
    metas = metas_checkpoint(tmp_path / "meta.pth", mask_token=torch.zeros(1, 48))
    weights = open_weights(tmp_path / "meta.pth")
    write_model_file(tmp_path / "ours.safetensors", weights)
    for size in ((16, 16), (28, 28), (28, 12), (40, 28)):
        pixels = pixels_of(*size)
        assert_close(outputs(weights, pixels), metas(pixels))
        assert_close(outputs(open_weights(tmp_path / "ours.safetensors"), pixels), metas(pixels))
    pixels = pixels_of(28, 12)
    assert_close(outputs(at_input_size(weights, (28, 12)), pixels), metas(pixels))  # as fine-tuning starts


def test_the_same_weights_from_timm_have_no_offset(tmp_path):
    metas, pixels = metas_checkpoint(tmp_path / "timm.pth"), pixels_of(20, 20)
    assert_close(outputs(open_weights(tmp_path / "timm.pth"), pixels), metas(pixels, offset=1e-9))


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize("form", FORMS)
def test_an_export_gives_our_features_and_opens_again(form, format, tmp_path, caplog):
    weights = small_weights(**MODERN, table_size=(28, 28), **FORMS[form])
    write_model_file(tmp_path / "ours.safetensors", weights)
    theirs = load(export(str(tmp_path / "ours.safetensors"), format, str(tmp_path / "out")))
    pixels, floats = both_inputs(weights)
    found = theirs.forward_features(floats) if format == "timm" else theirs(floats).last_hidden_state
    assert_close(found, outputs(weights, pixels))
    assert_close(outputs(open_weights(tmp_path / "out"), pixels), found)
    is_for_one_size = format == "transformers" and form in ("offset", "oblong_offset", "oblong")
    assert ("only for inputs of" in caplog.text) == is_for_one_size


@pytest.mark.parametrize(("format", "form"), [("timm", "registers"), ("timm", "gated"), ("transformers", "plain")])
def test_a_classifier_keeps_its_logits(format, form, tmp_path):
    weights = small_weights("classifier", **MODERN, **FORMS[form])
    write_model_file(tmp_path / "ours.safetensors", weights)
    pixels, floats = both_inputs(weights)
    found = load(export(str(tmp_path / "ours.safetensors"), format, str(tmp_path / "out")))(floats)
    assert_close(getattr(found, "logits", found), outputs(weights, pixels))
    if format == "timm":
        with pytest.raises(UserError, match="Use --format timm"):
            export(str(tmp_path / "ours.safetensors"), "transformers", str(tmp_path / "other"))


@pytest.mark.parametrize(("kind", "flag"), [("mae", "init_from"), ("ijepa", "init_from"), ("classifier", "finetune")])
def test_every_method_starts_from_such_weights(kind, flag, tmp_path):
    sizes = {"embed_dim": 16, "depth": 3, "input_size": 48, "max_steps": 2, "lr": 1e-5}
    runs.train(kind, tmp_path, **{flag: runs.TEACHER}, **sizes)
    name, start = "encoder.blocks.2.ls2.gamma", open_weights(runs.TEACHER).tensors
    assert 0 < (runs.weights(tmp_path)[name] - start[name]).abs().max() < 1e-3
    assert ("encoder.reg_token" in runs.weights(tmp_path)) == (kind != "ijepa")
