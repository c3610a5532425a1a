"""How much of the machine this process may use. In a container, that is often less than it sees."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _limit(*places: tuple[str, ...]) -> list[int]:
    """The numbers in the files of cgroup v2, or else of v1. Without a limit, they hold "max" or -1."""
    for names in places:
        with contextlib.suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
            return numbers if min(numbers) > 0 else []
    return []


def machine_cores() -> int:
    """For all processes together."""
    quota, cores = _limit(("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")), os.cpu_count() or 1
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def usable_cores() -> int:
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(min(own, machine_cores()))


def machine_memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_limit(("memory.max",), ("memory/memory.limit_in_bytes",))])
