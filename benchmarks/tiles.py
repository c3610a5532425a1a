"""Large tiled TIFFs: tiles per second beside tifffile's own reading by region, and the time and memory of commands.

The files are mosaics of the images in PHOTOS. tifffile needs the package zarr to read a region.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.datasets.tiles.source import Tiled
from maskwork.pixels import Profile

STORED_TILE, TILE, ROUNDS = 256, 224, 5


def write_mosaic(path: Path, photos: Path, side: int, compression: str | None) -> None:
    tiles = [
        np.asarray(Image.open(file).convert("RGB").resize((STORED_TILE,) * 2)) for file in sorted(photos.iterdir())
    ]
    path.parent.mkdir(exist_ok=True)
    every = itertools.islice(itertools.cycle(tiles), (-(-side // STORED_TILE)) ** 2)
    tifffile.imwrite(path, every, shape=(side, side, 3), dtype="u1", tile=(STORED_TILE,) * 2, compression=compression)


def write_slide(path: Path, side: int) -> None:
    """An Aperio file of three levels: noisy glass, and in the middle a square of tissue with a sixth of the side."""
    noise = np.random.default_rng(0).normal(0, 2, (STORED_TILE, STORED_TILE, 3))
    glass, tissue = (imagecodecs.jpeg_encode(np.uint8(noise + tint)) for tint in (238, (190, 110, 170)))
    options = {"tile": (STORED_TILE,) * 2, "compression": "jpeg", "description": "Aperio Image Library"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for length in (side, side // 4, side // 16):
            is_inside = abs(np.arange(0, length, STORED_TILE) + STORED_TILE / 2 - length / 2) < length / 12
            tiles = (tissue if row and column else glass for row in is_inside for column in is_inside)
            file.write(tiles, shape=(length, length, 3), dtype="u1", metadata=None, **options)


def loading(path: Path, side: int, count: int) -> str:
    """Both keep the file open, run in one thread, and take turns on the same places."""
    import zarr

    ours = Tiled(open_files([str(path)]), Profile())
    theirs = zarr.open(tifffile.imread(path, aszarr=True, maxworkers=1), mode="r")
    readers: list[Callable[[int, int], np.ndarray]] = [
        lambda top, left: ours.open(0).crop(Box(top, left, TILE, TILE), (TILE, TILE)),
        lambda top, left: theirs[top : top + TILE, left : left + TILE],
    ]
    assert np.array_equal(*(read(100, 200) for read in readers))
    seconds = [0.0, 0.0]
    for places in np.random.default_rng(0).integers(side - TILE, size=(ROUNDS, count // ROUNDS, 2)).tolist():
        for which, read in enumerate(readers):
            started = time.perf_counter()
            for place in places:
                read(*place)
            seconds[which] += time.perf_counter() - started
    return (
        f"{count / seconds[0]:.0f} tiles/s, and tifffile {count / seconds[1]:.0f}: {seconds[1] / seconds[0]:.1f} times"
    )


def measured(*words: Any) -> str:
    """Without loader workers, so that one process has all the memory."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "maskwork", *map(str, words), "--num_workers", "0"]
    with tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return f"{time.perf_counter() - started:.0f} s and {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", metavar="PHOTOS", type=Path)
    parser.add_argument("--sides", type=int, nargs="*", default=[5_000, 20_000])
    parser.add_argument("--slide", type=int, default=40_000, help="the side of a slide that is mostly glass")
    parser.add_argument("--reads", type=int, default=1000, help="0 leaves out the comparison with tifffile")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, small = Path(scratch), ["--tile", TILE, "--patch_size", 32, "--precision", "float32"]
        for compression in (None, "zlib", "jpeg") if options.reads else ():
            write_mosaic(root / "loaded.tif", options.photos, options.sides[-1], compression)
            print(f"{compression or 'uncompressed'}: {loading(root / 'loaded.tif', options.sides[-1], options.reads)}")
        masks = [
            "--target",
            "mask",
            "--generated_classes",
            2,
            "--generated_data",
            "--generated_length",
            2,
            "--max_steps",
            1,
        ]
        measured("finetune", *masks, *small, "--global_batch_size", 2, "--output", root / "segmenter")
        for side in options.sides:
            write_mosaic(path := root / str(side) / "mosaic.tif", options.photos, side, "jpeg")
            epoch = measured("pretrain", "--data_path", path.parent, "--epochs", 1, *small, "--output", f"{path}.run")
            mask = measured("predict", root / "segmenter", path, "--output", root / f"{side}.masks")
            print(f"{side:,} px a side: an epoch of pre-training {epoch}; predicting its mask {mask}", flush=True)
        write_slide(path := root / "slides/slide.svs", options.slide)
        mask = measured("predict", root / "segmenter", path, "--output", root / "slide.masks")
        print(f"A slide of {options.slide:,} px a side: predicting its mask {mask}")


if __name__ == "__main__":
    main()
