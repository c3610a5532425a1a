"""The instances that poprun starts. PopTorch averages their gradients; Horovod carries what the hosts exchange."""

from __future__ import annotations

import os
from typing import TypeVar

from maskwork.core.backends.base import Group
from maskwork.errors import UserError

_T = TypeVar("_T")


def under_poprun() -> bool:
    try:
        import popdist
    except ImportError:
        return False
    return bool(popdist.isPopdistEnvSet())


class Instances(Group):
    def __init__(self) -> None:
        import popdist

        popdist.init()
        self.rank, self.size = popdist.getInstanceIndex(), popdist.getNumInstances()
        self.replicas = popdist.getNumTotalReplicas()
        self.ipus_per_replica = popdist.getNumIpusPerReplica()
        if self.size > 1:
            try:
                import horovod.torch as horovod
            except ImportError as error:
                raise UserError(
                    f"Several instances need Horovod ({error}). With the SDK enabled, run "
                    "`HOROVOD_WITH_PYTORCH=1 pip install horovod==0.24.3`, or start poprun with --num-instances 1."
                ) from None
            horovod.init()
            self._horovod = horovod
            self.local_rank, self.local_size = horovod.local_rank(), horovod.local_size()

    def gather(self, value: _T) -> list[_T]:
        return self._horovod.allgather_object(value) if self.size > 1 else [value]


def check_launcher() -> None:
    variables = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    processes = max(int(os.environ.get(name, 1)) for name in variables)
    if processes > 1 and not under_poprun():
        raise UserError(
            f"These {processes} processes would each train a model of their own, since only poprun joins IPUs. "
            "Start them with poprun, as `maskwork plan --hosts` shows, or start one process with --replica."
        )


def join_instances() -> Group:
    check_launcher()
    return Instances() if under_poprun() else Group()
