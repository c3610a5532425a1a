"""Data that a tiny random encoder can tell apart."""

import csv

import numpy as np
from PIL import Image

import maskwork
from tests import runs
from tests.datasets.sources.cases import write

COLOURS = {"red": (190, 70, 70), "green": (70, 190, 70), "blue": (70, 70, 190)}


def picture(path, colour, seed, spread=45):
    coarse = (np.array(colour) + np.random.default_rng(seed).normal(0, spread, (4, 5, 3))).clip(0, 255)
    Image.fromarray(coarse.astype(np.uint8)).resize((64, 48), Image.BICUBIC).save(path)


def coloured(root, train=60, test=15):
    """Rows of path, label and split."""
    rows = []
    for n in range(train + test):
        label = list(COLOURS)[n % 3]
        picture(root / f"{n}.png", COLOURS[label], n)
        rows.append([f"{n}.png", label, "train" if n < train else "test"])
    return rows


def as_list(path, rows, header="path,label,split"):
    return write(path, [header, *(",".join(map(str, row)) for row in rows)])


def fit(data, output, model=runs.TEACHER, **settings):
    return maskwork.fit(model, data, output=output, **{"device": "cpu", "num_workers": 0, **settings})


def review(run):
    with open(run / "review.csv", newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
