"""Predictions as CSV, ONNX, and the encoder in other code."""

import csv
import functools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.interchange import onnx_format, onnx_int8
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import RunFailed, UserError
from maskwork.jobs import models
from maskwork.jobs.use import quantise
from maskwork.spreadsheets import as_text
from tests import runs
from tests.core.interchange.small import VIDEO, assert_close, pixels_for, small_weights


@pytest.fixture
def saved(tmp_path):
    def save(method="classifier", classes=None, **changes):
        weights = small_weights(method, **changes)
        weights = weights._replace(spec=weights.spec.replace(outputs=classes)) if classes else weights
        write_model_file(tmp_path / "ours.safetensors", weights)
        return weights, tmp_path / "ours.safetensors"

    return save


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_folders_lists_and_files_get_a_row_each_even_if_unreadable(saved, tmp_path, cli):
    _, model = saved(classes=("=1+1", "007", "pâquerette"))
    folder = runs.make_pictures(tmp_path / "in/deep", 3)
    (folder / "1.jpg").write_bytes(b"no image")
    (tmp_path / "list.csv").write_text("path\nin/deep/2.jpg\n")
    places = [tmp_path / "in", tmp_path / "list.csv", folder / "0.jpg"]
    status, _, notices = cli("predict", model, *places, "--output", tmp_path / "out.csv", "--all_classes")
    header, *rows = rows_of(tmp_path / "out.csv")
    assert (
        status == 0 and "1.jpg" in notices and header == ["path", "label", "probability", "'=1+1", "007", "pâquerette"]
    )
    assert [row[0] for row in rows] == [str(folder / f"{n}.jpg") for n in (0, 1, 2, 2, 0)]
    assert rows[1][1:] == ["(unreadable)", "", "", "", ""]
    (wanted,) = maskwork.predict(model, folder / "0.jpg")["predictions"]
    assert rows[0][1] == as_text(wanted["class"])
    assert sorted(map(float, rows[0][3:])) == pytest.approx(sorted(wanted["probabilities"].values()), abs=1e-5)
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with pytest.raises(UserError, match="also an input"):
        maskwork.predict(model, tmp_path / "list.csv", output=tmp_path / "list.csv")


def test_an_image_in_memory_is_one_sample_and_a_batch_is_several(saved):
    _, model = saved()
    pixels = np.random.default_rng(0).integers(0, 256, (5, 20, 24, 3), np.uint8)
    tensors, greys = torch.from_numpy(pixels).movedim(3, 1), pixels[..., 0]
    wanted = maskwork.embed(model, list(pixels))["features"]
    for one in (pixels[0], tensors[0], Image.fromarray(pixels[0])):
        np.testing.assert_allclose(maskwork.embed(model, one)["features"], wanted[:1], atol=1e-4)
    forms = [pixels[0], tensors[0], Image.fromarray(pixels[0]), greys[0], pixels, tensors, greys, list(greys[:4])]
    assert [len(maskwork.predict(model, one)["predictions"]) for one in forms] == [1, 1, 1, 1, 5, 5, 5, 4]
    with pytest.raises(UserError, match=r"one image or 4 grey ones.*list\(array\)"):
        maskwork.predict(model, greys[:4])


@pytest.mark.parametrize("name", ["007", "-2"])
def test_predictions_are_a_list_with_the_models_own_classes(name, saved, tmp_path):
    weights, model = saved(classes=(name, "7", "7.5"))
    weights.tensors["head.bias"][0] = 100
    write_model_file(model, weights)
    maskwork.predict(model, runs.make_pictures(tmp_path / "in", 2), output=tmp_path / "out.csv")
    assert [row[1] for row in rows_of(tmp_path / "out.csv")] == ["label", name, name]
    with (tmp_path / "checked.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row[:2] for row in rows_of(tmp_path / "out.csv"))
    assert maskwork.evaluate(model, tmp_path / "checked.csv")["per_class"][name]["count"] == 2


def test_only_formulas_are_guarded_from_a_spreadsheet():
    formulas = ["=A1", "-1+A1", "+x", "-x", "@x", " =x", "\t=x", "\uff1dx"]
    assert [as_text(name) for name in formulas] == [f"'{name}" for name in formulas]
    plain = ["cat", "007", "-1", "+", "1e5", "3-4", "TRUE", "SEPT2", "'x", "/data/1.png", "a=b", ""]
    assert list(map(as_text, plain)) == plain


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("classifier", {"pool": "cls", "mean": (0.2, 0.4, 0.6), "input_size": (12, 20)}),
        ("encoder", {"registers": 2, "layer_scale": True, "gated_mlp": True, "table_size": (28, 28)}),
        ("jepa", {**VIDEO, "positions": "rotary_vjepa2", "gelu": "tanh"}),
    ],
)
def test_onnx_takes_pixels_in_any_batch(method, changes, saved, tmp_path):
    weights, model = saved(method, **changes)
    summary = maskwork.export(model, "onnx", tmp_path / "out")
    session, pixels = eval(summary["load"], {"onnxruntime": onnxruntime}), pixels_for(weights.spec.encoder, 5)
    (found,) = session.run(["logits" if weights.spec.outputs else "features"], {"pixels": pixels.float().numpy()})
    ours = models.build(weights if weights.spec.outputs else models.encoder_of(weights))
    assert_close(torch.from_numpy(found), ours({"pixels": pixels}))
    assert json.loads((tmp_path / "out/model.json").read_text()).get("classes", []) == list(weights.spec.outputs)


