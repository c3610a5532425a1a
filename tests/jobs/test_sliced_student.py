"""Runs whose student is sliced from its teacher, and the precision of the teacher's pass."""

import shutil

import pytest
import torch

import maskwork
from maskwork.core.backends.pytorch import capabilities
from maskwork.core.backends.pytorch.frozen import check
from maskwork.core.interchange.opening import open_weights
from maskwork.core.weights.model_file import write_model_file
from maskwork.errors import UserError
from maskwork.jobs.fit.against_start import starting_weights
from tests import runs
from tests.core.interchange.small import VIDEO, small_weights

SLICE = {"slice_teacher": True, "embed_dim": 8, "num_heads": 1, "mlp_ratio": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    runs.train("stored", path := tmp_path_factory.mktemp("sliced") / "run", **SLICE, checkpoint_steps=3)
    return path


def test_a_slice_starts_far_ahead_of_random_weights(run, tmp_path):
    random = runs.train("stored", tmp_path / "random", **{**SLICE, "slice_teacher": False})
    assert runs.losses(run)[0] < 0.5 * random["final_loss"]
    encoder = open_weights(run).spec.encoder
    assert (encoder.gated_mlp, encoder.registers, encoder.layer_scale) == (True, 2, False)


def test_it_resumes_exactly_and_is_not_sliced_again(run, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "checkpoints/step-00000006.safetensors").unlink()
    with caplog.at_level("INFO"):
        runs.train("stored", copy, **SLICE, checkpoint_steps=3, resume=True)
        runs.train("stored", tmp_path / "on", **SLICE, init_from=run)
    runs.assert_identical(copy, run)
    assert "Slicing the student" not in caplog.text and "Not used with --init_from: slice_teacher" in caplog.text


def test_its_start_is_the_slice(run, tmp_path):
    runs.train("stored", tmp_path / "start", **SLICE, max_steps=0)
    start = starting_weights(run, open_weights(run))
    torch.testing.assert_close(start.tensors, runs.weights(tmp_path / "start"))


def test_its_start_is_not_made_up_from_other_data(tmp_path):
    runs.train("distill", run := tmp_path / "run", **SLICE, data_path=runs.make_pictures(tmp_path / "data", 8))
    runs.make_pictures(tmp_path / "data", 9)
    with pytest.raises(UserError, match="its data has changed"):
        starting_weights(run, open_weights(run))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_it_exports_like_any_encoder(run, library, tmp_path):
    maskwork.export(run, library, tmp_path / "out")
    data = runs.make_pictures(tmp_path / "data", 3)
    torch.testing.assert_close(*(maskwork.embed(one, data)["features"] for one in (run, tmp_path / "out")))


def test_video_and_grey_pictures_and_several_shapes(tmp_path):
    write_model_file(video := tmp_path / "video.safetensors", small_weights(**VIDEO, positions="rotary_vjepa2"))
    cases = [
        {**SLICE, "teacher": video, "frames": [4], "embed_dim": 32, "num_heads": 2},
        {**SLICE, "in_chans": 1, "sampler": "rising", "rising_scales": [0.5]},
    ]
    for number, changes in enumerate(cases):
        sliced, random = (
            runs.train("distill", tmp_path / f"{number}-{flag}", **{**changes, "slice_teacher": flag})["first_loss"]
            for flag in (True, False)
        )
        assert sliced < 0.6 * random


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 2}, "heads, which are 8 wide. Give --embed_dim 8 --num_heads 1"),
        ({"depth": 4}, "depth is 4, and the teacher's 3"),
        ({"embed_dim": 24, "num_heads": 3}, "embed_dim is 24, and the teacher's 16"),
        ({"gelu_type": "tanh"}, "its teacher's gelu_type, which is erf"),
        ({"mlp_ratio": 20}, "mlp_ratio is 160"),
    ],
)
def test_what_cannot_be_sliced_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        runs.job("stored", **{**SLICE, **changes})


@pytest.mark.skipif(not capabilities.HAS_PACKED_PRODUCTS, reason="this torch cannot pack weights")
def test_the_teacher_hurries_unless_a_precision_is_named_and_a_resume_keeps_to_that(tmp_path, monkeypatch, caplog):
    def hurries(name, **changes):
        caplog.clear()
        shutil.rmtree(tmp_path / "features", ignore_errors=True)
        with caplog.at_level("INFO"):
            runs.train("stored", tmp_path / name, cache_dir=tmp_path, **changes)
        assert "Running the teacher" in caplog.text
        return "so it is used" in caplog.text

    monkeypatch.setattr(capabilities, "processor", lambda: frozenset(["avx2"]))
    monkeypatch.setattr(check, "_FEWEST", 16)
    assert hurries("auto", precision="auto") and hurries("auto", precision="float32", resume=True, max_steps=8)
    assert not hurries("named") and not hurries("named", precision="auto", resume=True, max_steps=8)
