"""How the time and memory for opening a COCO file grow with it, beside pycocotools. Needs Linux.

Opening includes drawing and checking every mask, so pycocotools draws them too. Each is measured in a fresh process.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Callable

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.targets.masks.targets import Masks
from maskwork.jobs.prepare.settings import reading_of

SIDE, PER_IMAGE, POINTS, CLASSES = 256, 50, 20, 10


def make(folder: Path, count: int) -> Path:
    generator, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    images = [{"id": at, "file_name": f"{at}.jpg", "height": SIDE, "width": SIDE} for at in range(count // PER_IMAGE)]
    for at in range(len(images)):
        Image.new("RGB", (SIDE, SIDE)).save(folder / f"{at}.jpg")
    rings = generator.uniform(8, 20, (count, POINTS, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    polygons = (rings + generator.uniform(0, SIDE, (count, 1, 2))).round(2).reshape(count, 1, -1).tolist()
    objects = [
        {"id": at, "image_id": at // PER_IMAGE, "category_id": at % CLASSES + 1, "segmentation": polygon}
        for at, polygon in enumerate(polygons)
    ]
    categories = [{"id": at + 1, "name": f"class {at}"} for at in range(CLASSES)]
    record = {"images": images, "annotations": objects, "categories": categories}
    (file := folder / "a.json").write_text(json.dumps(record))
    return file


def ours(file: Path) -> None:
    how = reading_of(LayoutSettings(target="mask"), False)._replace(cache_dir=file.parent / "cache")
    assert isinstance(read_catalog(file, how).targets, Masks)


def pycocotools(file: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        data = COCO(file)
    for objects in data.imgToAnns.values():
        mask = np.zeros((SIDE, SIDE), np.uint8, order="F")
        for one in objects:
            mask[data.annToMask(one).view(bool)] = one["category_id"]


def measured(way: Callable[[Path], None], file: Path) -> str:
    reading_of(LayoutSettings(target="mask"), False)  # which imports torch
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.process_time()
    way(file)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return f"{way.__name__} {time.process_time() - started:.1f} s, {added:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--annotations", type=int, default=100_000, help="a quarter of them is measured too")
    most = parser.parse_args().annotations
    for count in (most // 4, most):
        with tempfile.TemporaryDirectory() as folder:
            context = multiprocessing.get_context("fork")
            with ProcessPoolExecutor(1, context) as pool:  # a child starts with its parent's peak of memory
                file = pool.submit(make, Path(folder), count).result()
            for way in (ours, pycocotools):
                with ProcessPoolExecutor(1, context) as pool:
                    print(f"{count:,} annotations: {pool.submit(measured, way, file).result()}", flush=True)


if __name__ == "__main__":
    main()
