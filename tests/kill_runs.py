"""Kill runs at random moments, resume them, and check that each ends bit for bit as its unbroken run.

    python -m tests.kill_runs --trials 50

A trial is one run of some method and sampler. It gets SIGKILL once or twice: at a random time from its start, or just
when a checkpoint is being written. It is then finished with the same command.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from maskwork.cli import main
from maskwork.files import PARTIAL_SUFFIX
from tests import runs

# Jobs are forked from a process that has imported torch and done nothing else, which saves seconds at each start.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.kill_runs", "maskwork.jobs.train.training", "torch._dynamo", "timm"])
STEPS = 12


def run_job(words, log):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # for its workers, or it would start a server of its own
    with open(log, "a", buffering=1) as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        sys.exit(main(words))


def start(kind, run, **changes):
    words = runs.command(kind, run, **{"max_steps": STEPS, "checkpoint_steps": 2, "resume": True, **changes})
    process = PROCESSES.Process(target=run_job, args=(words, f"{run}.log"))
    process.start()
    return process


def finish(process, run):
    process.join(120)
    assert process.exitcode == 0, Path(f"{run}.log").read_text()


def is_writing(run):
    return any((run / "checkpoints").glob(f".*{PARTIAL_SUFFIX}"))


def kill_and_resume(trials, seed, folder, kinds=tuple(runs.KINDS), **settings):
    """Returns how many kills met a live job, and how many of them left a half-written checkpoint."""
    generator, seconds, kills, torn = random.Random(seed), {}, 0, 0
    for trial in range(trials):
        kind, run = kinds[trial % len(kinds)], folder / f"trial-{trial}"
        if kind not in seconds:
            process = start(kind, folder / kind, **settings)
            started = time.monotonic()
            finish(process, folder / kind)
            seconds[kind] = time.monotonic() - started
        for _ in range(generator.randint(1, 2)):
            process = start(kind, run, num_workers=generator.choice([0, 0, 1]), **settings)
            time.sleep(generator.uniform(0, 0.8 * seconds[kind]))
            if generator.random() < 0.5:
                while process.is_alive() and not is_writing(run):
                    time.sleep(0.0002)
            process.kill()
            process.join()
            kills += process.exitcode == -signal.SIGKILL
            torn += is_writing(run)
        finish(start(kind, run, **settings), run)
        runs.assert_identical(run, folder / kind)
        assert not is_writing(run)
    return kills, torn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kills, torn = kill_and_resume(arguments.trials, arguments.seed, Path(scratch))
    print(f"{arguments.trials} runs ended identical, after {kills} kills; {torn} left a half-written checkpoint.")
