"""The parts of a report. Whatever comes from a run's files is escaped, since class names and paths are users' text."""

from __future__ import annotations

import base64
import math
from html import escape
from pathlib import Path
from typing import Any, Iterable, NamedTuple, Sequence

from maskwork.commands.report.charts import Line, line_chart
from maskwork.core.run.run_folder import PICTURES
from maskwork.figures import FIGURE_NAMES
from maskwork.jobs.methods import METHODS
from maskwork.jobs.scoring import with_dense_confusion

_MAX_MATRIX_CLASSES = 30
_CONFUSIONS_LISTED = 20


class Run(NamedTuple):
    name: str
    colour: str
    path: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    validation: dict[str, Any]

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


def _percent(value: Any) -> str:
    return "-" if value is None else f"{value:.1%}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


def _charts(*figures: str) -> str:
    return f'<div class="charts">{"".join(figures)}</div>' if any(figures) else ""


def overview(runs: Sequence[Run]) -> str:
    titles = {"knn_top1": "kNN", **{name: title for name, title in FIGURE_NAMES.items() if name != "top5"}}
    figures = [name for name in titles if any(name in record for run in runs for record in run.evaluations[-1:])]
    has_best = any("best_step" in run.summary for run in runs)

    def row(run: Run) -> list[str]:
        latest = {**(run.metrics or [{}])[-1], **(run.evaluations or [{}])[-1], **run.summary}
        collapsed = '<span class="warning">collapsed</span>'
        status = collapsed if latest.get("collapsed") else _text(latest.get("status", "unfinished"))
        return [
            run.heading(),
            _text(run.settings.get("method", "classifier")),
            status,
            _text(latest.get("step", 0)),
            _text(latest.get("loss")),
            *(_percent(latest.get(name)) for name in figures),
            *([_best(run.summary)] if has_best else []),
            f"{latest.get('samples_per_s', 0):,.0f}",
            _text(len(latest.get("bad_files", ()))),
        ]

    header = [
        "run",
        "method",
        "status",
        "step",
        "loss",
        *(titles[name] for name in figures),
        *(["best"] if has_best else []),
    ]
    warnings = [
        f'<p class="warning">{run.heading()}: {_text(text)}</p>'
        for run in runs
        for text in run.summary.get("warnings", ())
    ]
    return _table([*header, "samples/s", "bad files"], map(row, runs)) + "".join(warnings)


def _best(summary: dict[str, Any]) -> str:
    if "best_step" not in summary:
        return "-"
    return f"{FIGURE_NAMES[summary['best_by']]} {_percent(summary['best_score'])} at step {summary['best_step']:,}"


def comparison(result: dict[str, Any]) -> str:
    def row(model: dict[str, Any]) -> list[str]:
        paired = (
            [f"{100 * value:+.1f}" for value in (model["difference"], *model["difference_interval"])]
            if "difference" in model
            else None
        )
        return [
            _text(model["name"]),
            _text(model.get("judged_by", "classifier")),
            _percent(model["score"]),
            " to ".join(map(_percent, model["interval"])),
            *([paired[0], " to ".join(paired[1:])] if paired else ["", ""]),
        ]

    header = ["model", "judged by", FIGURE_NAMES[result["metric"]], "95% interval", "difference", "95% interval"]
    verdicts = "".join(f"<p>{_text(model['verdict'])}</p>" for model in result["models"][1:])
    table = _table(header, map(row, result["models"]))
    return f"<p>The final weights, on the same {result['count']:,} samples.</p>{table}{verdicts}"


def _loss_title(settings: dict[str, Any]) -> str:
    """Runs share a chart only if their losses measure the same thing."""
    if settings["task"] == "finetune":
        return f"Loss: {'binary ' if settings['multi_label'] else ''}cross-entropy"
    own = METHODS[settings["method"]].model_fields
    normalised = ", normalised pixels" if "norm_pix_loss" in own and settings["norm_pix_loss"] else ""
    return f"Loss: {settings['method']}{normalised}" + (f" of {settings['teacher']}" if "teacher" in own else "")


