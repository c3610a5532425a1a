"""`report`: one self-contained HTML page for one run, or for several side by side."""

from __future__ import annotations

import itertools
from html import escape
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from maskwork.commands.report import sections
from maskwork.commands.report.charts import COLOURS
from maskwork.core.measure.intervals import Measure
from maskwork.core.run import run_folder
from maskwork.errors import Problems, UserError
from maskwork.files import output_file, write_text
from maskwork.jobs.prepare.settings import load_run_config
from maskwork.jobs.use.compare import compare_models
from maskwork.tasks import task_named
from maskwork.tasks.comparison import compare_measures

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _read_run(path: Path, name: str, colour: str) -> sections.Run:
    if not (path / run_folder.CONFIG).is_file():
        raise UserError(f"{path} is not a run folder: it has no {run_folder.CONFIG}.")
    problems = Problems()
    config = load_run_config(path, problems)
    problems.raise_any()
    return sections.Run(
        name,
        colour,
        path,
        config,
        run_folder.read_record(path / run_folder.SUMMARY),
        run_folder.read_lines(path / run_folder.METRICS),
        run_folder.read_lines(path / run_folder.EVALUATIONS),
        run_folder.read_validation(path),
    )


def _stored_comparisons(runs: Sequence[sections.Run]) -> Iterator[dict[str, Any]]:
    """Of the final weights of those runs that were validated on the same samples."""
    alike: dict[str, list[sections.Run]] = {}
    for run in (run for run in runs if run.validation.get("outcomes")):
        alike.setdefault(run.validation["outcomes"]["fingerprint"], []).append(run)
    for group in (group for group in alike.values() if len(group) > 1):
        outcomes = [run.validation["outcomes"] for run in group]
        read = [at for at, values in enumerate(zip(*(one["values"] for one in outcomes))) if None not in values]

        def of_read(values: list[Any] | None, read: list[int] = read) -> Any:
            return values and np.array([values[at] for at in read])

        measures = [Measure.mean_of(of_read(one["values"]), of_read(one["strata"])) for one in outcomes]
        task, names = task_named(group[0].validation["target"]), [run.name for run in group]
        yield compare_measures(task, outcomes[0]["metric"], names, measures, of_read(outcomes[0]["groups"]))


def report(
    runs: Sequence[str | Path], output: str | Path | None = None, data_path: Any = None, split: str | None = None
) -> dict[str, Any]:
    if split and not data_path:
        raise UserError("--split needs --data_path, the data to compare the runs on.")
    paths = [Path(run).expanduser() for run in runs]
    target = output_file(output or (paths[0] if len(paths) == 1 else Path()) / "report.html", ".html", ".htm")
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else [str(path) for path in paths]
    found = list(map(_read_run, paths, names, itertools.cycle(COLOURS)))
    asked = compare_models(runs, data_path, split, "levels", "auto", {}) if data_path else None
    try:
        parts = {
            "Runs": sections.overview(found),
            "Comparison": "".join(map(sections.comparison, [asked] if asked else _stored_comparisons(found))),
            "Unlabelled images": sections.gains(found),
            "Training": sections.training(found),
            "Quality": sections.quality(found),
            "Reconstructions": sections.reconstructions(found),
            "Validation": sections.validation(found),
            "The worst mistakes": sections.samples(found, "mistakes"),
            "The best predictions": sections.samples(found, "best"),
            "Near-duplicates": sections.duplicates(found),
            "Settings that differ" if len(found) > 1 else "Settings": sections.settings(found),
        }
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"A JSON file of {' or '.join(names)} is not as maskwork wrote it ({error!r}).") from None
    title, style = escape(", ".join(names)), Path(__file__).with_name("style.css").read_text()
    body = "\n".join(f"<section><h2>{heading}</h2>{part}</section>" for heading, part in parts.items() if part)
    write_text(
        target,
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{style}</style></head>\n"
        f"<body><h1>maskwork report</h1>\n{body}\n</body></html>\n",
    )
    return {"output": str(target)}
