"""Finding what a training command continues from, and making sure that it overwrites nothing."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

from maskwork.config.schema.execution import RunSettings
from maskwork.config.schema.tasks import STARTING_WEIGHTS, Config
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import Checkpoint, list_checkpoints, newest_checkpoint, read_checkpoint, step_of
from maskwork.errors import Problems, UserError
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.prepare.settings import OF_THE_MACHINE, schemas

log = logging.getLogger(__name__)

_QUIET = {*RunSettings.model_fields, "cache_dir", "cache_size", "eval_samples", "max_bad_share", "generated_classes"}
_MENTIONED = {
    *OF_THE_MACHINE,
    *(LayoutSettings.model_fields.keys() - {"target", "ignore_value", "mask_threshold", "fill_boxes"}),
    "data_path",
    "memory_cache",
    "epochs",
    "max_steps",
    "teacher",
    "best_by",
}


def output_of(config: RunSettings) -> Path | None:
    if config.output:
        return Path(config.output).expanduser()
    named = Path(config.resume).expanduser() if isinstance(config.resume, str) else None
    return run_folder.run_of(named) if named and not named.is_file() else None


def can_replace(config: Config) -> bool:
    """Whether the output holds a run that this one neither continues nor reads."""
    if config.resume or not (output := output_of(config)) or not run_folder.task_in(output):
        return False
    models = (getattr(config, name, None) for name in (STARTING_WEIGHTS[config.task], "teacher"))
    runs = (run_folder.run_of(Path(model).expanduser()) for model in models if model)
    return not any(run and run.samefile(output) for run in runs)


def check_output(config: Config) -> None:
    output = output_of(config)
    if output is None:
        if config.resume is True:
            raise UserError("--resume needs --output RUN, or a checkpoint after the flag.")
    elif output.exists() and not output.is_dir():
        raise UserError(f"output {output} is a file. Name a folder.")
    elif (output / run_folder.CONFIG).exists() and not run_folder.run_of(output):
        raise UserError(
            f"{output / run_folder.CONFIG} is not a run's, and would be overwritten. Choose another --output."
        )
    elif (output / run_folder.MODEL).exists() and not list_checkpoints(output):
        raise UserError(f"{output} holds a finished model but no checkpoint to continue from. Choose another --output.")
    elif run_folder.holds_run(output) and not config.resume:
        can_continue = run_folder.task_in(output) in (None, config.task)
        cure = "Add --resume to continue it, or choose" if can_continue else "Choose"
        raise UserError(f"{output} already holds a run. {cure} another --output.")


def find_checkpoint(config: Config) -> Checkpoint | None:
    output = output_of(config)
    if not config.resume:
        return None
    if not isinstance(config.resume, str):
        if output and not run_folder.holds_run(output) and (foreign := next(output.glob("*.pth"), None)):
            raise _not_ours(config, foreign)
        return newest_checkpoint(output) if output else None
    named = run_folder.as_graphcore_names_it(Path(config.resume).expanduser())
    if not named.exists():
        raise UserError(f"The checkpoint {named} does not exist.")
    run = run_folder.run_of(named)
    if named.is_dir():
        checkpoint = newest_checkpoint(run) if run else None
    else:
        checkpoint = read_checkpoint(named) if named.suffix == ".safetensors" else None
    if checkpoint is None:
        raise _not_ours(config, named)
    if output and (newest := list_checkpoints(output)[-1:]):
        is_own = run is not None and run.resolve() == output.resolve()
        if not is_own or (named.is_file() and step_of(newest[0]) > checkpoint.progress.step):
            raise UserError(
                f"Resuming from {named} would overwrite work in {output}. Give --resume alone to continue that run, "
                "or choose a new --output."
            )
    return checkpoint


def _not_ours(config: Config, path: Path) -> UserError:
    flag = f"--{STARTING_WEIGHTS[config.task]}"
    return UserError(
        f"{path} is no maskwork checkpoint to resume from. To start a run from weights, use {flag} instead."
    )


def checkpoints_in_output(config: RunSettings) -> list[Path]:
    output = output_of(config)
    return list_checkpoints(output) if output else []


def check_continues(job: Job, checkpoint: Checkpoint) -> None:
    problems, progress = Problems(), checkpoint.progress
    _check_settings(job.stored_settings(), progress.settings, problems)
    if progress.fingerprint != job.splits.train.fingerprint:
        problems.add(
            f"The training data has changed: it had {progress.samples} samples and now has {len(job.splits.train)}, "
            "with other names, labels or splits. Put it back as it was, or start a new run from this one's weights."
        )
    now, then = job.spec.teacher, checkpoint.weights.spec.teacher
    if now and then and now.digest != then.digest:
        problems.add(
            "The teacher does not have the weights that this run began with. Give that "
            "--teacher, or start a new run with --init_from."
        )
    if progress.step > job.feed.steps:
        problems.add(f"The run is at step {progress.step}, past the {job.feed.steps} steps that are now asked for.")
    if len(set(job.group.gather(progress.step))) > 1:
        problems.add("The processes see different checkpoints. Put the run folder on a file system that they share.")
    problems.raise_any()
    if progress.notice:
        log.info("%s", progress.notice)


def _check_settings(now: Mapping[str, Any], stored: Mapping[str, Any], problems: Problems) -> None:
    """Say what differs from the `stored` settings, and refuse whatever would alter the result unannounced."""
    if stored.get("task") != now["task"]:
        problems.add(
            f"The run to resume is a {stored.get('task')} run, not a {now['task']} one. Leave out --resume, and "
            "choose another --output."
        )
        return
    # A setting that came later either cannot bear on the run, or was not given.
    fields = schemas()[now["task"]].model_fields
    stored = {**{name: None for name, field in fields.items() if field.default is None}, **stored}
    changed = {
        name: f"{name} was {stored[name]} and is now {now[name]}"
        for name in now
        if stored.get(name, now[name]) != now[name]
    }
    if {stored["target"], now["target"]} <= {None, "class"}:
        changed.pop("target", None)
    if str(stored.get("device")).startswith("ipu") != now["device"].startswith("ipu"):
        problems.add(
            f"{changed.pop('device')}, and an optimiser's state cannot move between an IPU and other hardware. "
            f"Start a new run from these weights: give --{STARTING_WEIGHTS[now['task']]} in place of --resume, and "
            "another --output."
        )
    new_length = bool(changed.keys() & {"epochs", "max_steps"})
    allowed = _MENTIONED | ({"warmup_epochs"} if new_length else set())
    if refused := [text for name, text in changed.items() if name not in allowed | _QUIET]:
        problems.add(
            f"Resuming would alter the result: {'; '.join(refused)}. Put the old values back, or start a new run in "
            "another --output, without --resume."
        )
    elif mentioned := [text for name, text in changed.items() if name in allowed]:
        log.info("%s.%s", "; ".join(mentioned), " The schedules now span the new length." if new_length else "")
