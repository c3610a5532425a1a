"""`--compile_only` for the commands that run a frozen model. They end where they would first run it."""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Iterable, TypeVar, cast

_T = TypeVar("_T")
_Command = TypeVar("_Command", bound=Callable[..., Dict[str, Any]])


class Compiled(Exception):
    """Takes the place of the model's outputs."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self.summary = {"status": "compiled", **summary}


def stops_once_compiled(command: _Command) -> _Command:
    @functools.wraps(command)
    def run(*arguments: Any, **settings: Any) -> dict[str, Any]:
        try:
            return command(*arguments, **settings)
        except Compiled as stop:
            return stop.summary

    return cast(_Command, run)


def for_each_model(action: Callable[..., _T], *arguments: Iterable[Any]) -> list[_T]:
    """As `map`. Where the models are only compiled, it stops after the last, and not after the first."""
    results, stops = [], []
    for own in zip(*arguments):
        try:
            results.append(action(*own))
        except Compiled as stop:
            stops.append(stop.summary)
    if stops:
        graphs = {f"{name}-{n}": took for n, one in enumerate(stops, 1) for name, took in one["graphs"].items()}
        whole = {"graphs": graphs, "compile_seconds": sum(graphs.values())} if len(stops) > 1 else {}
        raise Compiled({**stops[0], **whole})
    return results
