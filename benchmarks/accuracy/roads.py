"""Accuracy against time, from nothing and from a teacher, with AdamW and with Muon.

    python benchmarks/accuracy/roads.py flowers runs/roads --jobs 2

Writes the runs, `table.md` and `roads.png` to the second folder. Run it again to go on after a stop.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import multiprocessing
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

import maskwork
from maskwork.jobs.prepare.prepare_job import load_job

QUIET = {"device": "cpu", "num_workers": 0, "eval_every": 0, "print_freq": 1000}
PROBES = ("knn_top1", "linear_top1", "attentive_top1")
MUON = {"optimizer": "muon", "lr": 4e-3}
ADAMW = {"optimizer": "adamw"}


class Road(NamedTuple):
    recipe: str
    epochs: int
    changes: dict[str, Any]
    start: str | None = None  # the road whose weights are fine-tuned

    @property
    def optimiser(self) -> str:
        usual = "adamw" if self.recipe == "mae_tiny" else "muon"
        return {"adamw": "AdamW", "muon": "Muon"}[self.changes.get("optimizer", usual)]


ROADS = {
    "untrained": Road("mae_tiny", 0, {}),
    "mae": Road("mae_tiny", 24, {}),
    "mae-muon": Road("mae_tiny", 24, MUON),
    "mae-long": Road("mae_tiny", 70, {}),
    "distill-shortest": Road("distill_tiny", 2, {"warmup_epochs": 0.5}),
    "distill-short-adamw": Road("distill_tiny", 6, ADAMW),
    "distill-short": Road("distill_tiny", 6, {}),
    "distill": Road("distill_tiny", 50, {}),
    "scratch": Road("finetune_tiny", 18, {}),
    "mae-tuned-adamw": Road("finetune_tiny", 18, ADAMW, "mae"),
    "mae-tuned": Road("finetune_tiny", 18, {}, "mae"),
}


def settings_of(road: Road, options: argparse.Namespace) -> dict[str, Any]:
    length = {"epochs": road.epochs} if road.epochs else {"max_steps": 0}
    if road.epochs and options.steps:
        length = {"max_steps": options.steps}
    return {**QUIET, **length, **road.changes, "data_path": options.data, "cache_dir": options.output / "cache"}


def store_teacher(recipe: str, number: int, options: argparse.Namespace) -> dict[str, Any]:
    """The teacher's features for one set of crops, which all runs of the recipe then share."""
    feed = load_job(None, recipe, settings_of(Road(recipe, 1, {}), options)).feed
    started = time.process_time()
    feed.make_set(number, bool)
    return {"seconds": time.process_time() - started}


def sets_used(road: Road, options: argparse.Namespace) -> int:
    if "distill" not in road.recipe or not road.epochs:
        return 0
    feed = load_job(None, road.recipe, settings_of(road, options)).feed
    return feed.collate.sets_in(feed.step(feed.steps - 1).epoch)


