"""The parts of a report. Whatever comes from a run's files is escaped, since class names and paths are users' text."""

from __future__ import annotations

import base64
import math
from html import escape
from pathlib import Path
from typing import Any, Iterable, NamedTuple, Sequence

from maskwork.commands.report.charts import Line, line_chart, xy_chart
from maskwork.config.schema.tasks import PretrainConfig, RunConfig
from maskwork.core.run.run_folder import PICTURES, REVIEW
from maskwork.jobs.drawing import class_colour
from maskwork.jobs.methods import METHODS
from maskwork.tasks import task_for, task_named
from maskwork.tasks.base import Task
from maskwork.tasks.comparison import comparison_table, gain_in_words
from maskwork.tasks.display import Metric, Table

_KNN = Metric("knn_top1", "kNN")


class Run(NamedTuple):
    name: str
    colour: str
    path: Path
    config: RunConfig
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    validation: dict[str, Any]

    @property
    def task(self) -> Task | None:
        return None if isinstance(self.config, PretrainConfig) else task_for(self.config)

    def heading(self) -> str:
        return f'<span class="key" style="background:{self.colour}"></span>{escape(self.name)}'

    def line(self, records: Iterable[dict[str, Any]], figure: str, dashed: bool = False) -> Line:
        points = [
            (r["step"], r[figure])
            for r in records
            if isinstance(r.get(figure), (int, float)) and math.isfinite(r[figure])
        ]
        return Line(self.name, self.colour, points, dashed)

    def picture(self, name: Any, description: str) -> str:
        """One of the run's own pictures, inlined."""
        path = self.path / PICTURES / Path(str(name)).name
        if path.is_symlink() or not path.is_file():
            return ""
        encoded = base64.b64encode(path.read_bytes()).decode()
        return f'<img alt="{escape(description)}" src="data:image/jpeg;base64,{encoded}">'


def _text(value: Any) -> str:
    return "-" if value is None else escape(f"{value:.4g}" if isinstance(value, float) else str(value))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


def _shown(table: Table) -> str:
    def cell(text: str, shade: float) -> str:
        tint = f' style="background:rgb({"0 114 178" if shade > 0 else "213 94 0"}/{0.6 * abs(shade):.2f})"'
        return f"<td{tint if shade else ''}>{escape(text)}</td>"

    shades = table.shades or [[0.0] * len(table.header)] * len(table.rows)
    body = "".join(f"<tr>{''.join(map(cell, row, own))}</tr>" for row, own in zip(table.rows, shades))
    header = "".join(f"<th>{escape(title)}</th>" for title in table.header)
    return f"<table><tr>{header}</tr>{body}</table>" + (
        f'<p class="note">{escape(table.note)}</p>' if table.note else ""
    )


def _charts(*figures: str) -> str:
    return f'<div class="charts">{"".join(figures)}</div>' if any(figures) else ""


def overview(runs: Sequence[Run]) -> str:
    known = [m for run in runs for m in (run.task.shown_metrics(run.summary or _last(run)) if run.task else [_KNN])]
    metrics = [m for m in dict.fromkeys(known) if any(m.key in {**_last(run), **run.summary} for run in runs)]
    has_best = any("best_step" in run.summary for run in runs)

    def row(run: Run) -> list[str]:
        latest = {**(run.metrics or [{}])[-1], **_last(run), **run.summary}
        collapsed = '<span class="warning">collapsed</span>'
        status = collapsed if latest.get("collapsed") else _text(latest.get("status", "unfinished"))
        return [
            run.heading(),
            _text(run.task.noun if run.task else run.config.method),
            status,
            _text(latest.get("step")),
            _text(latest.get("loss")),
            _text(latest.get("count")),
            *(_with_interval(metric, latest) for metric in metrics),
            *([_best(run)] if has_best else []),
            f"{latest['samples_per_s']:,.0f}" if latest.get("samples_per_s") else "-",
            _text(len(latest.get("bad_files", ()))),
        ]

    header = [
        "run",
        "method",
        "status",
        "step",
        "loss",
        "scored samples",
        *(metric.title for metric in metrics),
        *(["best of its validations (optimistic)"] if has_best else []),
    ]
    warnings = [
        f'<p class="warning">{run.heading()}: {_text(text)}</p>'
        for run in runs
        for text in run.summary.get("warnings", ())
    ]
    return _table([*header, "samples/s", "bad files"], map(row, runs)) + "".join(warnings)


