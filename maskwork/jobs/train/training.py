"""A training command from start to end: its folder, its run and its summary."""

from __future__ import annotations

import contextlib
import functools
import logging
import shlex
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from maskwork.config.loading.layers import dump_config
from maskwork.core.backends.base import Backend
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import Checkpoint, Progress
from maskwork.core.run.display import Display
from maskwork.core.run.failures import OutOfMemory, explaining_failures
from maskwork.core.run.trackers import Trackers, check_trackers
from maskwork.core.run.trainer import Trainer
from maskwork.core.weights.model_file import Weights, write_model_file
from maskwork.datasets.sources.splitting.division import Division
from maskwork.datasets.sources.splitting.manifest import HELD_OUT
from maskwork.errors import CanGoOn, Interrupted, Problems, RunFailed, UserError
from maskwork.files import write_text
from maskwork.jobs.familiar import add_familiar
from maskwork.jobs.fit.start import divided_by_families, fit_starting_head, inference_for, starts_fitted
from maskwork.jobs.prepare.auto_batch_size import cure_for_memory
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.prepare.prepare_job import prepare_job
from maskwork.jobs.prepare.recipes import Recipe
from maskwork.jobs.prepare.teaching.student import slice_student
from maskwork.jobs.train import resume
from maskwork.jobs.train.feature_monitor import FeatureMonitor
from maskwork.jobs.train.monitor import Monitor
from maskwork.jobs.train.summary import announce, summarise, warn_of_chance
from maskwork.jobs.train.validation import Validation, validation_feed
from maskwork.jobs.training_record import TrainingRecord, manifest_of, start_of
from maskwork.notices import Notices, notices_once, notices_to

log = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    problems: Problems,
    overrides: Mapping[str, Any],
    division: Division | None = None,
    replaces: bool = False,
) -> dict[str, Any]:
    """With a `division`, it trains on just those samples of the data, as a part of another command.

    With `replaces`, a new run moves aside the one that its output holds.
    """
    config, checkpoint = recipe.config, None
    replaces = replaces and resume.can_replace(config)
    saves = not (config.synthetic_data or config.compile_only)
    seen = resume.checkpoints_in_output(config)
    if saves and not replaces:
        with problems.collect():
            resume.check_output(config)
            checkpoint = resume.find_checkpoint(config)
    elif not saves and (config.output or config.resume):
        log.info("output and resume are not used: nothing is saved with synthetic_data or compile_only.")
    check_trackers(config, problems)
    run_folder.check_log_name(config.log, problems)
    prepare = functools.partial(prepare_job, config, overrides, problems, start=recipe.start, resumed=checkpoint)
    with notices_once():
        job = prepare(division=division)
        with contextlib.ExitStack() as stack, explaining_failures():
            stack.callback(job.group.close)
            if saves and not checkpoint and (division := divided_by_families(job)):
                job = prepare(division=division)._replace(group=job.group)
            stack.pop_all()
    try:
        return _start(job, checkpoint, recipe.name if saves else None, seen, replaces, division is None)
    except OutOfMemory as error:
        cause = error.cause  # and not the error, whose traceback holds the back end
    raise OutOfMemory(cause, cure_for_memory(job))


def _start(
    job: Job, checkpoint: Checkpoint | None, name: str | None, seen: list[Path], replaces: bool, is_own_command: bool
) -> dict[str, Any]:
    """A new run's folder is called after `name`. Without one, nothing is saved."""
    path: Path | None = None
    with _advising(lambda: path if is_own_command else None), contextlib.ExitStack() as stack:
        stack.callback(job.group.close)
        stack.enter_context(explaining_failures())
        if checkpoint:
            resume.check_continues(job, checkpoint)
            job = job._replace(start=None, sliced_from=None)
        if name:
            path = job.group.on_writer(lambda: _claim_folder(job, name, checkpoint, seen, replaces, stack))
        method = job.build_method()
        if job.sliced_from and not job.execution.ipu.compile_only:
            slice_student(job, method)
        if path and starts_fitted(job):
            fit_starting_head(job, method)
        backend = job.open_backend(method)
        stack.callback(backend.close)
        if job.execution.ipu.compile_only:
            validation = validation_feed(job) if job.spec.target and not job.execution.synthetic else None
            return {"task": job.method.task, "status": "compiled", **backend.compile_all(job.feed, validation)}
        return _run(job, backend, checkpoint, path)


@contextlib.contextmanager
def _advising(run: Callable[[], Path | None]) -> Iterator[None]:
    try:
        yield
    except CanGoOn as error:
        flags = f" with --output {shlex.quote(str(path))} --resume" if (path := run()) else " again"
        raise RunFailed(f"{error} To go on, run the same command{flags}.") from None


