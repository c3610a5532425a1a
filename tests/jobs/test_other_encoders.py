"""DINOv3, CLIP and SigLIP work wherever DINOv2 does."""

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.interchange.opening import open_weights
from maskwork.core.weights.model_file import write_model_file
from maskwork.jobs import models
from maskwork.jobs.fit.encoder import for_input
from tests import runs
from tests.core.interchange.small import DINOV3, FAMILIES, assert_close, outputs, pixels_of, small_weights

ON_CPU = {"device": "cpu", "num_workers": 0}


@pytest.fixture(params=FAMILIES)
def model(request, tmp_path):
    write_model_file(tmp_path / "start.safetensors", small_weights(**FAMILIES[request.param]))
    return str(tmp_path / "start.safetensors")


def kind_of(model):
    encoder = open_weights(model).spec.encoder
    return encoder.model_dump(include={"rotary_periods", "pre_norm", "gelu", "norm_eps"}), encoder.rotary


def test_fit_adapts_it_and_the_result_is_fine_tuned_and_exported(model, tmp_path):
    pytest.importorskip("onnxruntime")
    for number in range(24):
        (folder := tmp_path / "data" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(100, size=(16, 24, 3), dtype=np.uint8)
        Image.fromarray(noise + np.uint8(150 * (number % 2))).save(folder / f"{number}.png")
    given = {"data_path": tmp_path / "data", "cache_dir": tmp_path / "cache", "max_steps": 2, **ON_CPU}
    assert maskwork.fit(model, unlabelled=tmp_path / "data", output=tmp_path / "fitted", **given)["score"] > 0.9
    maskwork.finetune(finetune=tmp_path / "fitted", output=tmp_path / "tuned", **given)
    assert kind_of(tmp_path / "tuned") == kind_of(model)
    assert maskwork.export(tmp_path / "tuned", "onnx", tmp_path / "onnx")["largest_difference"] < 1e-3


def test_it_teaches_a_slice_of_itself(model, tmp_path):
    sizes = {"embed_dim": 32, "num_heads": 2, "depth": 1, "max_steps": 2}
    runs.train("distill", tmp_path / "run", teacher=model, slice_teacher=True, **sizes)
    assert kind_of(tmp_path / "run") == kind_of(model)


@pytest.mark.parametrize("kind", ["mae", "contrast", "distill", "ijepa"])
def test_a_method_turns_dinov3s_visible_patches_by_their_own_places(kind, tmp_path):
    write_model_file(start := tmp_path / "start.safetensors", small_weights(**DINOV3))
    job = runs.job(kind, init_from=start, embed_dim=48, num_heads=3, patch_size=4, input_size=32)
    method, seen = job.build_method().train(), []
    batch = job.feed.example(job.feed.shapes[0])
    method.encoder.blocks[1].attn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2]))
    assert method(batch).isfinite()
    ids, first = batch["context_0" if kind == "ijepa" else "ids_shuffle"].flatten(0, -2), method.encoder.prefix
    whole = method.encoder.rotation((8, 8), seen[0])[0]
    assert_close(seen[0][:, first:], whole[first:][ids[:, : seen[0].shape[1] - first]])


def test_dinov3_gives_each_frame_of_a_video_the_positions_of_an_image():
    weights = small_weights(**{**DINOV3, "registers": 0, "class_token": False})
    video = for_input(weights, weights.spec.encoder.replace(tubelet_size=1, frames=2), "mean")
    pixels = pixels_of(16, 24)
    found = models.build(video).encoder(torch.stack([pixels, pixels], 2))
    assert_close(found, outputs(weights, pixels).repeat(1, 2, 1))
