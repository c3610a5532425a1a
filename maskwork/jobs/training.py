"""A training command from start to end: its folder, its run and its summary."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shlex
import time
from pathlib import Path
from typing import Any, Mapping

from maskwork.config.loading.layers import dump_config
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.backends.base import Backend
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import Checkpoint, Progress
from maskwork.core.run.display import Display
from maskwork.core.run.failures import OutOfMemory, explaining_failures
from maskwork.core.run.trackers import Trackers, check_trackers
from maskwork.core.run.trainer import Trainer
from maskwork.core.weights.model_file import Weights, write_model_file
from maskwork.datasets.sources.discover import open_splits
from maskwork.datasets.sources.finding import Reading
from maskwork.errors import Interrupted, Notices, Problems, UserError, counted, notices_off, notices_to
from maskwork.files import locked, write_text
from maskwork.jobs import resume
from maskwork.jobs.checks import FeatureCheck, Validation, validation_feed
from maskwork.jobs.fitting import cure_for_memory
from maskwork.jobs.job import Job, prepare_job
from maskwork.jobs.recipes import Recipe

log = logging.getLogger(__name__)


def train(recipe: Recipe, problems: Problems, typed: Mapping[str, Any]) -> dict[str, Any]:
    config, checkpoint = recipe.config, None
    saves = not (config.synthetic_data or config.compile_only)
    seen = resume.checkpoints_in_output(config)
    if saves:
        with problems.collect():
            resume.check_output(config)
            checkpoint = resume.find_checkpoint(config)
    elif config.output or config.resume:
        log.info("output and resume are not used: nothing is saved with synthetic_data or compile_only.")
    check_trackers(config, problems)
    run_folder.check_log_name(config.log, problems)
    start, resumed = (checkpoint.weights, checkpoint.weights.spec.encoder) if checkpoint else (recipe.start, None)
    job = prepare_job(config, typed, problems, start=start, resumed=resumed)
    try:
        return _start(job, checkpoint, recipe.name if saves else None, seen)
    except OutOfMemory as error:
        cause = error.cause  # and not the error, whose traceback holds the back end
    raise OutOfMemory(cause, cure_for_memory(job))


def _start(job: Job, checkpoint: Checkpoint | None, name: str | None, seen: list[Path]) -> dict[str, Any]:
    """A new run's folder is called after `name`. Without one, nothing is saved."""
    with contextlib.ExitStack() as stack:
        stack.callback(job.group.close)
        stack.enter_context(explaining_failures())
        if checkpoint:
            resume.check_continues(job, checkpoint)
            job = job._replace(start=None)
        step = checkpoint.progress.step if checkpoint else 0
        path = job.group.on_writer(lambda: _claim_folder(job, name, step, seen, stack)) if name else None
        backend = job.open_backend()
        stack.callback(backend.close)
        if job.execution.ipu.compile_only:
            validation = validation_feed(job) if job.spec.classes and not job.execution.synthetic else None
            return {"task": job.method.task, "status": "compiled", **backend.compile_all(job.feed, validation)}
        return _run(job, backend, checkpoint, path)


def _claim_folder(job: Job, name: str, step: int, seen: list[Path], stack: contextlib.ExitStack) -> Path:
    """`seen` has the checkpoints that were there when the one to resume from was chosen, which was before the lock."""
    path = resume.output_of(job.run) or run_folder.new_run_path(name)
    path.mkdir(parents=True, exist_ok=True)
    stack.enter_context(locked(path / run_folder.LOCK, path))
    if job.run.output:
        resume.check_output(job.run)  # again, now that no other job can get in between
    if resume.checkpoints_in_output(job.run) != seen:
        raise UserError(f"Another job saved in {path} while this one was starting. Run the same command again.")
    write_text(path / run_folder.CONFIG, dump_config(job.settings))
    run_folder.rewind(path, step)
    if step < job.feed.steps:
        run_folder.reopen(path)
    if job.run.log:
        file = (path / Path(job.run.log).name).open("a", encoding="utf-8", errors="backslashreplace")
        stack.enter_context(notices_to(Notices(functools.partial(print, file=stack.enter_context(file), flush=True))))
    return path


