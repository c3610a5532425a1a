"""Distillation: its loss, its teacher, and the stored features."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from maskwork.core.interchange.opening import open_weights
from maskwork.core.run.checkpoints import newest_checkpoint
from maskwork.core.weights.model_file import write_model_file
from maskwork.core.weights.transfer import fit_patches
from maskwork.errors import UserError
from maskwork.jobs.prepare.teaching import teacher_cache
from tests import runs
from tests.core.interchange.small import VIDEO, outputs, small_weights


def first_batch(job, step=0):
    job.feed.prepare(step, 1)
    return job.feed.collate(next(job.feed.tickets([step])))


def test_the_loss_is_a_plain_references():
    job = runs.job("distill", patch_size=6, input_size=30, mask_ratio=0.6)
    batch, method = first_batch(job), job.build_method()
    visible, rows = batch["ids_shuffle"][:, :10], torch.arange(8)[:, None]
    theirs = F.layer_norm(outputs(open_weights(runs.TEACHER), batch["pixels"]), [16])
    x = method.encoder.embed(batch["pixels"])
    x = torch.cat([x[:, :1], x[rows, 1 + visible]], 1)
    for block in method.encoder.blocks:
        x = block(x)
    wanted = torch.cat([theirs[:, :1], theirs[rows, 3 + visible]], 1)
    torch.testing.assert_close(method(batch), F.smooth_l1_loss(method.projection(method.encoder.norm(x)), wanted))


def test_other_patches_are_as_if_they_were_resized():
    kernel, patch = (torch.randn(5, 3, side, side, generator=torch.Generator().manual_seed(0)) for side in (6, 4))
    resized = F.interpolate(patch, 6, mode="bicubic", antialias=True)
    torch.testing.assert_close(F.conv2d(patch, fit_patches(kernel, 4)), F.conv2d(resized, kernel))


@pytest.mark.parametrize("step", [0, 27])
def test_stored_features_give_the_running_teachers_loss(step):
    stored, running = (runs.job(kind, max_steps=28) for kind in ("stored", "distill"))
    batch = first_batch(stored, step)
    assert len(stored.feed.collate.ready) == (2 if step else 1)
    assert stored.build_method()(batch).item() == pytest.approx(running.build_method()(batch).item(), abs=1e-4)


def test_features_are_computed_once_and_again_when_a_file_changes(tmp_path, caplog):
    def computed(name, **changes):
        caplog.clear()
        with caplog.at_level("INFO"):
            runs.train(
                "stored", tmp_path / name, **{"data_path": data, "cache_dir": tmp_path, "max_steps": 14, **changes}
            )
        return caplog.text.count("Running the teacher")

    data = runs.make_pictures(tmp_path / "data", 8)
    assert computed("short", max_steps=6) == 1
    assert computed("long", checkpoint_steps=7) == 2
    assert computed("other", seed=1, embed_dim=16) == 0
    shutil.copytree(tmp_path / "long", tmp_path / "resumed")
    (tmp_path / "resumed/checkpoints/step-00000014.safetensors").unlink()
    shutil.rmtree(tmp_path / "features")
    assert computed("resumed", resume=True, num_workers=1) == 3
    runs.assert_identical(tmp_path / "resumed", tmp_path / "long")
    shutil.copy(data / "0.jpg", data / "1.jpg")
    assert computed("changed", max_steps=6) == 1


def test_too_much_to_store_is_refused_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(teacher_cache, "MAX_STORED_BYTES", 1000)
    assert runs.job("stored").stored_settings()["teacher_crops"] == 0
    with pytest.raises(UserError, match=r"limit.*--teacher_crops 0"):
        runs.job("stored", teacher_crops=2)


def test_the_teacher_is_not_stored_and_a_resume_needs_the_same_one(plain_run, tmp_path):
    run = shutil.copytree(plain_run("distill"), tmp_path / "run")
    assert {name.partition(".")[0] for name in newest_checkpoint(run).weights.tensors} == {"encoder", "projection"}
    (run / "checkpoints/step-00000006.safetensors").unlink()
    teacher = open_weights(runs.TEACHER)
    write_model_file(tmp_path / "moved.safetensors", teacher)
    teacher.tensors["encoder.norm.bias"] += 1e-3
    write_model_file(tmp_path / "other.safetensors", teacher)
    with pytest.raises(UserError, match="does not have the weights that this run began with"):
        runs.train("distill", run, resume=True, teacher=tmp_path / "other.safetensors")
    runs.train("distill", run, resume=True, teacher=tmp_path / "moved.safetensors")
    runs.assert_identical(run, plain_run("distill"))


@pytest.mark.parametrize("kind", ["distill", "stored"])
def test_any_model_teaches(kind, plain_run, tmp_path):
    write_model_file(video := tmp_path / "video.safetensors", small_weights(**VIDEO, positions="rotary_vjepa2"))
    cases = [{"teacher": plain_run("ijepa")}, {"teacher": plain_run("classifier"), "in_chans": 1}]
    for number, changes in enumerate([*cases, {"teacher": video, "frames": [4], "rotary": True}]):
        summary = runs.train(kind, tmp_path / str(number), **changes, lr=0.01)
        assert summary["final_loss"] < summary["first_loss"]
    with pytest.raises(UserError, match=r"takes video.*--frames"):
        runs.job(kind, teacher=video)
    with pytest.raises(UserError, match="needs a teacher"):
        runs.job(kind, teacher=None)
