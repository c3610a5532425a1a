"""`pretrain` and `finetune`."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import time
from pathlib import Path
from typing import Any, Mapping

from maskwork.config.loading.layers import DEFAULT_RECIPES, dump_config, load_config
from maskwork.config.schema.tasks import FinetuneConfig
from maskwork.core.backends import open_backend
from maskwork.core.backends.base import Backend
from maskwork.core.run import run_folder
from maskwork.core.run.checkpoints import Checkpoint, Progress
from maskwork.core.run.display import Display
from maskwork.core.run.failures import explaining_failures
from maskwork.core.run.run_folder import RunFolder
from maskwork.core.run.trackers import Trackers, check_trackers
from maskwork.core.run.trainer import Trainer
from maskwork.core.weights.model_file import Weights, write_model_file
from maskwork.errors import Interrupted, Problems, UserError
from maskwork.files import write_text
from maskwork.jobs import resume
from maskwork.jobs.checks import FeatureCheck, Validation
from maskwork.jobs.job import Job, prepare_job

log = logging.getLogger(__name__)


def pretrain(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Pre-train an encoder, and return the run's summary. `settings` are the flags of `maskwork pretrain`."""
    return _train("pretrain", config, settings)


def finetune(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Train a classifier, and return the run's summary. `settings` are the flags of `maskwork finetune`."""
    return _train("finetune", config, settings)


def _train(task: str, source: str | Path | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    problems, checkpoint = Problems(), None
    config = load_config(task, source or resume.stored_config(settings), settings, problems)
    if isinstance(config, FinetuneConfig) and config.eval:
        from maskwork.commands.evaluate import evaluate_instead

        problems.raise_any()
        return evaluate_instead(config)
    saves = not (config.synthetic_data or config.compile_only)
    seen = resume.checkpoints_in_output(config)
    if saves:
        with problems.collect():
            resume.check_output(config)
            checkpoint = resume.find_checkpoint(config)
    elif config.output or config.resume:
        log.info("output and resume are not used: nothing is saved with synthetic_data or compile_only.")
    check_trackers(config, problems)
    job = prepare_job(config, settings, problems, start=checkpoint.weights if checkpoint else None)

    with contextlib.ExitStack() as stack:
        stack.callback(job.group.close)
        stack.enter_context(explaining_failures())
        if checkpoint:
            resume.check_continues(job, checkpoint)
            job.start = None
        path, folder = None, None
        if saves:
            name = Path(str(source or DEFAULT_RECIPES[task]).rpartition(":")[2]).stem
            path, folder = _open_folder(job, name, checkpoint.progress.step if checkpoint else 0, seen, stack)
        backend = open_backend(job.build_method(), job.config, job.group)
        stack.callback(backend.close)
        if job.config.compile_only:
            return {"task": task, "status": "compiled", **backend.compile_all(job.feed, Validation.feed_of(job))}
        return _run(job, backend, checkpoint, path, folder)


def _open_folder(
    job: Job, name: str, step: int, seen: list[Path], stack: contextlib.ExitStack
) -> tuple[Path, RunFolder | None]:
    """The run's path in every process, and the locked folder in the one that writes.

    `seen` has the checkpoints that were there when the one to resume from was chosen, which was before the lock.
    """
    opened = []

    def claim() -> Path:
        path = resume.output_of(job.config) or run_folder.new_run_path(name)
        opened.append(stack.enter_context(contextlib.closing(RunFolder(path))))
        if job.config.output:
            resume.check_output(job.config)  # again, now that no other job can get in between
        if resume.checkpoints_in_output(job.config) != seen:
            raise UserError(f"Another job saved in {path} while this one was starting. Run the same command again.")
        write_text(path / run_folder.CONFIG, dump_config(job.config))
        opened[0].rewind(step)
        if step < job.feed.steps:
            opened[0].reopen()
        if job.config.log:
            file = (path / Path(job.config.log).name).open("a", encoding="utf-8", errors="backslashreplace")
            handler = logging.StreamHandler(stack.enter_context(file))
            logging.getLogger("maskwork").addHandler(handler)
            stack.callback(logging.getLogger("maskwork").removeHandler, handler)
        return path

    return job.group.on_writer(claim), opened[0] if opened else None


def _run(
    job: Job, backend: Backend, checkpoint: Checkpoint | None, path: Path | None, folder: RunFolder | None
) -> dict[str, Any]:
    config, feed, started = job.config, job.feed, time.monotonic()
    settings = config.model_dump(mode="json")
    progress = Progress(settings=settings, fingerprint=feed.fingerprint, samples=len(job.splits.train))
    if checkpoint:
        backend.restore(checkpoint.weights.tensors, checkpoint.state)
        progress = checkpoint.progress.model_copy(update={"settings": settings})
        checkpoint.state.clear()  # the back end has its own copies now
        checkpoint.weights.tensors.clear()
    _announce(job, backend, progress.step, path)

    with contextlib.ExitStack() as stack:
        trackers = stack.enter_context(Trackers(config, path if folder else None, progress.step))
        display = Display(progress.step, feed.steps, "clips" if config.frames else "images")
        check = (Validation if config.task == "finetune" else FeatureCheck)(job, backend, folder, trackers.log)

        def report(record: dict[str, Any]) -> None:
            if job.group.is_writer:
                display.show(record)
                trackers.log(record)

        trainer = Trainer(config, backend, feed, progress, path, folder, report, check.during)
        with display if job.group.is_writer else contextlib.nullcontext():
            signal = trainer.run()
        summary = _summarise(job, trainer, path, "interrupted" if signal else "finished")
        if path and not signal:
            weights = Weights(job.spec, backend.weights())
            if folder:
                write_model_file(path / run_folder.MODEL, weights)
                folder.forget_evaluation(feed.steps)
            summary.update(check.at_end(feed.steps))
    summary["seconds"] = time.monotonic() - started
    if folder:
        folder.write(run_folder.SUMMARY, summary)
    if signal:
        raise Interrupted(signal, summary)
    return summary


def _announce(job: Job, backend: Backend, step: int, path: Path | None) -> None:
    config = job.config
    parameters = sum(parameter.numel() for parameter in backend.method.parameters() if parameter.requires_grad)
    log.info(
        f"{job.spec.method if isinstance(config, FinetuneConfig) else config.method}: {parameters:,} parameters on "
        f"{config.device} in {config.precision}; {len(job.splits.train):,} samples; {job.feed.steps:,} steps of "
        f"{config.global_batch_size} ({config.batch_size} x {config.gradient_accumulation_count} accumulated x "
        f"{config.replica} replicas) at a peak rate of {config.lr:.3g}."
    )
    if path:
        log.info(f"Resuming {path} at step {step}." if step else f"The run is in {path}.")


def _summarise(job: Job, trainer: Trainer, path: Path | None, status: str) -> dict[str, Any]:
    config, progress = job.config, trainer.progress
    losses = {} if config.synthetic_data else {"first_loss": progress.first_loss, "final_loss": progress.last_loss}
    earlier = run_folder.read_json(path / run_folder.SUMMARY) if path and not trainer.meter.has_lapped else {}
    return {
        "task": config.task,
        "status": status,
        "output": str(path) if path else None,
        "device": config.device,
        "steps": progress.step,
        **losses,
        **{name: earlier.get(name, value) for name, value in trainer.meter.steady().items()},
        "compile_seconds": trainer.backend.compile_seconds,
        "skipped_steps": [number + 1 for number in progress.skipped_steps],
        "data_fingerprint": job.feed.fingerprint,
        "bad_files": job.feed.bad_files.names(),
        "next": _next_command(job, path, status) if path else None,
    }


def _next_command(job: Job, path: Path, status: str) -> str:
    config = job.config
    run = os.path.join(".", path) if str(path).startswith("-") else str(path)
    data = ["--data_path", config.data_path] if config.data_path else ["--generated_data"]
    if status == "interrupted":
        words = [config.task, "--output", run, "--resume"]
    elif config.task == "finetune":
        words = ["evaluate", run, *data]
    else:
        recipe = "finetune_tiny" if job.spec.encoder.width * job.spec.encoder.depth <= 192 * 6 else "finetune_base"
        data = data if job.splits.train.classes else ["--data_path", "LABELLED_FOLDER"]
        words = ["finetune", "--config", recipe, "--finetune", run, *data]
    launcher = [os.environ["MASKWORK_LAUNCHER"]] if "MASKWORK_LAUNCHER" in os.environ else []  # setup.sh sets it
    return shlex.join([*launcher, "maskwork", *words])
