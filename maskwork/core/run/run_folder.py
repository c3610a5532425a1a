"""A run's folder: the names of its files, and reading and writing them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any, Mapping

from maskwork.config.loading.yaml_file import read_yaml
from maskwork.core.run.checkpoints import list_checkpoints, step_of
from maskwork.errors import Problems, check_version
from maskwork.files import PARTIAL_SUFFIX, clear_leftovers, read_json, write_json, write_text

FORMAT_VERSION = 1  # of the folder's layout and of summary.json, which carries it
VALIDATION_VERSION = 3
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVALUATIONS = "evaluations.jsonl"
VALIDATION = "validation.json"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
BEST = "best.safetensors"
SAMPLES = "samples.npz"
REVIEW = "review.csv"
PICTURES = "pictures"
LOCK = ".lock"


def holds_run(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (CONFIG, METRICS, SUMMARY, MODEL, BEST, "checkpoints"))


def check_log_name(log: str | None, problems: Problems) -> None:
    name, own = Path(log or "log").name.lower(), (CONFIG, METRICS, EVALUATIONS, VALIDATION, SUMMARY, PICTURES, LOCK)
    others = ("", "..", "checkpoints", "tensorboard", "wandb", "wandb_id.txt", "report.html", "config.json", SAMPLES)
    if name in (*own, *others) or name.endswith((".safetensors", PARTIAL_SUFFIX)):
        problems.add(f"log cannot be {log!r}, which the run folder needs for itself. Try train.log.")


def as_graphcore_names_it(path: Path) -> Path:
    """Its commands pass OUTPUT/checkpoint.pth from one run to the next. Here that stands for the run in OUTPUT."""
    return path.parent if path.name == "checkpoint.pth" and not path.exists() and holds_run(path.parent) else path


def run_of(path: Path) -> Path | None:
    """The run folder that `path` is, or whose model file, checkpoint or folder of checkpoints it is."""
    place = path.parent if path.is_file() else as_graphcore_names_it(path)
    place = place.parent if place.name == "checkpoints" else place
    stored = place / CONFIG
    return place if os.path.isfile(stored) and "format_version" in read_yaml(stored) else None


def new_run_path(name: str) -> Path:
    """Make a folder under runs/ that no other job has."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, numbers = Path("runs", stem), itertools.count(2)
    path.parent.mkdir(exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
        path = path.with_name(f"{stem}-{next(numbers)}")


def config_version(run: Path) -> int:
    return int(read_yaml(run / CONFIG)["format_version"])


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON-lines file, without one that was cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                records.append(record)
    return records


def read_record(path: Path, version: int = FORMAT_VERSION) -> dict[str, Any]:
    """One of a run's versioned JSON files; empty if the run has not written it yet."""
    if not path.exists():
        return {}
    record = read_json(path, max_bytes=2**34)
    check_version(record.get("format_version"), version, str(path))
    return record


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **record})


def read_validation(run: Path) -> dict[str, Any]:
    """Version 1 had the whole confusion matrix. Version 2 had no `target`, and marked each sample right or wrong."""
    record = read_record(run / VALIDATION, VALIDATION_VERSION)
    if "confusion" in record:
        rows = record.pop("confusion")
        record["confusion_cells"] = [[i, j, n] for i, row in enumerate(rows) for j, n in enumerate(row) if n]
    for own in record.get("per_class", {}).values():
        if "top1" in own:
            own["recall"] = own.pop("top1")
    if record and record["format_version"] < 3:
        record["target"] = "labels" if "map" in record else "class"
        if outcomes := record.get("outcomes"):
            values, labels = [{"1": True, "0": False}.get(mark) for mark in outcomes["right"]], outcomes["labels"]
            metric = "exact_match" if labels is None else "top1"
            if labels and max(sizes := collections.Counter(labels).values()) >= 3 * min(sizes):
                metric = "balanced_accuracy"
            strata = labels if metric == "balanced_accuracy" else None
            outcomes.update(metric=metric, values=values, strata=strata, groups=None)
    return record


def write_validation(run: Path, record: Mapping[str, Any]) -> None:
    write_text(run / VALIDATION, json.dumps({"format_version": VALIDATION_VERSION, **record}) + "\n")


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def keep_lines_until(path: Path, step: int) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in read_lines(path) if record["step"] <= step))


def rewind(run: Path, step: int) -> None:
    """Forget what was logged after `step`, and clear away what an interrupted write left behind."""
    for name in (METRICS, EVALUATIONS):
        keep_lines_until(run / name, step)
    for damaged in (path for path in list_checkpoints(run) if step_of(path) > step):
        damaged.rename(damaged.with_suffix(".damaged"))  # or it would count among those that are kept
    for folder in (run, run / "checkpoints", run / PICTURES):
        clear_leftovers(folder)
    for leftover in run.glob("checkpoints/.tmp*"):  # of safetensors, in runs of format 2
        leftover.unlink()


def forget_best(run: Path) -> None:
    """A run that starts afresh must not take the best weights of an attempt that left no checkpoint for its own."""
    if (run / BEST).exists():
        (run / BEST).replace(run / "earlier-best.safetensors")


def reopen(run: Path) -> None:
    """A run that goes on is not finished, and its earlier end must not pass for its result."""
    if (run / MODEL).exists():
        (run / MODEL).replace(run / "earlier-model.safetensors")
    for name in (SUMMARY, VALIDATION):
        (run / name).unlink(missing_ok=True)
