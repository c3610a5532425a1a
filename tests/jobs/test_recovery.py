"""Runs that are disturbed: by other jobs, changes, damage, full disks, non-finite losses and bad files."""

import json
import math
import multiprocessing
import resource
import shutil
import signal

import filelock
import pytest
import torch

from maskwork import RunFailed, UserError
from maskwork.core.methods.mae import MAE
from maskwork.core.run.run_folder import LOCK
from maskwork.files import locked
from maskwork.jobs.train import training
from tests import runs

LAST = "checkpoints/step-00000006.safetensors"


@pytest.fixture
def run(plain_run, tmp_path):
    return shutil.copytree(plain_run("mae"), tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_existing_run_is_never_overwritten(run):
    before = contents(run)
    with pytest.raises(UserError, match="already holds a run"):
        runs.train("mae", run)
    with pytest.raises(UserError, match="would overwrite"):
        runs.train("mae", run, resume=run / "checkpoints/step-00000003.safetensors")
    assert contents(run) == before
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="finished model"):
        runs.train("mae", run, resume=True)


def test_someones_own_config_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 1")
    with pytest.raises(UserError, match="would be overwritten"):
        runs.train("mae", tmp_path, resume=True)


def test_two_jobs_cannot_share_a_folder(run):
    with locked(run / LOCK, run):
        with pytest.raises(UserError, match="Another job"):
            runs.train("mae", run, resume=True)
        other = runs.start(["-m", "maskwork", *runs.command("mae", run, resume=True)])
        assert "Another job" in other.communicate()[0] and other.returncode == 2
    assert runs.train("mae", run, resume=True)["steps"] == 6