def _run(job: Job, backend: Backend, checkpoint: Checkpoint | None, path: Path | None) -> dict[str, Any]:
    folder = path if job.group.is_writer else None
    settings, feed, started = job.settings, job.feed, time.monotonic()
    progress = Progress(settings=settings, fingerprint=job.splits.train.fingerprint, samples=len(job.splits.train))
    if checkpoint:
        backend.restore(checkpoint.weights.tensors, checkpoint.state)
        progress = checkpoint.progress.model_copy(update={"settings": settings})
        checkpoint.state.clear()  # the back end has its own copies now
        checkpoint.weights.tensors.clear()
    _announce(job, backend, progress.step, path)

    with Trackers(job.run, settings, folder, progress.step) as trackers:
        check = (Validation if job.spec.classes else FeatureCheck)(job, backend, folder, trackers.log)
        if checkpoint and isinstance(check, Validation) and check.best:
            check.best.take_over(Path(checkpoint.weights.origin).parent.parent, progress.step)

        def report(record: dict[str, Any]) -> None:
            display.show(record)
            trackers.log(record)

        trainer = Trainer(job.run, job.schedule, backend, feed, progress, path, report, check.during, job.is_blank)
        copy = folder / Path(job.run.log).name if folder and job.run.log else None
        unit = "clips" if job.spec.encoder.video else "images"
        with Display(progress.step, feed.steps, unit, job.group.is_writer, copy) as display:
            signal = trainer.run()
        summary = _summarise(job, trainer, path, "interrupted" if signal else "finished")
        if path and not signal:
            weights = Weights(job.spec, backend.weights())
            if folder:
                write_model_file(path / run_folder.MODEL, weights)
                run_folder.keep_lines_until(path / run_folder.EVALUATIONS, feed.steps - 1)  # a resume makes it again
            summary.update(check.at_end(feed.steps))
    summary.update(check.so_far())
    summary["seconds"] = time.monotonic() - started
    if folder:
        run_folder.write_record(folder / run_folder.SUMMARY, summary)
    if signal:
        raise Interrupted(signal, summary)
    return summary


def _announce(job: Job, backend: Backend, step: int, path: Path | None) -> None:
    execution, batch = job.execution, job.execution.batch
    parameters = sum(parameter.numel() for parameter in backend.method.parameters() if parameter.requires_grad)
    log.info(
        f"{job.settings.get('method', job.spec.method)}: {parameters:,} parameters on {execution.device} in "
        f"{execution.precision}; {counted(len(job.splits.train), 'sample')}; {counted(job.feed.steps, 'step')} of "
        f"{batch.total} ({batch.size} x {batch.accumulation} accumulated x {batch.replicas} replicas) at a peak "
        f"rate of {job.schedule.peak_lr:.3g}."
    )
    if path:
        log.info(f"Resuming {path} at step {step}." if step else f"The run is in {path}.")


def _summarise(job: Job, trainer: Trainer, path: Path | None, status: str) -> dict[str, Any]:
    progress = trainer.progress
    losses = {} if job.execution.synthetic else {"first_loss": progress.first_loss, "final_loss": progress.last_loss}
    earlier = run_folder.read_record(path / run_folder.SUMMARY) if path and not trainer.meter.laps else {}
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


def _has_classes_to_learn(job: Job) -> bool:
    if len(job.splits.train.classes) < 2 or not job.settings["data_path"]:
        return len(job.splits.train.classes) > 1
    layout = LayoutSettings(**{name: job.settings[name] for name in LayoutSettings.model_fields})
    with contextlib.suppress(UserError), notices_off():
        open_splits(
            job.settings["data_path"], Reading(job.spec.encoder.video, job.settings["cache_dir"], layout), labelled=True
        )
        return True
    return False


def _next_command(job: Job, path: Path, status: str) -> str:
    task, data_path = job.method.task, job.settings["data_path"]
    run = os.path.join(".", path) if str(path).startswith("-") else str(path)
    data = ["--generated_data"] if job.settings["generated_data"] else ["--data_path", data_path or "FOLDER"]
    if status == "interrupted":
        words = [task, "--output", run, "--resume"]
    elif task == "finetune":
        words = ["evaluate", run, *data]
    else:
        data = data if _has_classes_to_learn(job) else ["--data_path", "LABELLED_FOLDER"]
        words = [
            "finetune",
            "--finetune",
            run,
            *data,
        ]  # which chooses a recipe and a batch that suit them
        for name, field in LayoutSettings.model_fields.items():
            if job.settings[name] != field.default and data_path in data:
                words += [f"--{name}", str(job.settings[name])]
    launcher = [os.environ["MASKWORK_LAUNCHER"]] if "MASKWORK_LAUNCHER" in os.environ else []  # setup.sh sets it
    return shlex.join([*launcher, "maskwork", *words])
