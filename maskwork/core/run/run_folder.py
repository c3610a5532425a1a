"""A run's folder: the names of its files, and reading and writing them."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

from maskwork.config.loading.yaml_file import read_yaml
from maskwork.core.run.checkpoints import list_checkpoints, step_of
from maskwork.errors import Problems
from maskwork.files import PARTIAL_SUFFIX, clear_leftovers, locked, read_json, write_json, write_text, writing_to
from maskwork.upgrade import configs, results
from maskwork.upgrade.versions import Format

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVALUATIONS = "evaluations.jsonl"
VALIDATION = "validation.json"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
BEST = "best.safetensors"
SAMPLES = "samples.npz"
REVIEW = "review.csv"
FOLDS = "folds.csv"
PICTURES = "pictures"
LOCK = ".lock"
_ENTRIES = (MODEL, BEST, "checkpoints", METRICS, EVALUATIONS, VALIDATION, SUMMARY, SAMPLES, REVIEW, FOLDS, PICTURES)
_EXTRAS = ("tensorboard", "wandb", "wandb_id.txt", "report.html")


def holds_run(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (CONFIG, METRICS, SUMMARY, MODEL, BEST, "checkpoints"))


def check_log_name(log: str | None, problems: Problems) -> None:
    name, taken = Path(log or "log").name.lower(), ("", "..", "config.json", CONFIG, LOCK, *_ENTRIES, *_EXTRAS)
    if name in taken or name.endswith((".safetensors", PARTIAL_SUFFIX)):
        problems.add(f"log cannot be {log!r}, which the run folder needs for itself. Try train.log.")


def as_graphcore_names_it(path: Path) -> Path:
    """Its commands pass OUTPUT/checkpoint.pth from one run to the next. Here that stands for the run in OUTPUT."""
    return path.parent if path.name == "checkpoint.pth" and not path.exists() and holds_run(path.parent) else path


def run_of(path: Path) -> Path | None:
    """The run folder that `path` is, or whose model file, checkpoint or folder of checkpoints it is."""
    place = path.parent if path.is_file() else as_graphcore_names_it(path)
    place = place.parent if place.name == "checkpoints" else place
    stored = place / CONFIG
    return place if os.path.isfile(stored) and configs.CONFIG.is_stamped(read_yaml(stored)) else None


def task_in(path: Path) -> str | None:
    """The command that made the run in this folder, if there is one."""
    return str(read_yaml(path / CONFIG).get("task")) if run_of(path) == path else None


def is_unfinished_fit(path: Path) -> bool:
    """`fit` writes its settings first and its summary last."""
    return task_in(path) == "fit" and not (path / SUMMARY).exists()


def begin_fit(run: Path, settings: str) -> None:
    """In place of any unfinished one."""
    set_aside(run, MODEL)
    (run / SAMPLES).unlink(missing_ok=True)
    clear_leftovers(run / PICTURES)
    write_text(run / CONFIG, settings)


@contextlib.contextmanager
def claimed(output: Path | None, name: str) -> Iterator[Path]:
    """The folder `output`, or a new one that is called after `name`. No other job can use it during the block."""
    path = output or _new_run_path(name)
    path.mkdir(parents=True, exist_ok=True)
    with writing_to(path), locked(path / LOCK, path):
        yield path


def _new_run_path(name: str) -> Path:
    """Make a folder under runs/ that no other job has."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, numbers = Path("runs", stem), itertools.count(2)
    path.parent.mkdir(exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
        path = path.with_name(f"{stem}-{next(numbers)}")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON-lines file, without one that was cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                records.append(record)
    return records


def _read(path: Path, kind: Format) -> dict[str, Any]:
    """Empty if the run has not written it yet."""
    return kind.opened(read_json(path, max_bytes=2**34), path) if path.exists() else {}


def read_summary(run: Path) -> dict[str, Any]:
    return _read(run / SUMMARY, results.SUMMARY)


def write_summary(run: Path, record: Mapping[str, Any]) -> None:
    write_json(run / SUMMARY, results.SUMMARY.stamped(record))


def read_validation(run: Path) -> dict[str, Any]:
    return _read(run / VALIDATION, results.VALIDATION)


def write_validation(run: Path, record: Mapping[str, Any]) -> None:
    write_text(run / VALIDATION, json.dumps(results.VALIDATION.stamped(record)) + "\n")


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


def move_aside(run: Path, log: str | None) -> Path:
    """Move the run's own files to a new folder inside its own. The settings go last, so a cut move can go on."""
    earlier = next(path for n in itertools.count(1) if not ((path := run / f"earlier-{n}") / CONFIG).exists())
    earlier.mkdir(exist_ok=True)
    for name in (*_ENTRIES, *_EXTRAS, *([Path(log).name] if log else []), CONFIG):
        with contextlib.suppress(FileNotFoundError):
            (run / name).rename(earlier / name)
    return earlier


def set_aside(run: Path, name: str) -> None:
    if (run / name).exists():
        (run / name).replace(run / f"earlier-{name}")
