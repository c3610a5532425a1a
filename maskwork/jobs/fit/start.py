"""Giving a fine-tuning run a fitted head to start from."""

from __future__ import annotations

import logging

import numpy as np

from maskwork.config.resolving.batch import BatchLayout
from maskwork.config.schema.tasks import EvaluateConfig, FinetuneConfig, FitSettings
from maskwork.core.methods.base import Method
from maskwork.core.weights.model_file import Weights
from maskwork.core.weights.transfer import has_same_head
from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import Subset
from maskwork.datasets.sources.splitting.division import Division
from maskwork.jobs.fit.head import fit_linear
from maskwork.jobs.fit.patches.mask_head import fit_masks
from maskwork.jobs.fit.redivide import with_families
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.prepare.settings import reading_of
from maskwork.jobs.training_record import TrainingRecord, start_of
from maskwork.jobs.use.features import without_head
from maskwork.jobs.use.inference import Inference
from maskwork.notices import notices_off

log = logging.getLogger(__name__)

_MOST_SAMPLES = 20_000


def starts_fitted(job: Job) -> bool:
    config = job.config
    if not (isinstance(config, FinetuneConfig) and job.start and not job.execution.synthetic):
        return False
    return config.fit_head or TrainingRecord.of(job.start.origin).is_fitted


def fit_starting_head(job: Job, method: Method) -> None:
    """A head that `method` already has is kept, unless it has seen the validation samples' labels."""
    assert job.start and isinstance(job.config, FinetuneConfig)
    if has_same_head(job.start.spec, job.spec):
        record, division = TrainingRecord.of(job.start.origin), job.division
        if not (record.is_fitted and division and record.has_seen(division)):
            return
        log.info("That head may have seen the validation samples, so it is fitted again without them.")
    else:
        log.info("First a head is fitted to the frozen encoder's features, as by `maskwork fit`.")
        if job.spec.pool == "levels" and not method.is_dense:
            log.info("It exports to ONNX. For timm or transformers, give --pool cls or --pool mean instead.")
    train = job.splits.train
    if len(train) > _MOST_SAMPLES:
        train = Subset(train, np.sort(Draws(job.config.seed, "head").permutation(len(train))[0][:_MOST_SAMPLES]))
    encoders = without_head(Weights(job.spec, method.stored(), job.start.origin))
    settings = FitSettings(**job.config.model_dump(include={"seed", "balance"}, exclude_unset=True))
    arguments = inference_for(job), encoders, job.spec, {"train": train}, settings
    fitted = fit_masks(*arguments, np.full(len(train), -1)) if method.is_dense else fit_linear(*arguments, None, False)
    method.load_state_dict(job.group.on_writer(lambda: fitted.tensors), strict=False)


def divided_by_families(job: Job) -> Division | None:
    """Another division of a new run's data, if the starting encoder finds hidden families in it."""
    config, division = job.config, job.division
    if not (isinstance(config, FinetuneConfig) and job.start and division) or config.has_masks or job.spec.encoder.tile:
        return None
    with notices_off():
        encoder = without_head(Weights(job.spec, job.build_method().stored(), job.start.origin))[-1]
    how, start = reading_of(config, job.spec.encoder.video), start_of(config)
    return with_families(inference_for(job), encoder, job.spec, division, how, config.validation_share, start)


def inference_for(job: Job) -> Inference:
    execution = job.execution
    batch = BatchLayout(execution.batch.size, 1, execution.batch.replicas, execution.batch.steps_per_call)
    execution = execution._replace(batch=batch, precision=execution.precision if execution.on_ipu else "float32")
    return Inference(execution, job.config.part(EvaluateConfig), job.group)
