import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from packaging.version import Version
from PIL import Image
from torchvision import transforms

from maskwork.commands.export import export
from maskwork.core.interchange.opening import open_weights
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from tests.core.interchange.small import (
    CLASSES,
    VIDEO,
    assert_close,
    normalised,
    outputs,
    pixels_for,
    small_weights,
    transformers_class,
)

UNUSUAL = {
    "input_size": (12, 20),
    "gelu": "tanh",
    "norm_eps": 1e-2,
    "heads": 4,
    "width": 44,
    "mlp_ratio": 2.7,
    "mean": (0.2, 0.4, 0.6),
    "std": (0.3, 0.2, 0.5),
}
MODELS = {
    "mae": {"method": "mae"},
    "jepa": {"method": "jepa", "class_token": False},
    "cls": {"method": "classifier", "pool": "cls", "positions": "learned"},
    "mean": {"method": "classifier", "pool": "mean", "positions": "learned"},
    "tokenless": {"method": "classifier", "class_token": False, "positions": "learned"},
    "vjepa2": {"method": "jepa", **VIDEO, "positions": "rotary_vjepa2", "fps": 3.0},
    "vjepa": {"method": "jepa", **VIDEO},
    "rotary": {"method": "jepa", **VIDEO, "positions": "rotary"},
}
usual_and_unusual = pytest.mark.parametrize("changes", [{}, UNUSUAL], ids=["usual", "unusual"])


@pytest.fixture
def exported(tmp_path):
    def save_and_export(model, format, output=tmp_path / "out", **changes):
        weights = small_weights(**MODELS[model], **changes)
        write_model_file(tmp_path / "ours.safetensors", weights)
        return weights, export(str(tmp_path / "ours.safetensors"), format, str(output))

    return save_and_export


def load(summary):
    """Run the line that the user is given."""
    if summary["format"] == "timm":
        return eval(summary["load"], {"timm": timm}).eval()
    transformers_class(summary["model_class"])
    return eval(summary["load"], {"transformers": pytest.importorskip("transformers")}).eval()


def both_inputs(weights):
    pixels = pixels_for(weights.spec.encoder)
    return pixels, normalised(pixels, weights.spec.encoder.mean, weights.spec.encoder.std)


def assert_reads_back(weights, summary):
    again, pixels = open_weights(summary["output"]), pixels_for(weights.spec.encoder)
    assert again.spec.encoder.replace(mlp_ratio=1) == weights.spec.encoder.replace(mlp_ratio=1)
    assert (again.spec.outputs, again.spec.pool) == (weights.spec.outputs, weights.spec.pool)
    assert_close(outputs(again, pixels), outputs(weights, pixels))


@usual_and_unusual
@pytest.mark.parametrize("model", ["mae", "jepa", "cls", "mean", "tokenless"])
def test_timm_gives_our_outputs(exported, model, changes):
    weights, summary = exported(model, "timm", **changes)
    theirs, (pixels, floats) = load(summary), both_inputs(weights)
    ours = outputs(weights, pixels)
    if summary["kind"] == "classifier":
        assert tuple(theirs.pretrained_cfg["label_names"]) == CLASSES
        assert_close(ours, theirs(floats))
    else:
        assert_close(ours, theirs.forward_features(floats))
        assert_close(ours[:, theirs.num_prefix_tokens :].mean(1), theirs(floats))
    assert_reads_back(weights, summary)


@usual_and_unusual
@pytest.mark.parametrize("model", ["mae", "jepa", "cls", "mean"])
def test_transformers_gives_our_outputs(exported, model, changes):
    weights, summary = exported(model, "transformers", **changes)
    assert_reads_back(weights, summary)
    theirs, (pixels, floats) = load(summary), both_inputs(weights)
    assert_close(outputs(weights, pixels), theirs(floats)[0])
    if summary["kind"] == "classifier":
        assert theirs.config.id2label == dict(enumerate(CLASSES))


