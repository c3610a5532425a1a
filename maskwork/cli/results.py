"""A command's result in words. Users' text is printed as it is, never read as markup or as control codes."""

from __future__ import annotations

import datetime
import os
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from maskwork.wording import pluralise, printable

if TYPE_CHECKING:
    from maskwork.tasks.base import Task
    from maskwork.tasks.display import Table as ResultTable

Result = Mapping[str, Any]


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """The first column is set to the left, and the others to the right."""
    columns = (Column(Text(printable(title)), justify="right" if n else "left") for n, title in enumerate(header))
    grid, console = Table(*columns, box=None, pad_edge=False), Console(width=10**6)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    for line in console.render_lines(grid, pad=False):
        yield "".join(segment.text for segment in line).rstrip()


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _number(value: float) -> str:
    return f"{value:.2g}" if abs(value) < 0.01 else f"{value:,.3f}".rstrip("0").rstrip(".")


def _training(result: Result) -> Iterator[str]:
    if "status" not in result:
        yield from _evaluation(result)
        return
    took = datetime.timedelta(seconds=round(result["seconds"]))
    yield f"{result['status'].capitalize()} after {pluralise(result['steps'], 'step')} ({took})."
    if result.get("final_loss") is not None:
        baseline = result.get("mean_predictor_loss")
        beside = f" Predicting the mean would score {baseline:.4f}." if baseline else ""
        yield f"The loss went from {result['first_loss']:.4f} to {result['final_loss']:.4f}.{beside}"
    if "knn_top1" in result:
        yield f"kNN accuracy: {result['knn_top1']:.1%}, against {result['untrained_knn_top1']:.1%} untrained."
    if "count" in result:
        yield f"Validation: {_task(result).headline(result)}"
    if result.get("best_score") is not None:
        metric, last = _task(result).metric(result["best_by"]), result.get(result["best_by"])
        beside = "" if last is None else f", against {metric.show(last)} at the last"
        where = f" Those weights are in {os.path.join(result['output'], 'best.safetensors')}."
        where += " They were chosen by that score, so it is too high: judge them on a test split."
        is_last = result["best_step"] == result["steps"]
        if result["best_step"] == 0 and not is_last:
            where = f" That is the fitted head: fine-tuning did not improve on it here.{where}"
        yield f"Best {metric.title}: {metric.show(result['best_score'])} at step {result['best_step']:,}" + (
            ", the last." if is_last else f"{beside}.{where}"
        )
    if result["samples_per_s"]:
        compiling = f" Compiling took {result['compile_seconds']:.0f} s more." if result["compile_seconds"] else ""
        waiting = f"{result['data_wait']:.0%} of the time waiting for data"
        yield f"Throughput: {result['samples_per_s']:,.1f} samples/s, {waiting}.{compiling}"
    if "left_out" in result:
        yield result["left_out"]
    if result["skipped_steps"]:
        yield f"Non-finite steps skipped: {len(result['skipped_steps'])}."
    yield from _warnings(result)
    if result["output"]:
        yield f"The run is in {result['output']}. Next:\n  {result['next']}"


def _fit(result: Result) -> Iterator[str]:
    if result["status"] == "interrupted":
        yield f"Interrupted after {pluralise(result['steps'], 'step')} of adapting. The same command goes on."
        return
    how = f"Cross-validation in {result['folds']} folds" if result["folds"] > 1 else "On a held-out part"
    yield f"{how}: {_task(result).headline(result)}"
    if families := result.get("families"):
        without = _task(result).metric(result["metric"]).show(families["score_without"])
        yield (
            f"The samples fall into {families['count']:,} families that look alike, and each was kept in one fold. "
            f"Otherwise the score is {without}, which holds only for new samples of the same families. The report "
            "shows some. If they are independent, give --no_find_links."
        )
    if "validation" in result:
        yield f"Validation split: {_task(result).headline(result['validation'])}"
    if "adapted" in result:
        from maskwork.tasks.comparison import gain_in_words

        yield from gain_in_words(_task(result), result["adapted"])
    if patches := result.get("patches"):
        yield f"{patches['comparison']['models'][1]['verdict']} It is {'' if patches['share'] else 'not '}used."
    if "against_start" in result:
        yield from _comparison(result["against_start"])
    if result["target"] != "anomaly":  # which has no head, and learns only from the good ones
        yield f"The final head is fitted on all {pluralise(result['train_count'], 'training sample')}."
    if result["to_review"]:
        counts = "; ".join(f"{reason}: {count:,}" for reason, count in result["to_review"].items())
        yield f"Look at {result['review']} ({counts})."
    yield from _warnings(result)
    yield f"The run is in {result['output']}. Next:\n  {result['next']}"


def _select(result: Result) -> Iterator[str]:
    beside = f", to go with the {result['labelled']:,} that have labels" if result["labelled"] else ""
    yield f"Chose {result['count']:,} of {pluralise(result['candidates'], 'sample')}{beside}."
    yield from _warnings(result)
    yield f"They are listed in {result['output']}, and shown in {result['page']}."
    if result["next"]:
        yield f"Fill in their labels. Next:\n  {result['next']}"


def _task(result: Result) -> Task:
    from maskwork.tasks import task_named  # which imports torch, and `--help` must not

    return task_named(result["target"])


def _shown(shown: ResultTable) -> Iterator[str]:
    yield from filter(None, [shown.note])
    yield from table(shown.header, shown.rows)
    yield ""


def _warnings(result: Result) -> Iterator[str]:
    return (f"Warning: {warning}" for warning in result.get("warnings", ()))


