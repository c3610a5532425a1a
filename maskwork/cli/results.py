"""A command's result in words. Users' text is printed as it is, never read as markup or as control codes."""

from __future__ import annotations

import datetime
from typing import Any, Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from maskwork.errors import printable

Result = Mapping[str, Any]
_MAX_CONFUSION_CLASSES = 20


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


def _training(result: Result) -> Iterator[str]:
    if "per_class" in result:
        yield from _evaluation(result)
        return
    if result["status"] == "compiled":
        yield from _plain(result)
        return
    took = datetime.timedelta(seconds=round(result["seconds"]))
    yield f"{result['status'].capitalize()} after {result['steps']:,} steps ({took})."
    if result.get("final_loss") is not None:
        baseline = result.get("mean_predictor_loss")
        beside = f" Predicting the mean would score {baseline:.4f}." if baseline else ""
        yield f"The loss went from {result['first_loss']:.4f} to {result['final_loss']:.4f}.{beside}"
    if "knn_top1" in result:
        yield f"kNN accuracy: {result['knn_top1']:.1%}, against {result['untrained_knn_top1']:.1%} untrained."
    if "top1" in result:
        yield f"Validation: top-1 {result['top1']:.1%}, top-5 {result['top5']:.1%}, on {result['count']:,} samples."
    if result["samples_per_s"]:
        compiling = f" Compiling took {result['compile_seconds']:.0f} s more." if result["compile_seconds"] else ""
        waiting = f"{result['data_wait']:.0%} of the time waiting for data"
        yield f"Steady speed: {result['samples_per_s']:,.1f} samples/s, {waiting}.{compiling}"
    if "left_out" in result:
        yield result["left_out"]
    if result["skipped_steps"]:
        yield f"Non-finite steps skipped: {len(result['skipped_steps'])}."
    if result["output"]:
        yield f"The run is in {result['output']}. Next:\n  {result['next']}"


def _evaluation(result: Result) -> Iterator[str]:
    classes = result["per_class"]
    rows = [(name, c["count"], _percent(c["top1"]), _percent(c["precision"])) for name, c in classes.items()]
    yield from table(["class", "count", "top-1", "precision"], rows)
    if len(classes) <= _MAX_CONFUSION_CLASSES:
        yield ""
        yield from table(["taken for:", *classes], [(name, *row) for name, row in zip(classes, result["confusion"])])
    yield f"\nTop-1 {result['top1']:.1%}, top-5 {result['top5']:.1%}, on {result['count']:,} samples."


def _probe(result: Result) -> Iterator[str]:
    names = {"knn_top1": "kNN", "linear_top1": "linear", "attentive_top1": "attentive"}
    scores = ", ".join(f"{name} {result[key]:.1%}" for key, name in names.items() if key in result)
    yield f"{scores}, on {result['count']:,} samples."


def _predictions(result: Result) -> Iterator[str]:
    for found in result["predictions"]:
        yield printable(
            f"{found['path']}: " + ", ".join(f"{name} {p:.1%}" for name, p in found["probabilities"].items())
        )


def _plan(result: Result) -> Iterator[str]:
    unit = "IPU" if result["ipus"] else "device"
    where = f"{result['ipus']} IPU{'s' if result['ipus'] > 1 else ''}" if result["ipus"] else result["device"]
    pipeline = f", with --pipeline {' '.join(map(str, result['pipeline']))}" if result["pipeline"] else ""
    yield f"{result['parameters']:,} parameters in {result['precision']} on {where}{pipeline}."
    steps = f" The run has {result['steps']:,} steps." if result["steps"] else ""
    yield (
        f"Global batch {result['global_batch_size']:,} ({result['batch_size']} x "
        f"{result['gradient_accumulation_count']} accumulated x {result['replica']} replicas), at a peak rate of "
        f"{result['lr']:.3g}.{steps}\n"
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
            yield f"{indent}{name}: " + (
                f"{value:,.3f}".rstrip("0").rstrip(".") if isinstance(value, float) else printable(f"{value}")
            )


_WORDING: dict[str, Callable[[Result], Iterator[str]]] = {
    "pretrain": _training,
    "finetune": _training,
    "evaluate": _evaluation,
    "probe": _probe,
    "predict": _predictions,
    "plan": _plan,
    "doctor": _doctor,
}


def in_words(command: str, result: Result) -> str:
    bad = result.get("bad_files")
    counted = [f"Unreadable files: {bad if isinstance(bad, int) else len(bad)}."] if bad else []
    return printable("\n".join([*counted, *_WORDING.get(command, _plain)(result)]), lines=True)
