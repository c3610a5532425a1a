"""`report`: one self-contained HTML page for one run, or for several side by side."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any, Sequence

import jinja2

from maskwork.commands.report.charts import COLOURS, against_diagonal
from maskwork.commands.report.examples import heat_map_examples
from maskwork.commands.report.runs import Run, charts_of, shown_settings, stored_comparisons
from maskwork.core.run.run_folder import REVIEW
from maskwork.errors import UserError
from maskwork.files import output_file, write_text
from maskwork.jobs.drawing import class_colour
from maskwork.jobs.use.compare import compare_models
from maskwork.tasks import task_named
from maskwork.tasks.comparison import comparison_table, gain_in_words

# Class names and paths are users' text, so all is escaped and no template marks anything as safe.
_OPTIONS: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__name__), autoescape=True, **_OPTIONS)
_TEMPLATES.filters.update(
    shown=lambda value: "-" if value is None else f"{value:.4g}" if isinstance(value, float) else value,
    file_name=lambda path: Path(path).name,
    against_diagonal=against_diagonal,
    comparison_table=lambda result: comparison_table(task_named(result["target"]), result),
)
_TEMPLATES.globals.update(class_colour=class_colour, gain_in_words=gain_in_words, review=REVIEW)


def report(
    runs: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    *,
    data_path: Any = None,
    split: str | None = None,
) -> dict[str, Any]:
    """Write the page `output`, by default report.html, in the run if there is only one.

    With `data_path`, the runs are also scored on a `split` of that.
    """
    if not (runs := [runs] if isinstance(runs, (str, os.PathLike)) else list(runs)):
        raise UserError("Give at least one run folder to report on.")
    if split and not data_path:
        raise UserError("--split needs --data_path, the data to score the runs on.")
    paths = [Path(run).expanduser() for run in runs]
    target = output_file(output or (paths[0] if len(paths) == 1 else Path()) / "report.html", ".html", ".htm")
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else [str(path) for path in paths]
    found = list(map(Run, paths, names, itertools.cycle(COLOURS)))
    asked = [compare_models(runs, data_path, split, "levels", "auto", {})] if data_path else None
    try:
        page = _TEMPLATES.get_template("report.html").render(
            runs=found,
            metrics=dict.fromkeys(metric for run in found for metric in run.shown_metrics()),
            comparisons=asked or list(stored_comparisons(found)),
            examples={run.name: heat_map_examples(run.path) for run in found},
            charts=charts_of(found),
            settings=shown_settings(found),
        )
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise UserError(f"A JSON file of {' or '.join(names)} is not as maskwork wrote it ({error!r}).") from None
    write_text(target, page)
    return {"output": str(target)}
