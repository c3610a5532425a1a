"""Processes started by torchrun or by Slurm's srun, joined through torch.distributed."""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from maskwork.core.backends.base import Group
from maskwork.errors import UserError

_T = TypeVar("_T")


def launcher_variables() -> dict[str, str]:
    """torchrun's variables, taken from Slurm's where srun started the processes itself."""
    env = os.environ
    if "RANK" in env:
        return {}
    tasks = env.get("SLURM_STEP_NUM_TASKS", "1")
    if env.get("WORLD_SIZE", tasks) != tasks:
        raise UserError(
            f"WORLD_SIZE is {env['WORLD_SIZE']}, but {tasks} process(es) were started and none has a RANK. Start that "
            "many with srun or torchrun, or unset WORLD_SIZE."
        )
    if tasks == "1":
        return {}
    tasks_per_node = re.match(r"\d+", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    return {
        "WORLD_SIZE": tasks,
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "LOCAL_WORLD_SIZE": tasks_per_node[0] if tasks_per_node else "1",
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_slurm_node(),
        "MASTER_PORT": env.get("MASTER_PORT") or str(20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000),
    }


def _first_slurm_node() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    try:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, LookupError, subprocess.CalledProcessError):
        raise UserError("Slurm does not say which node comes first. Set MASTER_ADDR to its name.") from None


class ProcessGroup(Group):
    def __init__(self, device: str) -> None:
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device == "cuda":
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        self._joined_here = not dist.is_initialized()
        if self._joined_here:
            dist.init_process_group("nccl" if device == "cuda" else "gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._hosts: Any = dist.new_group(backend="gloo")  # so that talk between hosts never waits for a device

    def gather(self, value: _T) -> list[_T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def close(self) -> None:
        if self._joined_here:
            dist.destroy_process_group()


def join_processes(device: str) -> Group:
    os.environ.update(launcher_variables())
    return ProcessGroup(device) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else Group()
