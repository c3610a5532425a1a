"""A run's files, as the report reads them."""

from __future__ import annotations

import base64
import math
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from maskwork.commands.report.charts import Chart, Series, over_steps
from maskwork.config.schema.tasks import PretrainConfig
from maskwork.core.measure.intervals import Measure
from maskwork.core.run import run_folder
from maskwork.errors import Problems, UserError
from maskwork.jobs.methods import METHODS
from maskwork.jobs.prepare.settings import load_run_config
from maskwork.tasks import task_for, task_named
from maskwork.tasks.comparison import compare_measures
from maskwork.tasks.display import Metric

_KNN = Metric("knn_top1", "kNN")


class Run:
    def __init__(self, path: Path, name: str, colour: str) -> None:
        if not (path / run_folder.CONFIG).is_file():
            raise UserError(f"{path} is not a run folder: it has no {run_folder.CONFIG}.")
        self.path, self.name, self.colour, problems = path, name, colour, Problems()
        self.config = load_run_config(path, problems)
        problems.raise_any()
        self.settings = self.config.model_dump(mode="json")
        self.task = None if isinstance(self.config, PretrainConfig) else task_for(self.config)
        self.summary = run_folder.read_summary(path)
        self.metrics = run_folder.read_lines(path / run_folder.METRICS)
        self.evaluations = run_folder.read_lines(path / run_folder.EVALUATIONS)
        self.validation = run_folder.read_validation(path)
        self.last_evaluation = (self.evaluations or [{}])[-1]
        self.latest = {**(self.metrics or [{}])[-1], **self.last_evaluation, **self.summary}

    def shown_metrics(self) -> list[Metric]:
        if self.task:
            return self.task.shown_metrics(self.summary or self.last_evaluation)
        return [_KNN] if _KNN.key in self.latest else []

    @property
    def loss_title(self) -> str:
        """Runs share a chart only if their losses measure the same thing."""
        if self.task:
            return self.task.loss_title
        own = dict(self.config.part(METHODS[self.config.method]))
        normalised = ", normalised pixels" if own.get("norm_pix_loss") else ""
        return f"{self.config.method}{normalised}" + (f" of {own['teacher']}" if "teacher" in own else "")

    def image(self, name: Any) -> str:
        """One of the run's own images in base64, or nothing. No name or link can lead to another file."""
        path = self.path / run_folder.PICTURES / Path(str(name)).name
        return base64.b64encode(path.read_bytes()).decode() if path.is_file() and not path.is_symlink() else ""


def charts_of(runs: Sequence[Run]) -> dict[str, list[Chart | None]]:
    """By the heading of their section."""

    def logged(figure: str, among: Sequence[Run] = runs) -> list[Series]:
        return [_series(run, run.metrics, figure) for run in among]

    def evaluated(figure: str, dashed: bool = False) -> list[Series]:
        return [_series(run, run.evaluations, figure)._replace(dashed=dashed) for run in runs]

    losses = {run.loss_title: [other for other in runs if other.loss_title == run.loss_title] for run in runs}
    metrics = dict.fromkeys(run.task.metric(key) for run in runs if run.task for key in run.task.compared_by)
    knn = evaluated("knn_top1") + evaluated("untrained_knn_top1", dashed=True)
    return {
        "Training": [
            *(over_steps(f"Loss: {title}", logged("loss", alike)) for title, alike in losses.items()),
            over_steps("Learning rate", logged("lr")),
            over_steps("Samples a second", logged("samples_per_s")),
            over_steps("Time spent waiting for data", logged("data_wait"), is_share=True),
        ],
        "Quality": [
            over_steps("kNN accuracy (dashed: untrained)", knn, is_share=True),
            over_steps("Effective rank of the features", evaluated("effective_rank")),
            *(over_steps(f"Validation {metric.title}", evaluated(metric.key), metric.is_share) for metric in metrics),
        ],
    }


def _series(run: Run, records: Sequence[dict[str, Any]], figure: str) -> Series:
    points = [(record["step"], record[figure]) for record in records if isinstance(record.get(figure), (int, float))]
    return Series(run.name, run.colour, np.array([point for point in points if math.isfinite(point[1])], float))


def stored_comparisons(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    """Of the final weights of those runs that were validated on the same samples."""
    alike: dict[str, list[Run]] = {}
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


def shown_settings(runs: Sequence[Run]) -> list[str]:
    """Those that differ between the runs that have them; of one run, all."""
    names = sorted({name for run in runs for name in run.settings})
    return [n for n in names if len(runs) == 1 or len({repr(r.settings[n]) for r in runs if n in r.settings}) > 1]