def test_a_file_system_without_locks_gets_a_warning(run, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise NotImplementedError

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert runs.train("mae", run, resume=True)["steps"] == 6 and "cannot lock" in caplog.text


def test_resume_starts_a_run_that_is_not_there_and_continues_from_a_named_checkpoint(run, tmp_path):
    runs.train("mae", tmp_path / "new", resume=True)
    runs.assert_identical(tmp_path / "new", run)
    runs.train("mae", tmp_path / "fork", resume=run / "checkpoints/step-00000003.safetensors")
    assert runs.losses(tmp_path / "fork") == runs.losses(run)[3:]


def test_resume_never_quietly_starts_afresh(run, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/checkpoint.pth").touch()
    for output, resume in ((tmp_path / "theirs", True), (tmp_path / "new", tmp_path / "theirs")):
        with pytest.raises(UserError, match="--init_from"):
            runs.train("mae", output, resume=resume)
    runs.train("mae", tmp_path / "new", resume=run / "checkpoints", max_steps=7)
    assert len(runs.losses(tmp_path / "new")) == 1 and (tmp_path / "new" / LAST).exists()


def test_a_checkpoint_that_appears_during_start_up_is_kept(run, monkeypatch):
    late, prepare = (run / LAST).rename(run / "late"), training.prepare_job
    monkeypatch.setattr(
        training, "prepare_job", lambda *given, **named: late.rename(run / LAST) and prepare(*given, **named)
    )
    with pytest.raises(UserError, match="Another job saved"):
        runs.train("mae", run, resume=True)
    assert (run / LAST).exists()


def test_a_failure_leaves_no_worker_and_no_stale_model(run, monkeypatch):
    def fail(loss):
        raise RuntimeError("CUDA out of memory.")

    spoil(monkeypatch, {2}, fail)
    before = set(multiprocessing.active_children())
    with pytest.raises(RunFailed, match="--batch_size 4 --gradient_accumulation_count 2 fits") as caught:
        runs.train("mae", run, resume=True, max_steps=9, num_workers=1)
    assert caught.traceback and set(multiprocessing.active_children()) <= before
    assert [path.name for path in run.glob("*.safetensors")] == ["earlier-model.safetensors"]


def test_the_advice_to_resume_works_for_a_run_that_named_no_output(tmp_path, monkeypatch, cli):
    def fail(loss):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    monkeypatch.chdir(tmp_path)
    words = ["pretrain", *runs.flags(runs.settings_of("mae", checkpoint_steps=1, max_steps=3))]
    with monkeypatch.context() as patch:
        spoil(patch, {2}, fail)
        status, _, error = cli(*words)
    assert status == 1 and cli(*words, *error.rpartition("same command with ")[2].rstrip(".\n").split())[0] == 0
    (run,) = (tmp_path / "runs").iterdir()
    assert len(runs.losses(run)) == 3


def test_resume_needs_no_other_flags_and_may_lengthen_the_run(run, cli):
    before = runs.losses(run)
    status, _, error = cli("pretrain", "--output", run, "--resume", "--epochs", 3, "--batch_size", 2)
    assert status == 0 and "span the new length" in error and "batch_size was 8 and is now 2" in error
    assert runs.losses(run)[:6] == before and len(runs.losses(run)) == 12
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        f"step-{n:08}.safetensors" for n in (9, 12)
    ]


def test_resume_does_not_need_the_starting_weights_again(run, tmp_path):
    for output in ("whole", "broken"):
        runs.train("classifier", tmp_path / output, finetune=run, checkpoint_steps=3)
    shutil.rmtree(run)
    (tmp_path / "broken" / LAST).unlink()
    runs.train("classifier", tmp_path / "broken", finetune=run, resume=True)
    runs.assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 3}, "seed was 0 and is now 3"),
        ({"global_batch_size": 4}, "global_batch_size was 8"),
        ({"max_steps": 2}, "past the 2"),
    ],
)
def test_changes_that_alter_the_result_are_refused(changes, message, run):
    before = contents(run)
    with pytest.raises(UserError, match=message):
        runs.train("mae", run, resume=True, **changes)
    assert contents(run) == before


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    data = runs.make_pictures(tmp_path / "data", 10)
    runs.train("mae", tmp_path / "run", data_path=data)
    data = data.rename(tmp_path / "moved")
    assert runs.train("mae", tmp_path / "run", data_path=data, resume=True, max_steps=7)["steps"] == 7
    (data / "3.jpg").unlink()
    with pytest.raises(UserError, match="had 10 samples and now has 9"):
        runs.train("mae", tmp_path / "run", data_path=data, resume=True, max_steps=8)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, plain_run, caplog):
    data = bytearray((run / LAST).read_bytes())
    data[-100] ^= 1
    (run / LAST).write_bytes(data)
    with open(run / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 7, "lo')
    runs.train("mae", run, resume=True)
    assert "Falling back" in caplog.text
    runs.assert_identical(run, plain_run("mae"))
    for path in (run / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(UserError, match="Every checkpoint"):
        runs.train("mae", run, resume=True)


def test_a_full_disk_keeps_the_last_good_checkpoint(run):
    before, limits = contents(run / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit fails as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run / LAST).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(RunFailed, match="free some space"):
            runs.train("mae", run, resume=True, max_steps=8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run / "checkpoints") == before
    assert runs.train("mae", run, resume=True, max_steps=8)["steps"] == 8


def spoil(monkeypatch, calls, how):
    forward, count = MAE.forward, iter(range(1, 1000))
    monkeypatch.setattr(
        MAE, "forward", lambda self, batch: (how if next(count) in calls else torch.clone)(forward(self, batch))
    )


@pytest.mark.parametrize(
    "how", [lambda loss: loss * math.nan, lambda loss: loss + math.inf, lambda loss: (loss * 0).sqrt()]
)
def test_a_non_finite_step_is_reported_and_skipped(how, tmp_path, monkeypatch, caplog):
    spoil(monkeypatch, {4}, how)
    summary = runs.train("mae", tmp_path, checkpoint_steps=1, keep_checkpoints=9)
    assert summary["skipped_steps"] == [4] and "Step 4 had a non-finite" in caplog.text
    assert [loss is None for loss in runs.losses(tmp_path)] == [step == 4 for step in range(1, 7)]
    before, after = (
        runs.safetensors.torch.load_file(tmp_path / f"checkpoints/step-{n:08}.safetensors") for n in (3, 4)
    )
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_a_run_that_stays_non_finite_stops_with_advice(tmp_path, monkeypatch):
    spoil(monkeypatch, range(2, 99), lambda loss: loss * math.nan)
    with pytest.raises(RunFailed, match="Lower --lr"):
        runs.train("mae", tmp_path, print_freq=10)
    assert not (tmp_path / "model.safetensors").exists()


def test_bad_files_are_named_once_counted_and_replaced_alike(tmp_path, cli):
    data = runs.make_classes(tmp_path / "data", train=16)
    (data / "train/red/1.jpg").write_bytes((data / "train/red/1.jpg").read_bytes()[:700])
    (data / "train/blue/2.jpg").write_bytes(b"")
    (data / "validation/red/0.jpg").write_text("not an image")
    for workers in (0, 2):
        words = runs.command(
            "classifier", tmp_path / str(workers), data_path=data, num_workers=workers, max_steps=12, eval_every=6
        )
        status, out, error = cli(*words)
        assert status == 0 and "Unreadable files: 3." in out and "on 10 samples" in out
        assert [error.count(name) for name in ("train/red/1.jpg", "train/blue/2.jpg", "validation/red/0.jpg")] == [
            1,
            1,
            1,
        ]
    runs.assert_identical(tmp_path / "0", tmp_path / "2")
    assert json.loads(cli("evaluate", tmp_path / "0", "--data_path", data, "--json")[1])["count"] == 10


def test_checks_of_the_features_do_not_name_a_bad_file_again(tmp_path, cli):
    data = runs.make_pictures(tmp_path / "data", 16)
    (data / "0.jpg").write_bytes(b"")
    assert cli(*runs.command("mae", tmp_path / "run", data_path=data, eval_every=3))[2].count("/0.jpg") == 1


def test_a_file_that_vanishes_during_the_run_is_replaced(tmp_path, monkeypatch):
    data = runs.make_pictures(tmp_path / "data", 8)
    spoil(monkeypatch, {2}, lambda loss: (data / "5.jpg").unlink() or loss)
    assert runs.train("mae", tmp_path / "run", data_path=data)["bad_files"] == [str(data / "5.jpg")]


@pytest.mark.parametrize(("bad", "share"), [(3, 0.1), (16, 1.0)])
def test_too_many_bad_files_stop_the_run(bad, share, tmp_path):
    data = runs.make_pictures(tmp_path / "data", 16)
    for number in range(bad):
        (data / f"{number}.jpg").write_bytes(b"x")
    with pytest.raises(UserError, match=r"files can(not)? be read"):
        runs.train("mae", tmp_path / "run", data_path=data, max_bad_share=share)
