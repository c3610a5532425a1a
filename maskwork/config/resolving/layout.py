"""Laying a run out on a machine: its pipeline, its replicas, and how the global batch is split among them."""

from __future__ import annotations

import logging
import math
from typing import Any, NamedTuple, Sequence, TypeVar

from maskwork.config.resolving.pipeline import check_pipeline, even_pipeline, stage_count
from maskwork.config.schema.tasks import ExecutionConfig, TrainConfig
from maskwork.errors import UserError

log = logging.getLogger(__name__)

_E = TypeVar("_E", bound=ExecutionConfig)
_T = TypeVar("_T", bound=TrainConfig)

DEFAULT_BATCH = 64
DEFAULT_IPUS = 4
_MAX_IPUS_PER_PROCESS = 64


class Machine(NamedTuple):
    """What was found out about the hardware and the launcher."""

    device: str  # never "auto"
    precision: str  # the fastest that the device has natively
    cores: int = 1  # for this process
    processes: int = 1
    replicas: int | None = None  # over all processes, where the launcher decides it


def default_workers(machine: Machine) -> int:
    """On a CPU the workers take their cores from the model, and a small machine has none to spare."""
    return machine.cores // 5 if machine.device in ("cpu", "ipu_model") else min(machine.cores - 1, 64)


def resolve_device_settings(config: _E, machine: Machine) -> _E:
    config = config.model_copy(update={"device": machine.device})
    if config.on_ipu and config.precision == "bfloat16":
        raise UserError("An IPU has no bfloat16. Use --precision float16 or float32.")
    return config.model_copy(
        update={
            "precision": machine.precision if config.precision == "auto" else config.precision,
            "masking": ("matmul" if config.on_ipu else "gather") if config.masking == "auto" else config.masking,
            "num_workers": default_workers(machine) if config.num_workers is None else config.num_workers,
        }
    )