def training(runs: Sequence[Run]) -> str:
    titles = {
        "lr": "Learning rate",
        "samples_per_s": "Samples a second",
        "data_wait": "Time spent waiting for data",
    }
    losses: dict[str, list[Line]] = {}
    for run in runs:
        losses.setdefault(_loss_title(run.settings), []).append(run.line(run.metrics, "loss"))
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

    return _charts(
        line_chart(
            "kNN accuracy (dashed: untrained)",
            lines("knn_top1") + lines("untrained_knn_top1", True),
            True,
        ),
        line_chart("Effective rank of the features", lines("effective_rank")),
        *(
            line_chart(f"Validation {FIGURE_NAMES[name]}", lines(name), True)
            for name in ("top1", "balanced_accuracy", "map")
        ),
    )


def reconstructions(runs: Sequence[Run]) -> str:
    latest = [(run, run.evaluations[-1]) for run in runs if run.evaluations and "reconstruction" in run.evaluations[-1]]
    return "".join(
        f"<h3>{run.heading()}, step {record['step']}</h3>{run.picture(record['reconstruction'], 'reconstructions')}"
        for run, record in latest
    )


def _confusion(validation: dict[str, Any]) -> str:
    names, cells = [escape(name) for name in validation["classes"]], validation["confusion_cells"]
    if len(names) > _MAX_MATRIX_CLASSES:
        pairs = sorted(((n, i, j) for i, j, n in cells if i != j), reverse=True)
        return _table(
            ["class", "taken for", "samples"],
            [(names[i], names[j], f"{n:d}") for n, i, j in pairs[:_CONFUSIONS_LISTED]],
        )
    rows = []
    for i, row in enumerate(with_dense_confusion(validation)["confusion"]):
        total = max(1, sum(row))
        tints = ["0 114 178" if i == j else "213 94 0" for j in range(len(row))]
        tinted = "".join(
            f'<td style="background:rgb({tint}/{0.6 * n / total:.2f})">{n:d}</td>' for n, tint in zip(row, tints)
        )
        rows.append(f"<tr><td>{names[i]}</td>{tinted}<td>{_percent(row[i] / total if any(row) else None)}</td></tr>")
    header = "".join(f"<th>{name}</th>" for name in ("taken for", *names, "top-1"))
    return f"<table><tr>{header}</tr>{''.join(rows)}</table>"


def confusions(runs: Sequence[Run]) -> str:
    parts = [
        f"<div><h3>{run.heading()}</h3>{_confusion(run.validation)}</div>"
        for run in runs
        if "confusion_cells" in run.validation
    ]
    return f'<div class="side">{"".join(parts)}</div>' if parts else ""


def labels(runs: Sequence[Run]) -> str:
    """Of classifiers with several labels a sample, the worst first."""

    def table(per_class: dict[str, dict[str, Any]]) -> str:
        worst = sorted(per_class.items(), key=lambda item: item[1]["average_precision"] or 0)[:_MAX_MATRIX_CLASSES]
        columns = ("recall", "precision", "average_precision")
        rows = [[escape(name), _text(own["count"]), *(_percent(own[c]) for c in columns)] for name, own in worst]
        return _table(["label", "samples", "recall", "precision", "average precision"], rows)

    parts = [
        f"<div><h3>{run.heading()}</h3>{table(run.validation['per_class'])}</div>"
        for run in runs
        if "map" in run.validation
    ]
    return f'<div class="side">{"".join(parts)}</div>' if parts else ""


def mistakes(runs: Sequence[Run]) -> str:
    def figure(run: Run, mistake: dict[str, Any]) -> str:
        caption = (
            f"<b>{_text(mistake['label'])}</b>, taken for {_text(mistake['predicted'])} ({mistake['probability']:.0%})"
        )
        picture = run.picture(mistake.get("picture"), mistake["path"])
        return f'<figure title="{_text(mistake["path"])}">{picture}<figcaption>{caption}</figcaption></figure>'

    return "".join(
        f"<h3>{run.heading()}</h3>"
        f'<div class="mistakes">{"".join(figure(run, m) for m in run.validation["mistakes"])}</div>'
        for run in runs
        if run.validation.get("mistakes")
    )


def settings(runs: Sequence[Run]) -> str:
    """Those that differ between runs that have them; for one run, all of them, folded away."""
    names = sorted({name for run in runs for name in run.settings})
    if len(runs) > 1:
        names = [name for name in names if len({repr(run.settings[name]) for run in runs if name in run.settings}) > 1]
    rows = [[escape(name), *(_text(run.settings.get(name)) for run in runs)] for name in names]
    table = _table(["setting", *(run.heading() for run in runs)], rows)
    if len(runs) == 1:
        return f"<details><summary>All {len(rows)} settings</summary>{table}</details>"
    return table if rows else "<p>None.</p>"
