"""How start-up time, memory and read throughput change with the number of files. Needs Linux.

    python benchmarks/scale.py --files 1300000 --folders 1000

Builds class folders of hard links with a tenth of that many files and with all of them, and measures each in fresh
processes. The links share their content, so this measures the index and the decoder, and not the disk.
"""

from __future__ import annotations

import argparse
import io
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable

import numpy as np
from PIL import Image

from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.splitting.division import divide

LINKS_PER_FILE = 10_000  # file systems limit this
ROUNDS = 100


def build(root: Path, files: int, folders: int) -> None:
    """Files named like ImageNet's, and of its usual size."""
    coarse = np.random.default_rng(0).integers(0, 256, (94, 125, 3), np.uint8)
    photo = io.BytesIO()
    Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC).save(photo, "JPEG", quality=90)
    for folder in range(folders):
        name = f"n{folder:08d}"
        (root / name).mkdir(parents=True)
        paths = [f"{root}/{name}/{name}_{i}.JPEG" for i in range(folder, files, folders)]
        for i, path in enumerate(paths):
            if i % LINKS_PER_FILE:
                os.link(paths[i - i % LINKS_PER_FILE], path)
            else:
                Path(path).write_bytes(photo.getvalue())


def private_megabytes() -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) * 1024 / 1e6


def start(root: Path, cache: Path) -> tuple[float, float]:
    """Seconds to open the data, and the megabytes that stay in use."""
    memory, clock = private_megabytes(), time.perf_counter()
    splits = divide(root, Reading(cache_dir=cache)).splits()
    seconds, memory = time.perf_counter() - clock, private_megabytes() - memory
    del splits
    return seconds, memory


def worker_growth(root: Path, cache: Path) -> float:
    """Megabytes that a forked worker comes to own by looking up every sample's path and label."""
    source = divide(root, Reading(cache_dir=cache)).splits().train
    order = np.random.default_rng(0).permutation(len(source))
    context = multiprocessing.get_context("fork")
    growth = context.Value("d")

    def epoch() -> None:
        before = private_megabytes()
        for index in order:
            source.name(index), source.targets.numbers[index]
        growth.value = private_megabytes() - before

    worker = context.Process(target=epoch)
    worker.start()
    worker.join()
    if worker.exitcode:
        raise RuntimeError("the worker failed")
    return growth.value


def read_rates(roots: list[Path], cache: Path, reads: int) -> list[float]:
    """Crops per second of processor time, taking turns so that drift affects every size alike."""
    sources = [divide(root, Reading(cache_dir=cache)).splits().train for root in roots]
    rng = np.random.default_rng(0)

    def rate(source: Source) -> float:
        clock = time.process_time()
        for index in rng.integers(len(source), size=reads):
            source.open(index).crop(Box(40, 100, 300, 300), (224, 224))
        return reads / (time.process_time() - clock)

    rounds = [[rate(source) for source in sources] for _ in range(1 + ROUNDS)][1:]  # the first warms up
    return [statistics.harmonic_mean(rates) for rates in zip(*rounds)]


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(root: Path, cache: Path) -> dict[str, float]:
    first_seconds, _ = in_fresh_process(start, root, cache)
    seconds, megabytes = zip(*(in_fresh_process(start, root, cache) for _ in range(3)))
    return {
        "first_start_s": first_seconds,
        "cached_start_s": statistics.median(seconds),
        "memory_mb": statistics.median(megabytes),
        "worker_growth_mb": in_fresh_process(worker_growth, root, cache),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=1_300_000, help="files in the larger data set")
    parser.add_argument("--folders", type=int, default=1000, help="class folders in both")
    parser.add_argument("--reads", type=int, default=30, help="crops per timed round")
    parser.add_argument("--scratch", help="where to build the data; by default the temporary folder")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        cache = Path(scratch, "cache")
        roots = {files: Path(scratch, str(files)) for files in (args.files // 10, args.files)}
        for files, root in roots.items():
            build(root, files, args.folders)
        rates = in_fresh_process(read_rates, list(roots.values()), Path(scratch, "other cache"), args.reads)
        for (files, root), rate in zip(roots.items(), rates):
            figures = {"files": files, **measure(root, cache), "crops_per_s": rate}
            print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
