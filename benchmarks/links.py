"""How the time and memory of finding links grow with the number of samples. Needs Linux.

    python benchmarks/links.py --samples 10000 100000

The images are made, and so are the features. A hundredth of each are planted copies, which must be found.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.find import linked
from maskwork.datasets.sources.links.neighbours import close_pairs, clusters, nearest
from maskwork.datasets.sources.reading.read_catalog import read_catalog


def build(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for name in "ab":
        (root / name).mkdir(parents=True)
    for number in range(count - count // 100):
        image = Image.fromarray(generator.integers(0, 256, (6, 6, 3), np.uint8)).resize((64, 64))
        for quality in (90, 70)[: 1 + (number < count // 100)]:
            image.save(root / "ab"[number % 2] / f"{generator.integers(2**62)}.jpg", quality=quality)


def measure(count: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        build(data := Path(scratch) / "data", count)
        catalog = read_catalog(str(data), how := Reading(cache_dir=Path(scratch) / "cache"), True)
        started = time.process_time()
        links = linked(catalog, how).links
        from_files = time.process_time() - started
    assert links
    features, planted = np.random.default_rng(0).standard_normal((count, 256), np.float32), count // 100
    features[-planted:] = features[:planted] + 0.1 * features[-planted:]
    started = time.process_time()
    pairs = close_pairs(*nearest(features), 0.75)
    clusters(features, np.arange(count), 6)
    from_features, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{count:,} samples, {planted:,} copies: files {from_files:.1f} s ({links.copies.shape[1]:,} found), "
        f"features {from_features:.1f} s ({pairs.shape[1]:,} found), {peak:.2f} GiB at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[10_000, 100_000])
    for count in parser.parse_args().samples:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, count).result(), flush=True)


if __name__ == "__main__":
    main()
