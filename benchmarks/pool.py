"""The time and memory of `select` on a large pool whose features are stored. Needs Linux, and 36 KB of disk a sample.

    python benchmarks/pool.py --samples 100000 --count 300

The images are made, and so are their features, which lie around 100 centres.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Iterator
from unittest import mock

import torch
from links import build

import maskwork
from maskwork.jobs.use.features import Features
from maskwork.jobs.use.inference import OutputChunk


def made_outputs(features: Features, *_: Any) -> Iterator[OutputChunk]:
    centres = torch.randn(100, features.width, generator=torch.Generator().manual_seed(0))
    for indices in torch.from_numpy(features._missing).split(256):
        values = centres[indices % len(centres)] + torch.randn(len(indices), features.width)
        yield OutputChunk(indices, torch.ones(len(indices), dtype=torch.bool), values[:, None])


def select(root: Path, options: argparse.Namespace) -> dict[str, Any]:
    return maskwork.select(options.model, root / "pool", options.count, root / "next.csv", cache_dir=root / "cache")


def store(root: Path, options: argparse.Namespace) -> str:
    """Runs `select` as far as the features."""
    build(root / "pool", options.samples)
    stop = mock.patch("maskwork.jobs.select.run.related", side_effect=InterruptedError)
    with mock.patch.object(Features, "_compute", made_outputs), stop, contextlib.suppress(InterruptedError):
        select(root, options)
    return f"Linking the files and storing their features: {peak():.2f} GiB at the peak"


def measure(root: Path, options: argparse.Namespace) -> str:
    started, result = time.process_time(), select(root, options)
    return (
        f"Choosing {result['count']:,} of {result['candidates']:,}, with {result['computed']:,} encoded: "
        f"{time.process_time() - started:.0f} s, {peak():.2f} GiB at the peak"
    )


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--count", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for step in (store, measure):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(step, Path(scratch), options).result(), flush=True)


if __name__ == "__main__":
    main()
