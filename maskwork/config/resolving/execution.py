"""Laying a model out on a machine: its precision, its pipeline and its replicas."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from maskwork.config.resolving.batch import BatchLayout, resolve_batch
from maskwork.config.resolving.pipeline import Placement, check_pipeline, even_pipeline
from maskwork.config.schema.execution import IpuSettings, TorchSettings
from maskwork.config.schema.tasks import ExecutionConfig, TrainConfig
from maskwork.errors import Problems, UserError
from maskwork.files import cache_folder

log = logging.getLogger(__name__)

_DEFAULT_IPUS = 4
_INFERENCE_BATCH = {"cpu": 32, "cuda": 64, "ipu": 4, "ipu_model": 4}
_MAX_IPUS_PER_PROCESS = 64
_LARGEST_HALF = 65504
# A dynamic scale halves at each overflow but takes thousands of steps to double, so it starts high. At the IPU's fixed
# 128 and a batch of 4,096, a seventh of an MAE encoder's gradients would be zero.
_FIRST_DYNAMIC_SCALE = 65536.0


class Machine(NamedTuple):
    """What was found out about the hardware and the launcher."""

    device: str
    precision: str  # the fastest that the device has natively
    cores: int = 1  # for this process
    processes: int = 1
    replicas: int | None = None  # over all processes, where the launcher decides it

    def workers(self, asked: int | None) -> int:
        """On a CPU the workers take their cores from the model, and a small machine has none to spare."""
        spare = self.cores // 5 if self.device in ("cpu", "ipu_model") else min(self.cores - 1, 64)
        return spare if asked is None else asked


class Execution(NamedTuple):
    """All that a back end is told about where and how to run a model."""

    device: str
    precision: str
    masking: str
    device_masks: bool
    loss_scale: float
    workers: int
    cache_dir: Path
    placement: Placement
    batch: BatchLayout
    torch: TorchSettings
    ipu: IpuSettings
    seed: int
    synthetic: bool  # whether one resident batch stands in for the data
    fastest: bool = False  # whether a frozen model may take a faster precision, once that has been checked
    checked: str | None = None  # the precision that came of that

    @property
    def on_ipu(self) -> bool:
        return self.device.startswith("ipu")

    @property
    def products(self) -> str:
        """The precision of a frozen model's linear layers."""
        return self.checked or self.precision

    def settled(self, checked: str | None) -> Execution:
        return self._replace(fastest=False, checked=checked)

    @property
    def replays(self) -> bool:
        return self.torch.cuda_graphs and self.device == "cuda"

    def as_settings(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "precision": self.precision,
            "masking": self.masking,
            "loss_scale": self.loss_scale,
            "num_workers": self.workers,
            "pipeline": list(self.placement.pipeline) or None,
            "ipus": self.placement.devices,
            "replica": self.batch.replicas,
            "batch_size": self.batch.size,
            "gradient_accumulation_count": self.batch.accumulation,
            "global_batch_size": self.batch.total,
        }


def resolve_execution(
    config: ExecutionConfig, depths: Sequence[int], machine: Machine, problems: Problems
) -> Execution:
    """After a mistake the plainest layout stands in, so that later checks can still report theirs."""
    on_ipu = machine.device.startswith("ipu")
    if on_ipu and config.precision == "bfloat16":
        problems.add("An IPU has no bfloat16. Use --precision float16 or float32.")
    placement, replicas = Placement(), 1
    with problems.collect():
        placement, replicas = _place(config, depths, machine)
    if config.cuda_graphs and machine.device == "cuda" and (placement.pipeline or config.activation_checkpointing):
        problems.add("cuda_graphs cannot record a pipeline or activation_checkpointing. Leave one of them out.")
    if config.batch_size == "auto" and (on_ipu or placement.pipeline):
        problems.add("batch_size auto needs the whole model on one CPU or GPU. Give a number; `maskwork plan` helps.")
    if isinstance(config, TrainConfig):
        batch, seed, synthetic = BatchLayout(config.global_batch_size or 1), config.seed, config.synthetic_data
        with problems.collect():
            batch = resolve_batch(config, replicas, placement.least_accumulation, on_ipu)
    else:
        size = config.micro_batch or _INFERENCE_BATCH[machine.device]
        batch, seed, synthetic = BatchLayout(size, 1, replicas, config.device_iterations if on_ipu else 1), 0, False
    precision = machine.precision if config.precision in ("auto", "fastest") else config.precision
    finds_scale = precision == "float16" and not on_ipu and "loss_scale" not in config.model_fields_set
    return Execution(
        device=machine.device,
        precision=precision,
        masking=("matmul" if on_ipu else "gather") if config.masking == "auto" else config.masking,
        device_masks=config.device_masks,
        loss_scale=_FIRST_DYNAMIC_SCALE if finds_scale else config.loss_scale,
        workers=machine.workers(config.num_workers),
        cache_dir=cache_folder(config.cache_dir),
        placement=placement,
        batch=batch,
        torch=config.part(TorchSettings),
        ipu=config.part(IpuSettings),
        seed=seed,
        synthetic=synthetic,
        fastest=config.precision == "fastest" and not (on_ipu or isinstance(config, TrainConfig)),
    )


