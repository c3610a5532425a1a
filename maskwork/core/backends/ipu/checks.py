"""What can be known only once the run is laid out, and is still worth knowing before a long compilation."""

from __future__ import annotations

import logging

from maskwork.config.schema.tasks import ExecutionConfig, TrainConfig
from maskwork.core.backends.base import Group
from maskwork.core.backends.ipu import sdk
from maskwork.core.backends.ipu.placement import reserved_ipus
from maskwork.core.backends.ipu.pod import Instances
from maskwork.core.methods.base import Method
from maskwork.errors import UserError

log = logging.getLogger(__name__)

_LONG_HOLD = 100  # steps


def check_ipus(config: ExecutionConfig, group: Group) -> None:
    each, total = reserved_ipus(config, 1), reserved_ipus(config, config.replica)
    if isinstance(group, Instances):
        if config.compile_only:
            raise UserError("An offline target cannot stand for the IPUs that poprun chose. Run --compile_only alone.")
        if group.ipus_per_replica != each:
            raise UserError(
                f"poprun gives a replica {group.ipus_per_replica} IPUs, and this pipeline takes {each}. "
                f"Start it with --ipus-per-replica {each}, or change --pipeline."
            )
    elif config.device == "ipu" and not config.compile_only and not sdk.has_hardware(total):
        most = sdk.most_ipus()
        cure = f"--replica {most // each}" if most >= each else f"--pipeline auto --ipus {most} --replica 1"
        raise UserError(f"The run needs {total} IPUs, and at most {most} can be had together. Use {cure}.")


def mention_limits(method: Method, config: ExecutionConfig) -> None:
    used, reserved = (config.ipus or 1) * (config.replica or 1), reserved_ipus(config, config.replica)
    if used < reserved:
        log.info("The run uses %d IPUs but reserves %d, since they come in powers of two.", used, reserved)
    if not isinstance(config, TrainConfig):
        return
    if config.clip_grad and not config.clip_in_warmup:
        log.info("Gradients are clipped during warm-up too: on an IPU the limit is compiled into the graph.")
    if config.rts and config.replica == 1:
        log.info("rts is not used: there is only one replica to hold the optimiser's state.")
    draws_shapes = config.sampler in ("multiscale", "views") or len(config.frames) > 1
    if draws_shapes and config.device == "ipu" and config.shape_steps < _LONG_HOLD:
        log.warning(
            "Each change of shape reloads the IPUs and restarts the loader, so use --shape_steps %d or more.",
            _LONG_HOLD,
        )
    if method.teacher_pairs() and (short := -config.ema_every % config.device_iterations):
        log.info("The teacher is updated between calls of the device, so every %d steps.", config.ema_every + short)
