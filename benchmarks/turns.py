"""Timing contestants in turn, each in a process of its own, so that none inherits another's memory or settings."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import resource
import statistics
import time
from multiprocessing.connection import Connection
from typing import Callable, Mapping, NamedTuple

Work = Callable[[], float]  # does one piece of work, and returns how much that was


class Timing(NamedTuple):
    rates: list[float]  # one per round
    peak_megabytes: float


def _contest(build: Callable[[], Work], one_core: bool, seconds: float, line: Connection) -> None:
    import torch

    if one_core:
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    work = build()
    work()
    line.send(None)
    while line.recv():
        started, done = time.perf_counter(), 0.0
        while not done or time.perf_counter() - started < seconds:
            done += work()
        line.send(done / (time.perf_counter() - started))
    del work  # which stops its loader's workers
    line.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def take_turns(
    builders: Mapping[str, Callable[[], Work]], rounds: int, seconds: float, one_core: bool = False
) -> dict[str, Timing]:
    """Each contestant warms up, and then works for at least `seconds` in every round while the others wait."""
    context, lines = multiprocessing.get_context("spawn"), {}
    for name, build in builders.items():
        lines[name], theirs = context.Pipe()
        atexit.register(lines[name].close)  # or a failure would wait for ever for the contestants that wait for it
        context.Process(target=_contest, args=(build, one_core, seconds, theirs)).start()
        theirs.close()
        lines[name].recv()

    def ask(name: str, go_on: bool) -> float:
        lines[name].send(go_on)
        return lines[name].recv()

    rates = [{name: ask(name, True) for name in lines} for _ in range(rounds)]
    return {name: Timing([each[name] for each in rates], ask(name, False)) for name in lines}


def spread(values: list[float], form: str = ".2f") -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"