def _place(config: ExecutionConfig, depths: Sequence[int], machine: Machine) -> tuple[Placement, int]:
    """One replica's placement, and the replicas over all processes."""
    pipeline, on_ipu = config.pipeline, machine.device.startswith("ipu")
    if pipeline == "auto" or (pipeline is None and config.ipus not in (None, 1)):
        spare = min(_DEFAULT_IPUS, depths[0]) if on_ipu else max(1, machine.processes // (config.replica or 1))
        pipeline = even_pipeline(depths, config.ipus or spare)
    if pipeline is not None:
        check_pipeline(pipeline, depths)
    devices = len(pipeline) // len(depths) if pipeline else 1
    if config.ipus and config.ipus != devices:
        log.info("ipus %d is not used: the pipeline has %d devices.", config.ipus, devices)
    if on_ipu:
        replicas = _ipu_replicas(config, devices, machine)
    elif machine.processes == 1:
        if devices > 1 or config.replica not in (None, 1):
            log.info("One process runs the whole model and the whole batch; pipeline and replica need torchrun here.")
        devices = replicas = 1
    else:
        replicas = config.replica or max(1, machine.processes // devices)
        if replicas * devices != machine.processes:
            raise UserError(
                f"{replicas} replicas of {devices} devices need {replicas * devices} processes, and there are "
                f"{machine.processes}. Start that many, or change --replica or --pipeline."
            )
    if not pipeline or devices == 1:
        return Placement(), replicas
    return Placement(tuple(pipeline), devices, ipu_pipeline=on_ipu and not config.sharded), replicas


def _ipu_replicas(config: ExecutionConfig, devices: int, machine: Machine) -> int:
    replicas = machine.replicas or config.replica or 1
    if machine.replicas and config.replica not in (None, replicas):
        log.info("replica %d is not used: poprun started %d replicas.", config.replica, replicas)
    own = replicas // machine.processes
    if machine.device == "ipu" and (own & (own - 1) or own * machine.processes != replicas):
        fewer = machine.processes * 2 ** (max(1, own).bit_length() - 1)
        raise UserError(
            f"PopART refuses {replicas} replicas: IPUs are reserved in powers of two, which the replicas of each of "
            f"the {machine.processes} instance(s) must divide. Use --replica {fewer} or {2 * fewer}."
        )
    half = config.precision != "float32"
    if config.fp_exceptions and half and config.loss_scale > _LARGEST_HALF and isinstance(config, TrainConfig):
        raise UserError(
            f"fp_exceptions stops at any overflow, and at loss_scale {config.loss_scale:.0f} even a healthy run's "
            "float16 gradients overflow. Add --loss_scale 128 while you look for the fault."
        )
    if machine.device == "ipu_model":
        if replicas > 1:
            raise UserError(f"The IPU Model cannot run {replicas} replicas. Use --replica 1.")
        if config.optimizer_offchip:
            raise UserError("The IPU Model has no off-chip memory. Use --no_optimizer_offchip.")
    if devices * own > _MAX_IPUS_PER_PROCESS:
        most = 2 ** (max(1, _MAX_IPUS_PER_PROCESS // devices).bit_length() - 1) * machine.processes
        raise UserError(
            f"One process can drive {_MAX_IPUS_PER_PROCESS} IPUs, not {devices * own}. "
            f"Use --replica {most}, or more instances under poprun."
        )
    if len(config.memory_proportion) not in (1, devices):
        raise UserError(f"memory_proportion takes one value, or one for each of the {devices} IPUs.")
    if config.use_als and not half:
        raise UserError("use_als scales float16 gradients. Use --precision float16, or --no_use_als.")
    if config.ipu_version not in (1, 2, 21):
        raise UserError(f"ipu_version cannot be {config.ipu_version}: it is 1, 2 or 21.")
    return replicas
