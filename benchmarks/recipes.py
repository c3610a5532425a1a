"""Whether each of mae_tiny_fast's changes earns its place: linear probes without it, after equally much time.

    python benchmarks/recipes.py flowers

Each variant takes as many steps as fit into the time of mae_tiny_fast, going by short runs that take turns.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from contestants import train_and_probe, train_for_seconds
from turns import spread

from maskwork.commands.job import load_job

RECIPE = "mae_tiny_fast"
UNDONE: dict[str, dict[str, Any]] = {
    "every hidden patch decoded": {"decode_ratio": 1},
    "the whole decoder": {"decoder_depth": 2},
    "full size throughout": {"sampler": "fixed"},
}
VARIANTS = {RECIPE: {}, **UNDONE, "all three": {key: value for one in UNDONE.values() for key, value in one.items()}}
TRIAL_STEPS, TRIALS = 45, 7


def relative_speeds(data: Path, scratch: Path, steps: int) -> dict[str, float]:
    def seconds(name: str, trial: int) -> float:
        return train_for_seconds(RECIPE, data, scratch / f"{name} {trial}", max_steps=steps, **VARIANTS[name])

    trials = [{name: seconds(name, trial) for name in VARIANTS} for trial in range(1 + TRIALS)][1:]  # one warms up
    return {name: statistics.median(trial[RECIPE] / trial[name] for trial in trials) for name in VARIANTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="class folders in train and validation")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5, 6, 7])
    parser.add_argument("--steps", type=int, help="of the recipe itself, in place of its own length")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one thread each")
    options = parser.parse_args()
    steps = options.steps or load_job(None, RECIPE, {"data_path": options.data, "device": "cpu"}).feed.steps
    with tempfile.TemporaryDirectory() as scratch:
        speeds = relative_speeds(options.data, Path(scratch), min(steps, TRIAL_STEPS))
        lengths = {name: round(steps * speed) for name, speed in speeds.items()}
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            runs = {
                (name, seed): pool.submit(
                    train_and_probe,
                    RECIPE,
                    options.data,
                    Path(scratch, f"{name}-{seed}"),
                    seed=seed,
                    max_steps=lengths[name],
                    **VARIANTS[name],
                )
                for seed in options.seeds
                for name in VARIANTS
            }
    print("| Variant | Steps | Seconds | Linear probe: the mean, and each seed |\n|---|---|---|---|")
    for name in VARIANTS:
        seconds, probes = zip(*(runs[name, seed].result() for seed in options.seeds))
        each = ", ".join(f"{100 * probe:.1f}" for probe in probes)
        print(f"| {name} | {lengths[name]} | {spread(seconds, '.0f')} | {100 * statistics.mean(probes):.1f} ({each}) |")


if __name__ == "__main__":
    main()
