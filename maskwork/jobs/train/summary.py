"""What a training command says at its start and at its end."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.config.schema.tasks import VALIDATION_SHARE, FinetuneConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.backends.base import Backend
from maskwork.core.run import run_folder
from maskwork.core.run.trainer import Trainer
from maskwork.datasets.sources.splitting.division import as_split
from maskwork.errors import UserError
from maskwork.jobs.prepare.job import Job
from maskwork.notices import notices_off
from maskwork.tasks import task_of
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_NEAR_CHANCE, _FEWEST_STEPS = 0.85, 20


def announce(job: Job, backend: Backend, step: int, path: Path | None) -> None:
    execution, batch = job.execution, job.execution.batch
    kind = task_of(job.spec).noun if job.spec.target else job.config.method
    parameters = sum(parameter.numel() for parameter in backend.method.parameters() if parameter.requires_grad)
    log.info(
        f"{kind}: {parameters:,} parameters on {execution.device} in "
        f"{execution.precision}; {pluralise(len(job.splits.train), 'sample')}; {pluralise(job.feed.steps, 'step')} of "
        f"{batch.total} ({batch.size} x {batch.accumulation} accumulated x {batch.replicas} replicas) at a peak "
        f"learning rate of {job.schedule.peak_lr:.3g}."
    )
    if path:
        log.info(f"Resuming {path} at step {step}." if step else f"The run is in {path}.")


def summarise(job: Job, trainer: Trainer, path: Path | None, status: str) -> dict[str, Any]:
    progress = trainer.progress
    losses = {} if job.execution.synthetic else {"first_loss": progress.first_loss, "final_loss": progress.last_loss}
    earlier = run_folder.read_summary(path) if path and not trainer.meter.laps else {}
    return {
        "task": job.method.task,
        "status": status,
        "output": str(path) if path else None,
        "device": job.execution.device,
        "steps": progress.step,
        **losses,
        **{name: earlier.get(name, value) for name, value in trainer.meter.steady().items()},
        "compile_seconds": trainer.backend.compile_seconds,
        **({"left_out": trainer.backend.left_out} if trainer.backend.left_out else {}),
        "skipped_steps": [number + 1 for number in progress.skipped_steps],
        "data_fingerprint": job.splits.train.fingerprint,
        "bad_files": job.feed.bad_files.names(),
        "next": _next_command(job, path, status) if path else None,
    }


def warn_of_chance(job: Job, run: Path) -> list[str]:
    """By the losses that were logged in the last quarter of the run."""
    config, steps, lines = job.config, job.feed.steps, run_folder.read_lines(run / run_folder.METRICS)
    losses = [line["loss"] for line in lines if 4 * line["step"] > 3 * steps and line.get("loss") is not None]
    if not (isinstance(config, FinetuneConfig) and losses) or steps < _FEWEST_STEPS:
        return []
    loss = statistics.mean(losses)
    chance = task_of(job.spec).chance_loss(job.splits.train.targets, config.smoothing, config.balance)
    if chance is None or loss < _NEAR_CHANCE * chance:
        return []
    return [
        f"The training loss, {loss:.3g}, has barely left that of guessing, {chance:.3g}, so the model has learned "
        "little. Train for longer or at another --lr, check the labels, or try `maskwork fit`."
    ]


def _has_labels_to_learn(job: Job) -> bool:
    names, division = job.splits.train.targets.names, job.division
    if division is None or not names:
        return bool(names)
    with contextlib.suppress(UserError), notices_off():
        return bool(as_split(division.catalog, VALIDATION_SHARE))
    return False


def _next_command(job: Job, path: Path, status: str) -> str:
    task, data_path = job.method.task, job.data_path
    run = run_word(path)
    data = ["--generated_data"] if job.config.generated_data else ["--data_path", data_path or "FOLDER"]
    if status == "interrupted":
        words = [task, "--output", run, "--resume"]
    elif task == "finetune":
        words = ["evaluate", run, *data]
    else:
        data = data if _has_labels_to_learn(job) else ["--data_path", "LABELLED_FOLDER"]
        words = ["fit", run, *data] if job.method.adapts else ["finetune", "--finetune", run, *data]
        for name, value in job.config.part(LayoutSettings):
            if value != LayoutSettings.model_fields[name].default and data_path in data:
                words += [f"--{name}", *map(str, np.ravel(value))]
    return command_line(*words)


def run_word(path: Path) -> str:
    return os.path.join(".", path) if str(path).startswith("-") else str(path)


def command_line(*words: str) -> str:
    launcher = [os.environ["MASKWORK_LAUNCHER"]] if "MASKWORK_LAUNCHER" in os.environ else []  # setup.sh sets it
    return shlex.join([*launcher, "maskwork", *words])
