"""Choosing the hardware. The IPU back end, and so poptorch, is imported only once an IPU is in question."""

from __future__ import annotations

import importlib.util
import logging

import torch

from maskwork.config.resolving.execution import Execution, Machine
from maskwork.config.resolving.limits import machine_cores, usable_cores
from maskwork.config.schema.tasks import ExecutionConfig, InferenceSettings
from maskwork.core.backends.base import Backend, Group
from maskwork.core.backends.pytorch.backend import PyTorchBackend
from maskwork.core.backends.pytorch.capabilities import missing_kernels, native_precision
from maskwork.core.backends.pytorch.group import join_processes
from maskwork.core.methods.base import Method
from maskwork.core.optim.schedule import Schedule
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def host_device(wanted: str = "auto") -> str:
    """CUDA or the CPU."""
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("torch finds no CUDA device here. Check the driver and torch's build, or use --device cpu.")
    if wanted == "cpu" or not torch.cuda.is_available():
        return "cpu"
    if cause := missing_kernels():
        if wanted == "cuda":
            raise UserError(cause)
        log.warning("%s The CPU is used instead.", cause)
    return "cpu" if cause else "cuda"


def choose_device(config: ExecutionConfig | InferenceSettings) -> str:
    """Asking for an IPU never falls back to anything else, and `auto` never takes the simulator."""
    if config.on_ipu or (config.device == "auto" and (config.compile_only or importlib.util.find_spec("poptorch"))):
        from maskwork.core.backends.ipu import sdk

        if config.on_ipu or config.compile_only:
            sdk.require(config)
            return config.device if config.on_ipu else "ipu"
        if sdk.has_hardware():
            return "ipu"
    return host_device(config.device)


def join_group(device: str) -> Group:
    """The processes that torchrun, Slurm or poprun started together."""
    if device.startswith("ipu"):
        from maskwork.core.backends.ipu.pod import join_instances

        return join_instances()
    return join_processes(device)


def describe_machine(device: str, group: Group) -> Machine:
    # A launcher may have shared the cores out already.
    cores = min(usable_cores(), machine_cores() // group.local_size)
    precision = "float16" if device.startswith("ipu") else native_precision(device)
    # The first process decides, since processes on unlike machines must still agree.
    return Machine(device, group.gather(precision)[0], max(1, cores), group.size, group.replicas)


def open_backend(method: Method, execution: Execution, group: Group, schedule: Schedule | None = None) -> Backend:
    if execution.on_ipu:
        from maskwork.core.backends.ipu.backend import IpuBackend

        return IpuBackend(method, execution, group, schedule)
    return PyTorchBackend(method, execution, group, schedule)
