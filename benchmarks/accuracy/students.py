"""When a student is worth having: accuracy against the time to train it, and against its time for one picture.

    python benchmarks/accuracy/students.py flowers runs/students --jobs 2

Writes the runs, `table.md` and `students.png` to the second folder. Run it again to go on after a stop.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from roads import Road, mean, measure_all, parser_for

import maskwork
from maskwork.core.backends.allocator import keep_freed_memory
from maskwork.core.backends.pytorch.frozen.model import FrozenModel
from maskwork.core.weights.model_file import write_model_file
from maskwork.jobs import models
from maskwork.jobs.fit.encoder import for_input

TEACHER = "facebook/dinov2-small"
ROADS = {
    "slim": Road("distill_slim", 18, {}),
    "slim-short": Road("distill_slim", 4, {}),
    "slice": Road("distill_slim", 0, {}),
    "tiny": Road("distill_tiny", 50, {}),
    "tiny-short": Road("distill_tiny", 6, {}),
}


class Point(NamedTuple):
    kind: str
    label: str
    minutes: float
    milliseconds: float
    top1: list[float]  # in percent, for each seed


def milliseconds(model: Path) -> float:
    """For one picture of a batch, on one thread and in float32, without loading."""
    encoder = models.build(models.encoder_of(models.open_model(model))).encoder
    pixels = torch.randint(256, (16, 3, *encoder.architecture.input_size), dtype=torch.uint8)
    frozen, threads, seconds = FrozenModel(encoder, encoder, "float32"), torch.get_num_threads(), []
    torch.set_num_threads(1)
    for _ in range(4):
        started = time.process_time()
        frozen(pixels)
        seconds.append(time.process_time() - started)
    torch.set_num_threads(threads)
    return 1000 * statistics.median(seconds[1:]) / len(pixels)


def teacher_at(side: int, options: argparse.Namespace) -> Point:
    path, record = (options.output / f"teacher-{side}.{suffix}" for suffix in ("safetensors", "json"))
    if not record.exists():
        teacher = models.encoder_of(models.open_model(TEACHER))
        smaller = teacher.spec.encoder.replace(input_size=(side, side), table_size=None)
        write_model_file(path, for_input(teacher, smaller, "mean"))
        probed = maskwork.probe(path, options.data, device="cpu", cache_dir=options.output / "cache")
        record.write_text(json.dumps(probed["linear_top1"]))
    return Point("the teacher", f"{side} px", 0, milliseconds(path), [100 * json.loads(record.read_text())])


def table(points: list[Point]) -> str:
    lines = ["| Encoder | Minutes of training | ms for a picture | Top-1 |", "|---" * 4 + "|"]
    for kind, label, minutes, speed, top1 in points:
        seeds = f"**{statistics.mean(top1):.1f}** ({', '.join(f'{one:.1f}' for one in top1)})"
        score = seeds if len(top1) > 1 else f"{top1[0]:.1f}"
        lines.append(f"| {kind}, {label} | {f'{minutes:.1f}' if minutes else ''} | {speed:.1f} | {score} |")
    return "\n".join(lines)


def plot(points: list[Point], path: Path) -> None:
    figure = Figure((9, 4.2), layout="constrained")
    training, running = figure.subplots(1, 2, sharey=True)
    for number, kind in enumerate(dict.fromkeys(point.kind for point in points)):
        own, colour = [point for point in points if point.kind == kind], f"C{number}"
        top1, is_trained = [statistics.mean(point.top1) for point in own], any(point.minutes for point in own)
        running.plot([point.milliseconds for point in own], top1, "o" if is_trained else "o-", color=colour, label=kind)
        if is_trained:
            training.plot([point.minutes for point in own], top1, "o-", color=colour)
        for place, (point, score) in enumerate(zip(own, top1)):
            note = {"textcoords": "offset points", "fontsize": 8, "color": colour}
            offset, side = ((0, 6), "center") if is_trained else ((4, -11), "left")
            running.annotate(point.label, (point.milliseconds, score), offset, ha=side, **note)
            if not is_trained:
                training.axhline(score, color=colour, linestyle=":", linewidth=1)
                offset = (3, -9 if place % 2 else 2)  # in turn above and below, for lines that are close
                training.annotate(point.label, (0, score), offset, ("axes fraction", "data"), **note)
    training.set(xlabel="Minutes of training on one core, with the teacher's", ylabel="Linear probe, %")
    running.set(xlabel="Milliseconds for a picture on one core", xscale="log", xmargin=0.15)
    running.xaxis.set_major_formatter("{x:g}")
    running.legend(loc="lower right", frameon=False)
    for axes in (training, running):
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--sides", type=int, nargs="*", default=[56, 84, 112, 224], help="of the teacher's input")
    options = parser.parse_args(namespace=argparse.Namespace(roads=ROADS, pool="mean"))
    options.output.mkdir(parents=True, exist_ok=True)
    results, points = measure_all(options), []
    keep_freed_memory()
    speeds = {road.recipe: milliseconds(options.output / f"{name}-{options.seeds[0]}") for name, road in ROADS.items()}
    for name, road in sorted(ROADS.items(), key=lambda item: item[1][:2]):
        minutes, top1 = mean(results[name], "seconds") / 60, [100 * one["top1"] for one in results[name]]
        points.append(Point(road.recipe, f"{road.epochs} epochs", minutes, speeds[road.recipe], top1))
    points += [teacher_at(side, options) for side in options.sides]
    (options.output / "table.md").write_text(table(points) + "\n")
    plot(points, options.output / "students.png")
    print(table(points))


if __name__ == "__main__":
    main()