def _with_interval(metric: Metric, figures: dict[str, Any]) -> str:
    interval = figures.get(f"{metric.key}_interval")
    return metric.show(figures.get(metric.key)) + (
        f"<br><small>{metric.show_span(interval)}</small>" if interval else ""
    )


def _last(run: Run) -> dict[str, Any]:
    return (run.evaluations or [{}])[-1]


def _best(run: Run) -> str:
    if not (run.task and "best_step" in run.summary):
        return "-"
    metric = run.task.metric(run.summary["best_by"])
    return f"{metric.title} {metric.show(run.summary['best_score'])} at step {run.summary['best_step']:,}"


def comparison(result: dict[str, Any]) -> str:
    verdicts = "".join(f"<p>{_text(model['verdict'])}</p>" for model in result["models"][1:])
    warnings = "".join(f'<p class="warning">{_text(text)}</p>' for text in result.get("warnings", ()))
    table = _shown(comparison_table(task_named(result["target"]), result))
    return f"<p>On the same {result['count']:,} samples.</p>{table}{verdicts}{warnings}"


def _loss_title(run: Run) -> str:
    """Runs share a chart only if their losses measure the same thing."""
    if run.task:
        return f"Loss: {run.task.loss_title}"
    own = dict(run.config.part(METHODS[run.config.method]))
    normalised = ", normalised pixels" if own.get("norm_pix_loss") else ""
    return f"Loss: {run.config.method}{normalised}" + (f" of {own['teacher']}" if "teacher" in own else "")


def gains(runs: Sequence[Run]) -> str:
    return "".join(
        f"<h3>{run.heading()}</h3><p>{escape(' '.join(gain_in_words(run.task, run.summary['adapted'])))}</p>"
        for run in runs
        if run.task and "adapted" in run.summary
    )


def training(runs: Sequence[Run]) -> str:
    titles = {
        "lr": "Learning rate",
        "samples_per_s": "Samples a second",
        "data_wait": "Time spent waiting for data",
    }
    losses: dict[str, list[Line]] = {}
    for run in runs:
        losses.setdefault(_loss_title(run), []).append(run.line(run.metrics, "loss"))
    return _charts(
        *(line_chart(title, lines) for title, lines in losses.items()),
        *(
            line_chart(title, [run.line(run.metrics, figure) for run in runs], figure == "data_wait")
            for figure, title in titles.items()
        ),
    )


def quality(runs: Sequence[Run]) -> str:
    def lines(figure: str, dashed: bool = False) -> list[Line]:
        return [run.line(run.evaluations, figure, dashed) for run in runs]

    metrics = dict.fromkeys(run.task.metric(key) for run in runs if run.task for key in run.task.compared_by)

    return _charts(
        line_chart(
            "kNN accuracy (dashed: untrained)",
            lines("knn_top1") + lines("untrained_knn_top1", True),
            True,
        ),
        line_chart("Effective rank of the features", lines("effective_rank")),
        *(line_chart(f"Validation {metric.title}", lines(metric.key), metric.is_share) for metric in metrics),
    )


def reconstructions(runs: Sequence[Run]) -> str:
    latest = [(run, run.evaluations[-1]) for run in runs if run.evaluations and "reconstruction" in run.evaluations[-1]]
    return "".join(
        f"<h3>{run.heading()}, step {record['step']}</h3>{run.picture(record['reconstruction'], 'reconstructions')}"
        for run, record in latest
    )


