"""The weights that a run began with, for `fit --against_start`."""

from __future__ import annotations

from pathlib import Path

from maskwork.config.schema.tasks import STARTING_WEIGHTS, FitConfig
from maskwork.core.methods.base import Method
from maskwork.core.run import run_folder
from maskwork.core.weights.model_file import Weights
from maskwork.core.weights.transfer import start_from
from maskwork.errors import Problems, UserError
from maskwork.jobs import models
from maskwork.jobs.methods import METHODS
from maskwork.jobs.prepare.prepare_job import load_job
from maskwork.jobs.prepare.settings import load_run_config
from maskwork.jobs.prepare.teaching.student import slice_student
from maskwork.notices import notices_off


def starting_weights(model: str | Path, trained: Weights) -> Weights:
    """Those that the run of `model` began with: other weights, a slice of its teacher, or random ones from its seed."""
    run, problems = run_folder.run_of(Path(model).expanduser()), Problems()
    config = load_run_config(run, problems) if run else None
    problems.raise_any()
    if config is None or isinstance(config, FitConfig):
        raise UserError(f"{model} is not a run that trained an encoder, so it has no start. Leave out --against_start.")
    method = models.untrained(config.part(METHODS[config.method]), trained.spec, config.seed)
    if origin := getattr(config, STARTING_WEIGHTS[config.task]):
        with notices_off():
            start = models.open_model(origin)
            start_from(method, start, models.encoder_of(start))
    elif run and getattr(config, "slice_teacher", False):
        _slice_again(run, method)
    return Weights(trained.spec, method.stored(), f"the start of {model}")


def _slice_again(run: Path, method: Method) -> None:
    try:
        with notices_off():
            job = load_job(None, run / run_folder.CONFIG, {"device": "cpu"}, needs_hardware=False)
    except UserError as error:
        raise UserError(
            f"{run} began as a slice of its teacher, and making that again needs its data. {error}"
        ) from None
    trained_on = run_folder.read_summary(run).get("data_fingerprint", job.splits.train.fingerprint)
    now, then = (one.teacher and one.teacher.digest for one in (job.spec, method.spec))
    if (now, job.splits.train.fingerprint) != (then, trained_on):
        raise UserError(
            f"{run} began as a slice of its teacher, which cannot be made again: its teacher or its data has changed. "
            "Leave out --against_start."
        )
    slice_student(job, method)
