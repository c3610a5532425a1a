"""How often `unfamiliar` flags a list's own test images, and those of the other lists.

Each LIST is a CSV file with the columns path, label and split, whose splits are train and test.
"""

from __future__ import annotations

import argparse
import csv
import random
import tempfile
from pathlib import Path

import maskwork


def test_images(data: Path, most: int) -> list[Path]:
    with data.open(newline="") as file:
        paths = [data.parent / row["path"] for row in csv.DictReader(file) if row["split"] == "test"]
    return random.Random(0).sample(paths, min(most, len(paths)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", type=Path, nargs="+", metavar="LIST")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--input_size", type=int)
    parser.add_argument("--others", type=int, default=500, help="the most images of each other list")
    options = parser.parse_args()
    for data in options.lists:
        with tempfile.TemporaryDirectory() as run:
            maskwork.fit(options.model, data, output=run, input_size=options.input_size)
            found = {
                other.stem: maskwork.predict(run, test_images(other, 10**6 if other == data else options.others))
                for other in options.lists
            }
        shares = ", ".join(f"{name} {one['unfamiliar'] / one['count']:.1%}" for name, one in found.items())
        print(f"Fitted to {data.stem}, it flags: {shares}", flush=True)


if __name__ == "__main__":
    main()