def validation(runs: Sequence[Run]) -> str:
    def of_run(run: Run, task: Task) -> str:
        result, headline = run.validation, task.headline(run.validation)
        tables = "".join(f"<div><h4>{escape(table.title)}</h4>{_shown(table)}</div>" for table in task.tables(result))
        plots = _charts(*(xy_chart(plot) for plot in task.plots(result)))
        sentence = escape(headline[0].upper() + headline[1:])
        if folds := result.get("folds"):
            sentence += f" These are the training samples, cross-validated in {folds} folds." * (folds > 1)
        return f'<h3>{run.heading()}</h3><p>{sentence}</p><div class="side">{tables}</div>{plots}'

    return "".join(of_run(run, run.task) for run in runs if run.task and run.validation)


def samples(runs: Sequence[Run], key: str) -> str:
    """The validation's `mistakes`, or its `best` samples."""

    def figure(run: Run, sample: dict[str, Any]) -> str:
        assert run.task
        label = Path(sample["path"]).name if run.task.is_dense else sample["label"]
        caption = f"<b>{_text(label)}</b>, {_text(run.task.caption(sample))}"
        picture = run.picture(sample.get("picture"), sample["path"])
        return f'<figure title="{_text(sample["path"])}">{picture}<figcaption>{caption}</figcaption></figure>'

    def of_run(run: Run, is_dense: bool) -> str:
        notes = [_outline_key(list(run.validation["per_class"]))] if is_dense else []
        if run.config.task == "fit" and key == "mistakes":
            notes.append(f"Where the prediction looks right, correct the label. {REVIEW} lists more.")
        note = f'<p class="note">{" ".join(notes)}</p>' if notes else ""
        figures = "".join(figure(run, sample) for sample in run.validation[key])
        return f'<h3>{run.heading()}</h3>{note}<div class="mistakes{" outlines" * is_dense}">{figures}</div>'

    return "".join(of_run(run, run.task.is_dense) for run in runs if run.task and run.validation.get(key))


def _outline_key(names: Sequence[str]) -> str:
    keys = [
        f'<span class="key" style="background:rgb{class_colour(at)}"></span>{escape(name)}'
        for at, name in enumerate(names)
    ]
    return f"The true mask is above, and the predicted one below. Outlines: {', '.join(keys[1:])}."


def duplicates(runs: Sequence[Run]) -> str:
    def figure(run: Run, pair: dict[str, Any]) -> str:
        pictures = "".join(run.picture(one["picture"], one["path"]) for one in pair["samples"])
        names = " and ".join(f"<b>{_text(one['label'])}</b> ({_text(one['split'])})" for one in pair["samples"])
        paths = _text(" and ".join(one["path"] for one in pair["samples"]))
        return f'<figure title="{paths}">{pictures}<figcaption>{names}: {_text(pair["reason"])}</figcaption></figure>'

    return "".join(
        f'<h3>{run.heading()}</h3><div class="mistakes pairs">'
        f"{''.join(figure(run, pair) for pair in run.validation['duplicates'])}</div>"
        for run in runs
        if run.validation.get("duplicates")
    )


def settings(runs: Sequence[Run]) -> str:
    """Those that differ between runs that have them; for one run, all of them, folded away."""
    values = [run.config.model_dump(mode="json") for run in runs]
    names = sorted({name for own in values for name in own})
    if len(runs) > 1:
        names = [name for name in names if len({repr(own[name]) for own in values if name in own}) > 1]
    rows = [[escape(name), *(_text(own.get(name)) for own in values)] for name in names]
    table = _table(["setting", *(run.heading() for run in runs)], rows)
    if len(runs) == 1:
        return f"<details><summary>All {len(rows)} settings</summary>{table}</details>"
    return table if rows else "<p>None.</p>"
