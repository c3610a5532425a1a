"""Timing contestants in turn, each in a process of its own, so that none inherits another's memory or settings.

A shared machine's speed changes from second to second, which is quicker than a large model's step. So a contestant is
suspended when its turn is over, in the middle of its work, and all see much the same mix of fast and slow moments.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import resource
import signal
import statistics
import time
from multiprocessing.connection import Connection
from typing import Callable, Mapping, NamedTuple

Work = Callable[[], float]  # does one piece of work, and returns how much that was


class Timing(NamedTuple):
    rates: list[float]  # one per round
    peak_megabytes: float


def _contest(build: Callable[[], Work], one_core: bool, line: Connection) -> None:
    import torch

    if one_core:
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    work = build()
    while line.recv():
        line.send(work())
    del work  # which stops its loader's workers
    line.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


class _Contestant:
    def __init__(self, build: Callable[[], Work], one_core: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._line, theirs = context.Pipe()
        self._process = context.Process(target=_contest, args=(build, one_core, theirs))
        self._process.start()
        theirs.close()
        self.spent, self.done, self.busy = 0.0, 0.0, False

    def ask(self, go_on: bool) -> float:
        """For a piece of work that is not timed, or else for the peak memory."""
        self._signal(signal.SIGCONT)
        self._line.send(go_on)
        return self._line.recv()

    def take_turn(self, turn: float | None, seconds: float) -> None:
        """Work until the turn is over, or until a piece ends with `seconds` spent in this round."""
        if turn is None:
            self.ask(True)  # uses up what was prefetched while the others worked
        started = time.perf_counter()
        self._signal(signal.SIGCONT)
        while True:
            elapsed = time.perf_counter() - started
            if (turn is not None and elapsed >= turn) or not (self.busy or self.spent + elapsed < seconds):
                break
            if not self.busy:
                self._line.send(True)
            self.busy = not self._line.poll(turn and turn - elapsed)
            if not self.busy:
                self.done += self._line.recv()
        self._signal(signal.SIGSTOP)
        self.spent += time.perf_counter() - started

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _signal(self, number: int) -> None:
        os.kill(self._process.pid, number)


def take_turns(
    builders: Mapping[str, Callable[[], Work]], rounds: int, seconds: float, turn: float | None, one_core: bool = False
) -> dict[str, Timing]:
    """Each contestant warms up, and then works for at least `seconds` in every round, `turn` seconds at a time.

    Work that goes on while its process is suspended, in workers or on a GPU, needs None: a round's share in one turn.
    """
    contestants, rates = {}, {name: [] for name in builders}
    with contextlib.ExitStack() as stack:
        for name, build in builders.items():
            contestants[name] = stack.enter_context(contextlib.closing(_Contestant(build, one_core)))
            for _ in range(2):  # an optimiser's state, and so the full memory, comes with the first step
                contestants[name].ask(True)
        for _ in range(rounds):
            while waiting := [each for each in contestants.values() if each.busy or each.spent < seconds]:
                for each in waiting:
                    each.take_turn(turn, seconds)
            for name, each in contestants.items():
                rates[name].append(each.done / each.spent)
                each.spent = each.done = 0.0
        return {name: Timing(rates[name], each.ask(False)) for name, each in contestants.items()}


def spread(values: list[float], form: str = ".2f") -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"