def _evaluation(result: Result) -> Iterator[str]:
    for shown in _task(result).tables(result):
        yield from _shown(shown)
    if "by" in result:
        yield from _shown(_task(result).table_by(result["by"]))
    headline = _task(result).headline(result)
    yield headline[0].upper() + headline[1:]
    yield from _warnings(result)


def _comparison(result: Result) -> Iterator[str]:
    from maskwork.tasks.comparison import comparison_table

    yield from _shown(comparison_table(_task(result), result))
    yield f"On the same {pluralise(result['count'], 'sample')}:"
    yield from (printable(model["verdict"]) for model in result["models"][1:])
    yield from _warnings(result)


def _probe(result: Result) -> Iterator[str]:
    def cells(key: str) -> list[str]:
        return [_percent(result[key]), " to ".join(map(_percent, result[f"{key}_interval"]))]

    names = {
        key: name
        for key, name in {"knn": "kNN", "linear": "linear", "attentive": "attentive"}.items()
        if f"{key}_top1" in result
    }
    rows = [[name, *cells(f"{key}_top1"), *cells(f"{key}_balanced_accuracy")] for key, name in names.items()]
    yield from table(["probe", "top-1", "95% interval", "balanced accuracy", "95% interval"], rows)
    yield f"\nOn {pluralise(result['count'], 'sample')}."
    yield from _warnings(result)


def _plan(result: Result) -> Iterator[str]:
    unit = "IPU" if result["ipus"] else "device"
    where = f"{result['ipus']} IPU{'s' if result['ipus'] > 1 else ''}" if result["ipus"] else result["device"]
    pipeline = f", with --pipeline {' '.join(map(str, result['pipeline']))}" if result["pipeline"] else ""
    yield f"{result['parameters']:,} parameters in {result['precision']} on {where}{pipeline}."
    steps = f" The run has {pluralise(result['steps'], 'step')}." if result["steps"] else ""
    yield (
        f"Global batch {result['global_batch_size']:,} ({result['batch_size']} x "
        f"{result['gradient_accumulation_count']} accumulated x {result['replica']} replicas), at a peak learning "
        f"rate of {result['lr']:.3g}.{steps}\n"
    )
    stages = [(n, s["device"], s["segments"][0], s["segments"][-1]) for n, s in enumerate(result["stages"])]
    yield from table(["stage", unit, "from", "to"], stages)
    yield ""
    loads = [
        (
            d["device"],
            f"{d['parameters']:,}",
            _percent(d["arithmetic_share"]),
            *_mib(*d["memory"].values(), d["memory_bytes"]),
        )
        for d in result["devices"]
    ]
    yield from table([unit, "parameters", "arithmetic", *result["devices"][0]["memory"], "total MiB"], loads)
    has = f" An IPU has {result['ipu_memory_bytes'] / 2**20:.0f} MiB." if result["ipus"] else ""
    yield f"{result['memory_method']}{has}\n"
    graphs = [(g["use"], g["shape"], g["batch_size"], g["global_batch_size"] or "-") for g in result["graphs"]]
    yield from table(["graph to compile" if result["ipus"] else "use", "shape", "micro-batch", "global batch"], graphs)
    if result["command"]:
        yield f"\nWith the SDK enabled, start it with:\n\n{result['command']}"


def _mib(*sizes: int) -> list[str]:
    return [f"{size / 2**20:,.1f}" for size in sizes]


def _export(result: Result) -> Iterator[str]:
    yield from _plain({name: value for name, value in result.items() if name != "int8"})
    if trial := result.get("int8"):
        rows = [
            [name, f"{trial[prefix + 'bytes'] / 1e6:,.1f}", f"{trial[prefix + 'milliseconds']:,.1f}"]
            for name, prefix in (("float32", "float32_"), ("int8", ""))
        ]
        yield ""
        yield from table(["", "MB", "ms for a sample"], rows)
        samples = pluralise(trial["count"], f"{trial['samples']} sample")
        yield f"Agreement on {samples}: {trial['agreement']:.1%} ({trial['agreement_meaning']})."


def _predict(result: Result) -> Iterator[str]:
    yield from _plain({name: value for name, value in result.items() if name != "warnings"})
    yield from _warnings(result)


def _doctor(result: Result) -> Iterator[str]:
    yield f"Python {result['python']}, torch {result['torch']}. --device auto takes {result['device']}."
    for name, check in result["checks"].items():
        yield f"{'ok' if check['ok'] else '--'}  {name}: {check['found']}"
        if check["advice"]:
            yield f"    {check['advice']}"


def _plain(result: Result, indent: str = "") -> Iterator[str]:
    for name, value in result.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _plain(value, indent + "  ")
        elif value not in (None, []) and name not in ("bad_files", "look"):
            yield f"{indent}{name}: " + (_number(value) if isinstance(value, float) else printable(f"{value}"))


_WORDING: dict[str, Callable[[Result], Iterator[str]]] = {
    "pretrain": _training,
    "finetune": _training,
    "fit": _fit,
    "select": _select,
    "evaluate": _evaluation,
    "probe": _probe,
    "compare": _comparison,
    "predict": _predict,
    "export": _export,
    "plan": _plan,
    "doctor": _doctor,
}


def in_words(command: str, result: Result) -> str:
    bad = result.get("bad_files")
    unreadable = [f"Unreadable files: {bad if isinstance(bad, int) else len(bad)}."] if bad else []
    wording = _plain if result.get("status") == "compiled" else _WORDING.get(command, _plain)
    return printable("\n".join([*unreadable, *wording(result)]), lines=True)
