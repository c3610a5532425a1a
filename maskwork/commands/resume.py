"""Finding what a training command continues from, and making sure that it overwrites nothing."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping

from maskwork.commands.job import Job
from maskwork.config.resuming import check_resumable
from maskwork.config.tasks import Config
from maskwork.config.yaml_file import read_yaml
from maskwork.core import run_folder
from maskwork.core.checkpoints import Checkpoint, list_checkpoints, newest_checkpoint, read_checkpoint, step_of
from maskwork.core.weights import is_model_file
from maskwork.errors import Problems, UserError


def stored_config(settings: Mapping[str, Any]) -> Path | None:
    """The settings of the run that is to be resumed, for a command that names no --config."""
    resume = settings.get("resume")
    if str(resume).lower() in ("none", "false", "no", "off", "0"):
        return None
    named = Path(resume).expanduser() if isinstance(resume, (str, os.PathLike)) else None
    places = [named, named.parent.parent] if named and named.exists() else [settings.get("output")]
    paths = [Path(place).expanduser() / run_folder.CONFIG for place in places if place]
    return next((path for path in paths if os.path.isfile(path)), None)


def output_of(config: Config) -> Path | None:
    if config.output:
        return Path(config.output).expanduser()
    named = Path(config.resume).expanduser() if isinstance(config.resume, str) else None
    return named if named and named.is_dir() else None


def check_output(config: Config) -> None:
    output = output_of(config)
    if output is None:
        if config.resume is True:
            raise UserError("--resume needs --output RUN, or a checkpoint after the flag.")
    elif output.exists() and not output.is_dir():
        raise UserError(f"output {output} is a file. Name a folder.")
    elif run_folder.holds_run(output) and not config.resume:
        raise UserError(f"{output} already holds a run. Add --resume to continue it, or choose another --output.")
    elif (stored := output / run_folder.CONFIG).exists() and "format_version" not in read_yaml(stored):
        raise UserError(f"{stored} is not a run's, and would be overwritten. Choose another --output.")
    elif (output / run_folder.MODEL).exists() and not list_checkpoints(output):
        raise UserError(f"{output} holds a finished model but no checkpoint to continue from. Choose another --output.")


def find_checkpoint(config: Config) -> Checkpoint | None:
    output = output_of(config)
    if not isinstance(config.resume, str):
        return newest_checkpoint(output) if config.resume and output else None
    named = Path(config.resume).expanduser()
    if not named.exists():
        raise UserError(f"The checkpoint {named} does not exist.")
    if named.is_file() and named.suffix != ".safetensors" and not is_model_file(named):
        flag = "--finetune" if config.task == "finetune" else "--init_from"
        raise UserError(f"{named} is not a maskwork checkpoint. To start from its weights, use {flag} {named}")
    checkpoint = newest_checkpoint(named) if named.is_dir() else read_checkpoint(named)
    if output and run_folder.holds_run(output):
        inside = output.resolve() in (named.resolve(), named.resolve().parent.parent)
        newest = named.is_dir() or not inside or step_of(list_checkpoints(output)[-1]) <= checkpoint.progress.step  # type: ignore[union-attr]
        if not (inside and newest):
            raise UserError(
                f"Resuming from {named} would overwrite work in {output}. Give --resume alone to continue that run, "
                "or choose a new --output."
            )
    return checkpoint


def check_continues(job: Job, checkpoint: Checkpoint) -> None:
    problems, progress = Problems(), checkpoint.progress
    check_resumable(job.config, progress.settings, problems)
    if progress.fingerprint != job.feed.fingerprint:
        problems.add(
            f"The training data has changed: it had {progress.samples} samples and now has {len(job.splits.train)}, "
            "with other names or labels. Put it back as it was, or start a new run from this one's weights."
        )
    if progress.step > job.feed.steps:
        problems.add(f"The run is at step {progress.step}, past the {job.feed.steps} steps that are now asked for.")
    if len(set(job.group.gather(progress.step))) > 1:
        problems.add("The processes see different checkpoints. Put the run folder on a file system that they share.")
    problems.raise_any()
