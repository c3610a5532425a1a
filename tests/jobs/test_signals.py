"""Real processes, really stopped."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests import kill_runs, runs

pytestmark = pytest.mark.slow
ENDLESS = {"max_steps": 10**6, "checkpoint_steps": 10**6}


def wait_for_a_step(run):
    deadline = time.monotonic() + 120
    while not (run / "metrics.jsonl").exists() or not (run / "metrics.jsonl").stat().st_size:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_saved_where_it_stopped(run):
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "interrupted" and summary["steps"] == len(runs.losses(run))
    assert (run / f"checkpoints/step-{summary['steps']:08}.safetensors").exists()


def test_kill_and_resume(tmp_path):
    kills, _ = kill_runs.kill_and_resume(trials=7, seed=0, folder=tmp_path)
    assert kills > 0


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_job_saves_and_exits(kind, tmp_path):
    run = tmp_path / "run"
    process = kill_runs.start("mae", run, num_workers=2, **ENDLESS)
    wait_for_a_step(run)
    os.killpg(process.pid, kind)
    process.join(60)
    assert process.exitcode == 128 + kind
    assert_saved_where_it_stopped(run)
    assert "--resume" in (tmp_path / "run.log").read_text()


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the worker through /proc")
def test_a_dead_worker_ends_the_run_with_a_message(tmp_path):
    process = kill_runs.start("mae", tmp_path / "run", num_workers=1, **ENDLESS)
    wait_for_a_step(tmp_path / "run")
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"PPid:\t{process.pid}\n" in status.read_text():
                os.kill(int(status.parent.name), signal.SIGKILL)
    process.join(60)
    assert process.exitcode == 1 and "A loader worker died" in (tmp_path / "run.log").read_text()


def test_workers_end_with_a_killed_trainer_even_under_a_fork_server(tmp_path):
    script = (
        "import multiprocessing as m, sys, maskwork.cli as c; m.set_start_method('forkserver'); c.main(sys.argv[1:])"
    )
    process = runs.start(["-c", script, *runs.command("mae", tmp_path, num_workers=1, **ENDLESS)])
    wait_for_a_step(tmp_path)
    process.kill()
    process.communicate(timeout=30)  # which returns only when every process has let go of the output
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGKILL])
def test_one_of_two_ranks_is_stopped(kind, tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(runs.free_port())}
    words = ["-m", "maskwork", *runs.command("mae", tmp_path, **ENDLESS)]
    first, second = (runs.start(words, env={**shared, "RANK": rank}) for rank in "01")
    try:
        wait_for_a_step(tmp_path)
        second.send_signal(kind)
        output = first.communicate(timeout=60)[0]
        second.communicate(timeout=60)
    finally:
        first.kill(), second.kill()
    if kind == signal.SIGTERM:
        assert first.returncode == second.returncode == 143
        assert_saved_where_it_stopped(tmp_path)
    else:
        assert first.returncode == 1 and "Another process of this run died" in output
