"""Labels that `select` chooses against random ones, and whether the score that `fit` prints for them holds.

    python benchmarks/accuracy/chosen_labels.py land.csv fashion.csv --input_size 112 --plot chosen.png

Each list has the columns path, label and split. Its training split is the pool, whose labels stand in for a person.
"""

from __future__ import annotations

import argparse
import csv
import tempfile
from pathlib import Path
from typing import Any, Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure

import maskwork

WAYS = ("random", "chosen")


def write_list(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def measure(listed: Path, scratch: Path, options: argparse.Namespace) -> np.ndarray:
    """`[ways, counts, seeds, 3]`: the score on the test split, the printed one, and whether its interval covers it."""
    with open(listed, newline="", encoding="utf-8-sig") as file:
        rows = [(str((listed.parent / row["path"]).resolve()), row) for row in csv.DictReader(file)]
    answers = {path: row["label"] for path, row in rows if row["split"] == "train"}
    tested = [(path, row["label"], "validation") for path, row in rows if row["split"] == "test"]
    pool = write_list(scratch / "pool.csv", ["path"], ([path] for path in answers))
    settings: dict[str, Any] = {"input_size": options.input_size, "precision": "float32", "num_workers": 0}

    def scores(way: str, count: int, seed: int) -> list[float]:
        if way == "chosen":
            paths = maskwork.select(options.model, pool, count, seed=seed, **settings)["paths"]
        else:
            paths = np.random.default_rng(seed).permutation(list(answers))[:count].tolist()
        train = [(path, answers[path], "train") for path in paths]
        known = {label for _, label, _ in train}  # a class that was never labelled has a recall of 0
        data = [*train, *(row for row in tested if row[1] in known)]
        data_path = write_list(scratch / "labels.csv", ["path", "label", "split"], data)
        run = maskwork.fit(options.model, data_path, output=scratch / f"{way}-{count}-{seed}", **settings)
        true = run["validation"]["balanced_accuracy"] * len(known) / len({label for _, label, _ in tested})
        return [true, run["score"], run["interval"][0] <= true <= run["interval"][1]]

    return 100 * np.array([[[scores(way, n, seed) for seed in options.seeds] for n in options.counts] for way in WAYS])


def plot(results: dict[str, np.ndarray], counts: list[int], path: Path) -> None:
    figure = Figure((4 * len(results), 3.4), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items()):
        for way, true, colour in zip(WAYS, found[..., 0], ("grey", "C0")):
            axes.plot(counts, true.mean(1), "o-", color=colour, label=way)
            axes.fill_between(counts, true.min(1), true.max(1), color=colour, alpha=0.15, linewidth=0)
        axes.set(title=name, xlabel="Labels", ylabel="Balanced accuracy, %", xticks=counts)
        axes.legend(loc="lower right", frameon=False, title="mean and range of the seeds")
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lists", type=Path, nargs="+")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--input_size", type=int)
    parser.add_argument("--counts", type=int, nargs="+", default=[50, 100, 300])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--plot", type=Path)
    options, results = parser.parse_args(), {}
    print("| Set | Labels | Random | Chosen | Printed for the chosen | Intervals that cover |\n" + "|---" * 6 + "|")
    for listed in options.lists:
        with tempfile.TemporaryDirectory() as scratch:
            results[listed.stem] = found = measure(listed, Path(scratch), options)
        for count, random, (true, printed, covered) in zip(options.counts, *found.mean(2)):
            cells = f"{random[0]:.1f} | {true:.1f} | {printed:.1f} | {covered:.0f}%"
            print(f"| {listed.stem} | {count} | {cells} |", flush=True)
    if options.plot:
        plot(results, options.counts, options.plot)


if __name__ == "__main__":
    main()