def test_onnx_that_gives_other_outputs_is_not_written(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format, "matmul_attention", lambda query, *rest: query)
    with pytest.raises(RunFailed, match="differ"):
        maskwork.export(saved()[1], "onnx", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["ours.safetensors"]
    monkeypatch.setattr(onnx_format, "is_installed", lambda name: False)
    with pytest.raises(UserError, match=r"maskwork\[onnx\]"):
        maskwork.export(saved()[1], "onnx", tmp_path / "out")


def test_feature_maps_are_the_blocks_patch_tokens_in_their_places(saved):
    encoder, _ = maskwork.load_encoder(saved("encoder", registers=2)[1])
    x, seen = torch.randn(2, 3, 12, 20), []
    encoder.vit.blocks[0].register_forward_hook(lambda block, inputs, output: seen.append(output))
    first, last = encoder.feature_maps(x, [0, -1], norm=False)[0], encoder.feature_maps(x)[-1]
    assert first.shape == last.shape == (2, 48, 3, 5)
    assert_close(first[:, :, 1, 2], seen[0][:, 3 + 7])
    assert_close(last.mean((2, 3)), encoder(x))
    with pytest.raises(UserError, match="blocks 0 to 1"):
        encoder.feature_maps(x, [2])


def test_an_array_of_frames_is_a_folder_of_them(saved, tmp_path):
    _, transform = maskwork.load_encoder(saved("encoder", **VIDEO)[1])
    frames = np.random.default_rng(0).integers(0, 256, (9, 20, 24, 3), np.uint8)
    (tmp_path / "clip").mkdir()
    for number, frame in enumerate(frames):
        runs.Image.fromarray(frame).save(tmp_path / f"clip/{number}.png")
    assert torch.equal(transform(frames), transform(tmp_path / "clip"))


def test_an_int8_answer_does_not_depend_on_the_batch(saved, tmp_path):
    weights, model = saved("encoder")
    summary = maskwork.export(model, "onnx", tmp_path / "out", quantize="int8")
    session, pixels = eval(summary["load"], {"onnxruntime": onnxruntime}), pixels_for(weights.spec.encoder, 32)
    pixels = (pixels * torch.linspace(0.1, 1, 32).view(-1, 1, 1, 1)).numpy()
    alone = np.concatenate([session.run(None, {"pixels": one[None]})[0] for one in pixels])
    assert np.array_equal(session.run(None, {"pixels": pixels})[0], alone)


def test_int8_of_a_large_model_leaves_no_float_weights(saved, tmp_path, monkeypatch):
    export = torch.onnx.export

    def as_past_2_gb(model, example, path, **options):
        export(model, example, path, **options)
        onnx.save(onnx.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)

    monkeypatch.setattr(torch.onnx, "export", functools.wraps(export)(as_past_2_gb))
    monkeypatch.setattr(onnx_int8, "_MOST_IN_ONE_FILE", 0)
    summary = maskwork.export(saved("encoder")[1], "onnx", tmp_path / "out", quantize="int8")
    assert summary["files"] == ["model.json", "model.onnx", "model.onnx.data", "predict.py"]
    assert summary["int8"]["float32_bytes"] > 3 * summary["parameters"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours.safetensors", "out"]


def test_int8_that_cannot_be_trusted_is_not_written(saved, tmp_path, monkeypatch):
    def export(data=None, quantize="int8"):
        return maskwork.export(model, "onnx", tmp_path / "out", quantize=quantize, data_path=data)

    def with_other_answers(*arguments):
        figures, before, after = onnx_int8.quantise(*arguments)
        return figures, before, -after

    model = saved()[1]
    with pytest.raises(UserError, match="Give 10 or more with --data_path"):
        export()
    monkeypatch.setattr(quantise, "quantise", with_other_answers)
    with pytest.raises(UserError, match=r"agree only to 0\.0%.*without --quantize"):
        export(runs.make_pictures(tmp_path / "data", 10))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "ours.safetensors"]
    monkeypatch.setattr(onnxruntime, "__version__", "1.17.3")
    with pytest.raises(UserError, match=r"onnxruntime 1\.18 or later"):
        export(tmp_path / "data")
    assert "model.onnx" in export(quantize=None)["files"]


def test_a_background_does_not_hide_that_int8_lost_a_class():
    spec = small_weights("encoder").spec.with_head(("ground", "defect"), "levels", "mask")
    before = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).repeat(1, 1, 20, 20)
    after = before.clone()
    before[0, 1, 0, :4] = 2
    assert quantise._agreement(spec, before, after)[0] == 0 and quantise._agreement(spec, before, before)[0] == 1
