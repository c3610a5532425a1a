"""What can be known only once the run is laid out, and is still worth knowing before a long compilation."""

from __future__ import annotations

import logging

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Group
from maskwork.core.backends.ipu import sdk
from maskwork.core.backends.ipu.placement import reserved_ipus
from maskwork.core.backends.ipu.pod import Instances
from maskwork.core.methods.base import Method
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def check_ipus(method: Method, execution: Execution, group: Group) -> None:
    config, replicas = execution.ipu, execution.batch.replicas
    each, total = reserved_ipus(execution, 1), reserved_ipus(execution, replicas)
    if isinstance(group, Instances):
        if config.compile_only:
            raise UserError("An offline target cannot stand for the IPUs that poprun chose. Run --compile_only alone.")
        if group.ipus_per_replica != each:
            raise UserError(
                f"poprun gives a replica {group.ipus_per_replica} IPUs, and this pipeline takes {each}. "
                f"Start it with --ipus-per-replica {each}, or change --pipeline."
            )
    elif execution.device == "ipu" and not config.compile_only and not sdk.has_hardware(total):
        most = sdk.most_ipus()
        cure = f"--replica {most // each}" if most >= each else f"--pipeline auto --ipus {most} --replica 1"
        raise UserError(f"The run needs {total} IPUs, and at most {most} can be had together. Use {cure}.")
    if (used := execution.placement.devices * replicas) < total:
        log.info("The run uses %d IPUs but reserves %d, since they come in powers of two.", used, total)
    if method.teacher_pairs() and (short := -config.ema_every % config.device_iterations):
        log.info("The teacher is updated between calls of the device, so every %d steps.", config.ema_every + short)
