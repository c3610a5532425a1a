"""Whether each way to lighten a step earns its place: linear probes of mae_tiny's variants after equal times.

    python benchmarks/recipes.py flowers

The numbers of steps fill about a minute of one core each. The table shows what they took.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import statistics
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from contestants import train_and_probe

VARIANTS: dict[str, tuple[int, dict[str, Any]]] = {
    "Neither change": (620, {"decode_ratio": 1}),
    "A third of the hidden patches": (860, {}),
    "One decoder block": (780, {"decode_ratio": 1, "decoder_depth": 1}),
    "Both": (1040, {"decoder_depth": 1}),
    "Both, and rising from 48 px": (1170, {"decoder_depth": 1, "sampler": "rising", "rising_scales": [0.75]}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="class folders in train and validation")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(3, 13)))
    parser.add_argument("--length", type=float, default=1, help="a factor on every number of steps")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one thread each")
    options = parser.parse_args()
    steps = {name: math.ceil(options.length * count) for name, (count, _) in VARIANTS.items()}
    runs: dict[str, list[Future]] = {name: [] for name in VARIANTS}
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.jobs, spawn) as pool:
        for seed in options.seeds:
            for name, (_, changes) in VARIANTS.items():
                run = ("mae_tiny", options.data, Path(scratch, f"{name}-{seed}"))
                settings = {"seed": seed, "max_steps": steps[name], "warmup_epochs": 3.75, **changes}
                runs[name].append(pool.submit(train_and_probe, *run, **settings))
    print("| Variant | Steps | Seconds | Linear probe | Standard error |\n|---|---|---|---|---|")
    for name, futures in runs.items():
        seconds, probes = zip(*(future.result() for future in futures))
        error = f"{100 * statistics.stdev(probes) / len(probes) ** 0.5:.1f}" if len(probes) > 1 else ""
        means = f"{statistics.mean(seconds):.0f} | {100 * statistics.mean(probes):.1f}"
        print(f"| {name} | {steps[name]:,} | {means} | {error} |")


if __name__ == "__main__":
    main()