def test_a_tiny_epsilon_survives_timm_without_huge_weights(exported):
    weights, summary = exported("mae", "timm", norm_eps=1e-12)
    theirs, (pixels, floats) = load(summary), both_inputs(weights)
    assert_close(outputs(weights, pixels), theirs.forward_features(floats))
    assert theirs.pos_embed.max() < 32
    assert_reads_back(weights, summary)


def test_vjepa2_gives_our_outputs(exported):
    weights, summary = exported("vjepa2", "transformers", **{**UNUSUAL, "input_size": (16, 16)})
    assert_reads_back(weights, summary)
    theirs, (pixels, floats) = load(summary), both_inputs(weights)
    assert_close(outputs(weights, pixels), theirs(floats.transpose(1, 2), skip_predictor=True).last_hidden_state)

    processor = transformers_class("AutoVideoProcessor").from_pretrained(summary["output"])
    clip = np.pad(pixels[0].permute(1, 2, 3, 0).numpy(), [(0, 0), (1, 1), (5, 5), (0, 0)])  # needs only its crop
    assert_close(floats[:1].transpose(1, 2), processor(clip, return_tensors="pt")["pixel_values_videos"])


@pytest.mark.parametrize("format", ["timm", "transformers"])
@pytest.mark.parametrize(
    ("size", "picture", "resized"),
    [((96, 96), (218, 280), (109, 140)), ((256, 256), (450, 300), (384, 256)), ((28, 56), (64, 128), (32, 64))],
)
def test_preprocessing_is_the_evaluation_crop(exported, format, size, picture, resized):
    weights, summary = exported("mean", format, input_size=size, mean=UNUSUAL["mean"], std=UNUSUAL["std"])
    coarse = np.random.default_rng(0).integers(50, 200, (30, 30, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(picture[::-1], Image.Resampling.BILINEAR)
    bilinear = format == "timm" and size[0] != size[1] and Version(timm.__version__) <= Version("1.0.30")
    resampling = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC  # whatever the config says
    crop = transforms.CenterCrop(size)(image.resize(resized[::-1], resampling))
    if format == "timm":
        found = timm.data.create_transform(**timm.data.resolve_model_data_config(load(summary)))(image)[None]
    else:
        processor = transformers_class("AutoImageProcessor").from_pretrained(summary["output"])
        found = processor(image, return_tensors="pt")["pixel_values"]
    wanted = normalised(transforms.PILToTensor()(crop)[None], weights.spec.encoder.mean, weights.spec.encoder.std)
    torch.testing.assert_close(found, wanted, atol=2.1 / 255 / min(UNUSUAL["std"]), rtol=0)  # two grey levels


@pytest.mark.parametrize(
    ("model", "format", "message"),
    [
        ("vjepa2", "timm", "--format transformers"),
        ("vjepa", "timm", "Use --format onnx"),
        ("vjepa", "transformers", "has fixed positions.*--format onnx"),
        ("rotary", "transformers", "has rotary positions.*--format onnx"),
        ("tokenless", "transformers", "Use --format timm"),
        ("mae", "tflite", "Use timm, transformers or onnx"),
    ],
)
def test_what_a_library_cannot_hold_is_refused_with_a_way_out(exported, tmp_path, model, format, message):
    with pytest.raises(UserError, match=message):
        exported(model, format)
    assert not (tmp_path / "out").exists()


def test_only_a_new_or_empty_folder_is_written(exported, tmp_path):
    (tmp_path / "out").mkdir()
    assert exported("mae", "timm")[1]["files"] == ["config.json", "model.safetensors"]
    before = {path: (path.read_bytes(), path.stat().st_mode) for path in (tmp_path / "out").iterdir()}
    for output in ("out", "out/config.json"):
        with pytest.raises(UserError, match="exists already"):
            exported("cls", "timm", tmp_path / output)
    assert {path: (path.read_bytes(), path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == before
    assert len({mode for _, mode in before.values()}) == 1


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    write_model_file(tmp_path / "ours.safetensors", small_weights())
    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(UserError, match="No space left"):
        export(str(tmp_path / "ours.safetensors"), "timm", str(tmp_path / "out"))
    assert [path.name for path in tmp_path.iterdir()] == ["ours.safetensors"]
