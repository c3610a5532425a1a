"""Preparing a training job: settings, hardware, weights and data are all checked before a model is built."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from maskwork.config.loading.layers import load_config
from maskwork.config.resolving import layout
from maskwork.config.resolving.sizes import check_geometry, resolve_sizes
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import Config, FinetuneConfig, PretrainConfig
from maskwork.core.backends import choose_device, describe_machine, host_device, join_group
from maskwork.core.backends.base import Group
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.interchange import open_weights
from maskwork.core.methods.base import Method
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.core.weights.transfer import start_from
from maskwork.datasets.feeds import TrainingFeed, make_masker
from maskwork.datasets.planner import StepPlan, shape_tables
from maskwork.datasets.sources.base import Splits, Subset
from maskwork.errors import Problems
from maskwork.jobs.costing import balance
from maskwork.jobs.data import open_data
from maskwork.jobs.specs import settings_of, spec_of, untrained_method


@dataclass
class Job:
    config: Config  # resolved: no `auto` and no missing size is left
    spec: ModelSpec
    start: Weights | None
    splits: Splits
    feed: TrainingFeed
    group: Group

    def build_method(self) -> Method:
        method = untrained_method(self.config, self.spec)
        if self.start:
            start_from(method, self.start)
        return method


def prepare_job(
    config: Config,
    typed: Mapping[str, Any],
    problems: Problems,
    *,
    needs_hardware: bool = True,
    cycle: bool = False,
    start: Weights | None = None,
) -> Job:
    """Raises one error for all of `problems` and those found here. `typed` is what the user gave directly.

    Without `needs_hardware` the device is taken on trust. With `cycle`, a small data set is repeated, not refused.
    `start` stands in for the starting weights that `config` names.
    """
    group, device = Group(), host_device() if config.device == "auto" else config.device
    if needs_hardware:
        with problems.collect():
            device = choose_device(config)
            group = join_group(device)
    machine = describe_machine(device, group)

    origin = config.finetune if isinstance(config, FinetuneConfig) else config.init_from
    with problems.collect():
        start = (start or open_weights(origin)) if origin else None
    config = resolve_sizes(config, settings_of(start.spec, config) if start else {}, typed, problems)
    known = len(problems.messages)
    check_geometry(config, problems)
    sound_geometry = len(problems.messages) == known
    chose_pipeline = isinstance(config.pipeline, list)
    config = _lay_out(config, machine, problems)
    if needs_hardware and not config.on_ipu:
        check_capabilities(config, problems)

    largest = None
    with problems.collect():
        largest = _check_shapes(config) if sound_geometry and config.global_batch_size else config.global_batch_size
    if largest and "generated_length" not in typed:
        enough = max(config.generated_length, largest * config.device_iterations)
        config = config.model_copy(update={"generated_length": enough})
    splits = None
    with problems.collect():
        config, splits = open_data(config)
        if cycle and largest and len(splits.train) < largest * config.device_iterations:
            repeated = np.arange(largest * config.device_iterations) % len(splits.train)
            splits = splits._replace(train=Subset(splits.train, repeated))
        if largest and problems.messages:  # with no other problem, the feed below makes this check
            StepPlan(config.model_copy(update={"sampler": "fixed"}), len(splits.train) * config.num_clips)
    has_class_token = start.spec.encoder.class_token if start else not (config.frames and config.rotary)
    if isinstance(config, FinetuneConfig) and not (config.global_pool or has_class_token):
        problems.add("This encoder has no class token to classify. Use --global_pool.")
    problems.raise_any()

    assert splits is not None
    spec = spec_of(config, splits.train.classes, start.spec if start else None)
    if config.pipeline and not chose_pipeline:
        config = balance(config, spec)
    feed = TrainingFeed(config, splits.train, spec.encoder.mean, spec.encoder.std)
    mention_unused(config, typed)
    return Job(config, spec, start, splits, feed, group)


def load_job(task: str | None, source: str | Path | None, settings: Mapping[str, Any], **options: Any) -> Job:
    """`prepare_job`, from a recipe or file and the user's overrides."""
    problems = Problems()
    return prepare_job(load_config(task, source, settings, problems), settings, problems, **options)


def _lay_out(config: Config, machine: layout.Machine, problems: Problems) -> Config:
    asked = config.replica
    depths = [config.depth or 1, *([config.decoder_depth or 1] if isinstance(config, PretrainConfig) else [])]
    with problems.collect():
        config = layout.resolve_device_settings(config, machine)
    placed = config.model_copy(update={"pipeline": None, "replica": 1})  # if placing fails, the batch is still checked
    with problems.collect():
        placed = layout.resolve_placement(config, depths, machine)
    with problems.collect():
        return layout.resolve_batch(placed, asked)
    return placed.model_copy(update={"gradient_accumulation_count": 1, "replica": 1})


def _check_shapes(config: Config) -> int:
    """Returns the largest global batch."""
    shapes = {shape for table in shape_tables(config) for shape in table}
    if isinstance(config, PretrainConfig):
        for shape in sorted(shapes):
            make_masker(config, shape)
    layout.check_shapes(config, [shape.batch for shape in shapes])
    return max(shape.batch for shape in shapes)