def train(name: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    road, output = options.roads[name], options.output / f"{name}-{seed}"
    shutil.rmtree(output, ignore_errors=True)  # half a run has no whole time
    settings = {**settings_of(road, options), "seed": seed, "output": output}
    if road.start:
        settings["finetune"] = options.output / f"{road.start}-{seed}"
    started = time.process_time()
    summary = (maskwork.finetune if road.recipe == "finetune_tiny" else maskwork.pretrain)(road.recipe, **settings)
    seconds = time.process_time() - started
    if "top1" in summary:
        return {"seconds": seconds, "top1": summary["top1"]}
    probed = maskwork.probe(output, options.data, pool=options.pool, device="cpu", num_workers=0)
    return {"seconds": seconds, "top1": probed["linear_top1"], **{probe: probed.get(probe) for probe in PROBES}}


def measured(name: str, number: int, options: argparse.Namespace) -> dict[str, Any]:
    """Processor time on one thread, with loading: of a road and a seed, or of a recipe's teacher and a set of crops."""
    record = options.output / f"{name}-{number}.json"
    if not record.exists():
        torch.set_num_threads(1)
        with contextlib.redirect_stdout(sys.stderr):
            found = (train if name in options.roads else store_teacher)(name, number, options)
        record.write_text(json.dumps(found))
    return json.loads(record.read_text())


def measure_all(options: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    """Each road's result for each seed. Its time includes its teacher's, and its pre-training's."""
    roads = options.roads
    sets = {name: [(road.recipe, n) for n in range(sets_used(road, options))] for name, road in roads.items()}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in roads}
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        passes = sorted({one for own in sets.values() for one in own}, key=lambda one: one[::-1])
        teacher = dict(zip(passes, pool.starmap(measured, [(*one, options) for one in passes], 1)))
        for second in (False, True):
            names = [name for name, road in roads.items() if bool(road.start) == second]
            runs = [(name, seed, options) for name in names for seed in options.seeds]
            for (name, _, _), result in zip(runs, pool.starmap(measured, runs, 1)):
                before = [results[roads[name].start][len(results[name])]] if second else map(teacher.get, sets[name])
                results[name].append({**result, "seconds": sum(part["seconds"] for part in [result, *before])})
    return results


def mean(results: list[dict[str, Any]], figure: str) -> float:
    return statistics.mean(result[figure] for result in results)


def title(road: Road) -> str:
    origin = f" from {ROADS[road.start].recipe}" if road.start else " from scratch" if "finetune" in road.recipe else ""
    return road.recipe + origin


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    lines = ["| Recipe | Epochs | Optimiser | Minutes | Top-1 | kNN | Attentive |", "|---" * 7 + "|"]
    for name, road in ROADS.items():
        own = results[name]
        seeds = ", ".join(f"{100 * result['top1']:.1f}" for result in own)
        others = [f"{100 * mean(own, probe):.1f}" if probe in own[0] else "" for probe in PROBES[::2]]
        run = [title(road), road.epochs, road.optimiser, f"{mean(own, 'seconds') / 60:.1f}"]
        cells = [*(run if road.epochs else ["untrained", "", "", ""]), f"**{100 * mean(own, 'top1'):.1f}** ({seeds})"]
        lines.append("| " + " | ".join(map(str, cells + others)) + " |")
    return "\n".join(lines)


def plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    lines: dict[tuple[str, str], list[list[dict[str, Any]]]] = {}
    for name, road in ROADS.items():
        if road.epochs:
            lines.setdefault((title(road), road.optimiser), []).append(results[name])
    titles = list(dict.fromkeys(name for name, _ in lines))
    figure = Figure((8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(100 * mean(results["untrained"], "top1"), color="grey", linestyle=":", label="untrained")
    for (name, optimiser), points in lines.items():
        minutes, top1 = [mean(own, "seconds") / 60 for own in points], [100 * mean(own, "top1") for own in points]
        style = {"color": f"C{titles.index(name)}", "markerfacecolor": None if optimiser == "Muon" else "white"}
        form = ("s" if "finetune" in name else "o") + ("" if len(points) == 1 else "-" if optimiser == "Muon" else "--")
        axes.plot(minutes, top1, form, markersize=8, label=f"{name}, {optimiser}", **style)
        for x, own in zip(minutes, points):
            axes.plot([x] * len(own), [100 * result["top1"] for result in own], "_", color=style["color"], alpha=0.6)
    axes.set(xlabel="Minutes on one core, with the teacher's and any pre-training's", ylabel="Top-1, %")
    axes.set_xlim(0, math.ceil(axes.get_xlim()[1]))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="class folders in train and validation")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="cut every run to this, to try the script")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one thread each")
    return parser


def main() -> None:
    options = parser_for(__doc__).parse_args(namespace=argparse.Namespace(roads=ROADS, pool="attentive"))
    options.output.mkdir(parents=True, exist_ok=True)
    results = measure_all(options)
    (options.output / "table.md").write_text(table(results) + "\n")
    plot(results, options.output / "roads.png")
    print(table(results))


if __name__ == "__main__":
    main()
