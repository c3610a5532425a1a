"""Lay out the data that docs/results.md uses.

make_lists.py fashion IDX_FOLDER OUTPUT   Fashion-MNIST's four .gz files as pictures, with lists
make_lists.py tuning TRAIN_FOLDER F.csv   a fifth of a training folder held out, to choose recipes on
make_lists.py rare FLOWERS F.csv          the flowers, with a twentieth of the training roses
"""

from __future__ import annotations

import argparse
import csv
import gzip
from pathlib import Path
from typing import Iterable

import numpy as np
from PIL import Image

CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
LABELS_PER_CLASS = 100


def write_list(path: Path, train: Iterable[Path], validation: Iterable[Path]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for split, files in (("train", train), ("validation", validation)):
            writer.writerows([image.resolve(), image.parent.name, split] for image in files)


def unpack(idx_folder: Path, prefix: str, output: Path) -> list[Path]:
    def read(kind: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((idx_folder / f"{prefix}-{kind}-ubyte.gz").read_bytes())[header:], np.uint8
        )

    paths = [output / CLASSES[label] / f"{number:05}.png" for number, label in enumerate(read("labels-idx1", 8))]
    for path, pixels in zip(paths, read("images-idx3", 16).reshape(-1, 28, 28)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


def fashion(idx_folder: Path, output: Path) -> None:
    """The labelled images are the first 100 of each class. The tuning list validates on other training images."""
    train, test = (
        unpack(idx_folder, "train", output / "all/train"),
        unpack(idx_folder, "t10k", output / "all/validation"),
    )
    labelled = [path for name in CLASSES for path in [p for p in train if p.parent.name == name][:LABELS_PER_CLASS]]
    write_list(output / "1000.csv", labelled, test)
    write_list(output / "tuning.csv", labelled, train[-2000:])


def tuning(folder: Path, output: Path) -> None:
    files = sorted(folder.glob("*/*"))
    write_list(output, [path for number, path in enumerate(files) if number % 5], files[::5])


def rare(flowers: Path, output: Path) -> None:
    train = []
    for folder in sorted((flowers / "train").iterdir()):
        train += sorted(folder.iterdir())[:: 20 if folder.name == "roses" else 1]
    write_list(output, train, sorted(flowers.glob("validation/*/*")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    makers = {"fashion": fashion, "tuning": tuning, "rare": rare}
    parser.add_argument("what", choices=makers)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    makers[arguments.what](arguments.source, arguments.output)