def _claim_folder(
    job: Job, name: str, checkpoint: Checkpoint | None, seen: list[Path], replaces: bool, stack: contextlib.ExitStack
) -> Path:
    """`seen` has the checkpoints that were there when the one to resume from was chosen, which was before the lock."""
    path = stack.enter_context(run_folder.claimed(resume.output_of(job.config), name))
    if replaces:
        log.info("The run that was in %s is now in %s.", path, run_folder.move_aside(path, job.config.log))
    if job.config.output:
        resume.check_output(job.config)  # again, now that no other job can get in between
    if not replaces and resume.checkpoints_in_output(job.config) != seen:
        raise UserError(f"Another job saved in {path} while this one was starting. Run the same command again.")
    write_text(path / run_folder.CONFIG, dump_config(job.stored_settings()))
    step = checkpoint.progress.step if checkpoint else 0
    if checkpoint is None:  # the best weights of an attempt that left no checkpoint are not this run's
        run_folder.set_aside(path, run_folder.BEST)
    run_folder.rewind(path, step)
    if step < job.feed.steps:  # the run goes on, and its earlier end must not pass for its result
        run_folder.set_aside(path, run_folder.MODEL)
        for result in (run_folder.SUMMARY, run_folder.VALIDATION):
            (path / result).unlink(missing_ok=True)
    if job.config.log:
        file = (path / Path(job.config.log).name).open("a", encoding="utf-8", errors="backslashreplace")
        stack.enter_context(notices_to(Notices(functools.partial(print, file=stack.enter_context(file), flush=True))))
    return path


def _keep_samples(job: Job, checkpoint: Checkpoint | None, path: Path) -> str:
    """Store what the run trains on, and what its weights have learned. Gives what stands for the held-out files."""
    if job.division is None:
        (path / run_folder.SAMPLES).unlink(missing_ok=True)
        return ""
    start, origin = start_of(job.config), getattr(job.config, "finetune", None)
    earlier = start.memory
    if before := checkpoint and manifest_of(checkpoint.weights.origin):
        earlier = before.earlier
    elif origin and start.manifest and (record := TrainingRecord.of(origin)).is_fitted:
        earlier = earlier if record.has_seen(job.division) else start.manifest.memory()  # whose head is then kept
    (manifest := job.division.manifest(earlier)).write(path / run_folder.SAMPLES)
    return manifest.identity(HELD_OUT)


def _run(job: Job, backend: Backend, checkpoint: Checkpoint | None, path: Path | None) -> dict[str, Any]:
    folder = path if job.group.is_writer else None
    settings, feed, train, started = job.stored_settings(), job.feed, job.splits.train, time.monotonic()
    progress = Progress(settings=settings, fingerprint=train.fingerprint, samples=len(train))
    if checkpoint:
        progress = checkpoint.progress.model_copy(update={"settings": settings})
    files = job.group.on_writer(lambda: _keep_samples(job, checkpoint, path)) if path else ""
    announce(job, backend, progress.step, path)

    with Trackers(job.config, settings, folder, progress.step) as trackers:
        monitor: Monitor = FeatureMonitor(job, backend, folder, trackers.log)
        if job.spec.target:
            monitor = Validation(job, backend, folder, trackers.log, files)
        if checkpoint:
            monitor.on_resuming(checkpoint)
            backend.restore(checkpoint.weights.tensors, checkpoint.state)
            checkpoint.state.clear()  # the back end has its own copies now
            checkpoint.weights.tensors.clear()
        elif starts_fitted(job) and feed.steps:
            monitor.during(0)  # the first candidate for the best weights

        def report(record: dict[str, Any]) -> None:
            display.show(record)
            trackers.log(record)

        trainer = Trainer(job.config, job.schedule, backend, feed, progress, path, report, monitor.during, job.is_blank)
        copy = folder / Path(job.config.log).name if folder and job.config.log else None
        unit = "clips" if job.spec.encoder.video else "images"
        with Display(progress.step, feed.steps, unit, job.group.is_writer, copy) as display:
            signal = trainer.run()
        summary = summarise(job, trainer, path, "interrupted" if signal else "finished")
        if path and not signal:
            weights = Weights(job.spec, backend.weights())
            if folder:
                write_model_file(path / run_folder.MODEL, weights)
                run_folder.keep_lines_until(path / run_folder.EVALUATIONS, feed.steps - 1)  # a resume makes it again
            summary.update(monitor.at_end(feed.steps))
            if near_chance := warn_of_chance(job, path):
                summary["warnings"] = [*near_chance, *summary["warnings"]]
            if job.spec.target:
                backend.close()  # which frees the IPUs
                job.group.on_writer(lambda: _complete_models(job, path))  # the others may go on to read them
    summary.update(monitor.so_far())
    summary["seconds"] = time.monotonic() - started
    if folder:
        run_folder.write_summary(folder, summary)
    if signal:
        raise Interrupted(signal, summary)
    return summary


def _complete_models(job: Job, path: Path) -> None:
    for file in filter(Path.exists, (path / run_folder.MODEL, path / run_folder.BEST)):
        add_familiar(file, inference_for(job).alone(), job.splits, job.config.seed)
