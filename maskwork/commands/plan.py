"""`plan`: how a run would be laid out, found without an SDK, hardware or data."""

from __future__ import annotations

import logging
import os
import sys
from pathlib import Path
from typing import Any, Mapping, Sequence

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.ipu import memory
from maskwork.core.backends.ipu.launch import poprun_command
from maskwork.core.backends.ipu.placement import Stage, reserved_ipus, stages_of
from maskwork.core.measure.costs import Cost
from maskwork.errors import Problems, UserError
from maskwork.jobs.models import views_of
from maskwork.jobs.prepare.costs import costs_of
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.prepare.prepare_job import prepare_job
from maskwork.jobs.prepare.recipes import load_recipe

log = logging.getLogger(__name__)

_ROOMY = 0.7  # of an IPU's memory; above it little is left for all that the estimate leaves out


def plan(config: str | Path | None = None, *, hosts: Sequence[str] = (), **settings: Any) -> dict[str, Any]:
    """The stages, the load of each IPU, the graphs, the batch and the rate. `settings` are the flags of the task.

    With `--device auto` the plan is for IPUs. The data is looked at only if it is there, to count the steps.
    With `hosts`, `command` starts the run on them.
    """
    hosts = (hosts if isinstance(hosts, str) else ",".join(hosts)).replace(",", " ").split()
    job = _job(config, settings, max(1, len(hosts)))
    if hosts and job.execution.device != "ipu":
        raise UserError(f"hosts is for IPU pods, and the device is {job.execution.device}. Add --device ipu.")
    execution = job.execution
    method, costs = costs_of(execution, job.method, job.spec, job.feed.plan.menu.shapes, job.maskers)
    stages = stages_of(method, execution.placement)
    devices = [_device(number, stages, costs, execution) for number in range(execution.placement.devices)]
    capacity = memory.CAPACITY[execution.ipu.ipu_version] if execution.on_ipu else None
    fullest = max(devices, key=lambda device: device["memory_bytes"])
    if capacity and fullest["memory_bytes"] > _ROOMY * capacity:
        log.warning(
            f"IPU {fullest['device']} would be {fullest['memory_bytes'] / capacity:.0%} full before code and scratch "
            "space. Lower --batch_size, add --rts or --optimizer_offchip, or add IPUs with --pipeline auto --ipus N."
        )
    shown = ("task", "device", "precision", "pipeline", "batch_size", "gradient_accumulation_count", "replica", "lr")
    return {
        **job.config.model_dump(include={*shown, "global_batch_size"}, warnings=False),
        "least_accumulation": execution.placement.least_accumulation,
        "steps": job.feed.steps if job.data_path else None,
        "parameters": sum(cost.trained for cost in costs.values()),
        "ipus": reserved_ipus(execution, execution.batch.replicas) if execution.on_ipu else 0,
        "stages": [{"device": stage.ipu, "segments": [s.name for s in stage.segments]} for stage in stages],
        "devices": devices,
        "ipu_memory_bytes": capacity,
        "memory_method": memory.HOW,
        "graphs": _graphs(job),
        "command": poprun_command(hosts, execution, _program(job, config, settings)) if hosts else None,
    }


def _program(job: Job, source: str | Path | None, settings: Mapping[str, Any]) -> list[str]:
    words = [sys.executable, "-m", "maskwork", job.method.task]
    for name, value in {"config": source, **settings, "device": "ipu"}.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words.append(f"--{name}" if value is True else f"--{name}={value}")
    return words


def _job(source: str | Path | None, settings: Mapping[str, Any], instances: int) -> Job:
    problems = Problems()
    for_ipus = {**settings, "device": "ipu"} if not source and settings.get("device", "auto") == "auto" else settings
    config, _, start = load_recipe(None, source, for_ipus, problems)
    update: dict[str, Any] = {"device": "ipu"} if config.device == "auto" else {}
    if instances > 1 and not config.replica:
        update["replica"] = instances
    has_data = bool(config.data_path) and (
        not isinstance(config.data_path, str) or os.path.exists(os.path.expanduser(config.data_path))
    )
    if not has_data:
        if config.data_path:
            log.info("%s is not here, so the plan is made without it.", config.data_path)
        update.update(data_path=None, generated_data=True, memory_cache=False)
    options: dict[str, Any] = {"needs_hardware": False, "cycle": not has_data, "start": start, "instances": instances}
    return prepare_job(config.replace(**update), settings, problems, **options)


def _device(number: int, stages: Sequence[Stage], costs: Mapping[str, Cost], execution: Execution) -> dict[str, Any]:
    own = [costs[segment.name] for stage in stages if stage.ipu == number for segment in stage.segments]
    parts = memory.estimate(number, stages, costs, execution)
    return {
        "device": number,
        "parameters": sum(cost.trained for cost in own),
        "arithmetic_share": sum(cost.flops for cost in own) / sum(cost.flops for cost in costs.values()),
        "memory_bytes": sum(parts),
        "memory": parts._asdict(),
    }


def _graphs(job: Job) -> list[dict[str, Any]]:
    pieces = job.execution.batch.micro_batches
    graphs = [
        {"use": "training", "shape": str(shape), "batch_size": shape.batch // pieces, "global_batch_size": shape.batch}
        for shape in job.feed.shapes
    ]
    if job.spec.target and not job.execution.synthetic:
        shape, size = str(views_of(job.spec.encoder).shape), job.execution.batch.size
        graphs.append({"use": "validation", "shape": shape, "batch_size": size, "global_batch_size": None})
    return graphs