def resolve_placement(config: _E, depths: Sequence[int], machine: Machine) -> _E:
    """Settle `pipeline` (a list, or None), `ipus` (devices per replica) and `replica` (over all processes)."""
    pipeline = config.pipeline
    if pipeline == "auto" or (pipeline is None and (config.ipus or 1) > 1):
        spare = min(DEFAULT_IPUS, depths[0]) if config.on_ipu else max(1, machine.processes // (config.replica or 1))
        pipeline = even_pipeline(depths, config.ipus or spare)
    if pipeline is not None:
        check_pipeline(pipeline, depths)
    devices = len(pipeline) // len(depths) if pipeline else 1
    if config.ipus and config.ipus != devices:
        log.info("ipus %d is not used: the pipeline has %d devices.", config.ipus, devices)
    if config.on_ipu:
        replicas = _ipu_replicas(config, devices, machine)
    elif machine.processes == 1:
        if devices > 1 or (config.replica or 1) > 1:
            log.info("One process runs the whole model and the whole batch; pipeline and replica need torchrun here.")
        devices = replicas = 1
    else:
        replicas = config.replica or max(1, machine.processes // devices)
        if replicas * devices != machine.processes:
            raise UserError(
                f"{replicas} replicas of {devices} devices need {replicas * devices} processes, and there are "
                f"{machine.processes}. Start that many, or change --replica or --pipeline."
            )
    return config.model_copy(
        update={"pipeline": pipeline if devices > 1 else None, "ipus": devices, "replica": replicas}
    )


def _ipu_replicas(config: ExecutionConfig, devices: int, machine: Machine) -> int:
    replicas = machine.replicas or config.replica or 1
    if machine.replicas and config.replica not in (None, replicas):
        log.info("replica %d is not used: poprun started %d replicas.", config.replica, replicas)
    if config.device == "ipu_model":
        if replicas > 1:
            raise UserError(f"The IPU Model cannot run {replicas} replicas. Use --replica 1.")
        if config.optimizer_offchip:
            raise UserError("The IPU Model has no off-chip memory. Use --no_optimizer_offchip.")
    if devices * replicas // machine.processes > _MAX_IPUS_PER_PROCESS:
        raise UserError(
            f"One process can drive {_MAX_IPUS_PER_PROCESS} IPUs, not {devices * replicas // machine.processes}. "
            f"Use --replica {_MAX_IPUS_PER_PROCESS // devices * machine.processes}, or more instances under poprun."
        )
    if len(config.memory_proportion) not in (1, devices):
        raise UserError(f"memory_proportion takes one value, or one for each of the {devices} IPUs.")
    if config.use_als and config.precision != "float16":
        raise UserError("use_als scales float16 gradients. Add --half, or use --no_use_als.")
    if config.ipu_version not in (1, 2, 21):
        raise UserError(f"ipu_version cannot be {config.ipu_version}: it is 1, 2 or 21.")
    return replicas


def least_accumulation(config: ExecutionConfig) -> int:
    """An IPU pipeline of N stages needs 2N - 1 micro-batches to fill and drain."""
    if not config.on_ipu or config.sharded or not isinstance(config.pipeline, list):
        return 1
    return 2 * stage_count(config.pipeline, config.ipus or 1) - 1


def resolve_batch(config: _T, replicas_asked: int | None) -> _T:
    """Settle the micro-batch, accumulation, global batch and rate. `config` has its placement resolved."""
    assert config.replica is not None
    micro, accumulation, total = config.batch_size, config.gradient_accumulation_count, config.global_batch_size
    replicas, least = config.replica, least_accumulation(config)
    if total is None or (micro and accumulation):
        # One process that stands in for several replicas keeps their global batch, and so their result.
        counted = replicas if config.on_ipu else replicas_asked or replicas
        micro = micro or DEFAULT_BATCH
        product = micro * (accumulation or least) * counted
        if total not in (None, product):
            log.info("The global batch is %d, not %d, because gradient_accumulation_count is given.", product, total)
        total, accumulation = product, None
    accumulation = _accumulation(total, replicas, micro, accumulation, least)
    update: dict[str, Any] = {
        "global_batch_size": total,
        "gradient_accumulation_count": accumulation,
        "batch_size": total // (replicas * accumulation),
        "lr": config.blr * total / 256 if config.lr is None else config.lr,
    }
    return config.model_copy(update=update)


def _accumulation(total: int, replicas: int, micro: int | None, given: int | None, least: int) -> int:
    share, odd = divmod(total, replicas)
    if odd:
        raise UserError(
            f"A global batch of {total} cannot be shared by {replicas} replicas. "
            f"--global_batch_size {(share + 1) * replicas} can."
        )
    counts = _divisors(share)
    if micro and share % micro:
        unit = micro * replicas
        raise UserError(
            f"batch_size {micro} does not divide the {share} samples that a replica has of a global batch of {total}. "
            f"Use --batch_size {_closest(counts, micro)}, or --global_batch_size {math.ceil(total / unit) * unit}."
        )
    if given and share % given:
        raise UserError(
            f"gradient_accumulation_count {given} does not divide the {share} samples that a replica has of a global "
            f"batch of {total}. Use {_closest(counts, given)}."
        )
    count = given or (share // micro if micro else next((n for n in counts if n >= least), share))
    if count < least:
        raise UserError(
            f"A pipeline of {(least + 1) // 2} stages needs at least {least} micro-batches a step, and has {count}. "
            f"Use --batch_size {share // count} --gradient_accumulation_count {least}, or more."
        )
    return count


def check_shapes(config: TrainConfig, batches: Sequence[int]) -> None:
    """`batches` has the global batch of every shape."""
    assert config.replica and config.gradient_accumulation_count
    pieces = config.replica * config.gradient_accumulation_count
    if any(batch % pieces for batch in batches):
        raise UserError(
            f"The global batches {sorted(set(batches))} cannot all be split into {pieces} micro-batches. Use "
            f"--batch_multiple {pieces * config.batch_multiple // math.gcd(pieces, config.batch_multiple)}, or a "
            f"split whose replicas times accumulation divide {config.batch_multiple}."
        )
    if config.on_ipu and len(batches) > 1 and config.shape_steps % config.device_iterations:
        works = math.ceil(config.shape_steps / config.device_iterations) * config.device_iterations
        raise UserError(f"One call of an IPU has one shape and device_iterations steps. Use --shape_steps {works}.")


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _closest(values: Sequence[int], wanted: int) -> str:
    return " or ".join(str(n) for n in sorted(sorted(values, key=lambda n: abs(n - wanted))[:2]))
