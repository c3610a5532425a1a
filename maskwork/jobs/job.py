"""Preparing a training job: settings, hardware, weights and data are all checked before a model is built."""

from __future__ import annotations

import copy
import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from maskwork.config.resolving.batch import BatchLayout, check_shapes, flags_for_batch
from maskwork.config.resolving.execution import Execution, Machine, resolve_execution
from maskwork.config.resolving.sizes import Sizes, check_geometry, check_masking, resolve_sizes
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.execution import RunSettings
from maskwork.config.schema.tasks import STARTING_WEIGHTS, AugmentSettings, Config, FinetuneConfig
from maskwork.config.schema.training import SamplerSettings, ScheduleSettings
from maskwork.core.backends import choose_device, describe_machine, host_device, join_group, open_backend
from maskwork.core.backends.base import Backend, Group
from maskwork.core.backends.ipu.pod import check_launcher
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.methods.base import Method
from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.core.optim.schedule import Schedule, resolve_schedule
from maskwork.core.weights.model_file import Weights, load_strictly, with_prefix
from maskwork.core.weights.transfer import start_from
from maskwork.datasets.batches import LabelledBatches, MaskedBatches, Maskers, TrainingBatches
from maskwork.datasets.feeds import TrainingFeed
from maskwork.datasets.planner import StepPlan
from maskwork.datasets.samplers.order import Balance
from maskwork.datasets.samplers.shapes import ShapeMenu
from maskwork.datasets.sources.base import Source, Splits
from maskwork.datasets.transforms.augment import Augment, check_policy
from maskwork.datasets.transforms.crops import TrainingCrop
from maskwork.datasets.transforms.regularise import class_margins
from maskwork.errors import Problems, UserError
from maskwork.geometry import Shape
from maskwork.jobs import models
from maskwork.jobs.costing import balanced
from maskwork.jobs.data import Data, open_data
from maskwork.jobs.fitting import fitting_batch
from maskwork.jobs.inference import clips_of
from maskwork.jobs.methods import METHODS, Entry
from maskwork.jobs.recipes import following, load_recipe, mention_contradictions
from maskwork.jobs.settings import of_other_methods
from maskwork.jobs.teaching import fit_teacher, open_teacher, with_stored_crops

log = logging.getLogger(__name__)

_TEACHING = {"teacher", "teacher_crops"}


class Job(NamedTuple):
    settings: dict[str, Any]  # all of them, resolved, as a run stores them
    method: Entry
    spec: ModelSpec
    start: Weights | None
    execution: Execution
    schedule: Schedule
    run: RunSettings
    splits: Splits
    feed: TrainingFeed
    maskers: Maskers
    group: Group
    is_blank: bool  # whether the model sees next to nothing of the data
    teacher: Weights | None = None  # where the method runs a frozen one

    def build_method(self) -> Method:
        method = models.untrained(self.method, self.spec, self.execution.seed)
        if self.start:
            start_from(method, self.start, models.encoder_of(self.start))
        if self.teacher:
            module = method.get_submodule("teacher").to_empty(device="cpu").requires_grad_(False)
            load_strictly(module, with_prefix(self.teacher.tensors, "encoder."), self.teacher.origin)
        return method

    def with_batch(self, batch: BatchLayout) -> Job:
        """Another split of the same global batch."""
        execution, feed = self.execution._replace(batch=batch), copy.copy(self.feed)
        feed.micro_batches = batch.micro_batches
        return self._replace(settings={**self.settings, **execution.as_settings()}, execution=execution, feed=feed)

    def open_backend(self) -> Backend:
        return open_backend(self.build_method(), self.execution, self.group, self.schedule)


def prepare_job(
    config: Config,
    typed: Mapping[str, Any],
    problems: Problems,
    *,
    needs_hardware: bool = True,
    cycle: bool = False,
    start: Weights | None = None,
    instances: int = 1,
    resumed: Architecture | None = None,
) -> Job:
    """Raises one error for all of `problems` and those found here. `typed` is what the user gave directly.

    Without `needs_hardware` the device is taken on trust. With `cycle`, a small data set is repeated, not refused.
    `start` stands in for the starting weights that `config` names, and `instances` for those that poprun will start.
    A `resumed` encoder decides the pixel profile.
    """
    machine, group = _find_machine(config, needs_hardware, instances, problems)
    start = _open_start(config, start, problems)
    if start and not resumed:
        mention_contradictions(config, start, typed)
    config = following(config, start)
    method = config.part(METHODS[config.method])
    teacher = _open_teacher(method, problems)
    sizes, sound = _sizes(config, method, start, typed, problems)
    execution = resolve_execution(config, sizes.depths, machine, problems)
    if execution.on_ipu and config.optimizer == "muon":
        problems.add("PopTorch has no Muon, so an IPU cannot use it. Give --optimizer adamw.")
    if isinstance(config, FinetuneConfig) and config.best_by == ("top1" if config.multi_label else "map"):
        problems.add(f"best_by cannot be {config.best_by}: top1 is for one label a sample, and map for --multi_label.")
    if needs_hardware:
        check_capabilities(execution, problems)
    menu, maskers = _shapes(config, method, sizes, execution, sound, problems)
    with problems.collect():
        (splits, pixels, decided), plan = _plan(config, menu, execution, typed, cycle, start or teacher, resumed)
    with problems.collect():
        check_policy(getattr(config, "aa", None))
    problems.raise_any()

    spec = models.spec_of(
        method, sizes, splits.train.classes if config.task == "finetune" else (), start, pixels.as_fields()
    )
    schedule = resolve_schedule(config, execution.batch.total, **method.optimisation())
    batches = _batches(config, spec, splits.train, maskers, decided["hflip"])
    feed = TrainingFeed(plan, batches, execution.batch.micro_batches, config.max_bad_share)
    if teacher:
        method, spec, teacher, feed = _taught(config, method, spec, teacher, feed, execution, typed)
    if not isinstance(config.pipeline, list):
        execution = balanced(execution, method, spec, menu.shapes, maskers)
    config = _with_checks(config, method, plan.steps)
    mention_unused(config, execution, sizes.frames, typed, of_other_methods(method))

    resolved = {
        **method.model_dump(include=_TEACHING),
        **sizes.as_settings(),
        **execution.as_settings(),
        **decided,
        "lr": schedule.peak_lr,
    }
    settings = json.loads(json.dumps({**config.model_dump(exclude={"data_path"}), "data_path": None, **resolved}))
    run = config.part(RunSettings)
    job = Job(
        settings, method, spec, start, execution, schedule, run, splits, feed, maskers, group, pixels.is_blank, teacher
    )
    fits = config.batch_size == "auto" and needs_hardware and not config.gradient_accumulation_count
    return job.with_batch(fitting_batch(job)) if fits else job


def load_job(task: str | None, source: str | Path | None, settings: Mapping[str, Any], **options: Any) -> Job:
    """`prepare_job`, from a recipe or file and the user's overrides."""
    problems = Problems()
    config, _, start = load_recipe(task, source, settings, problems)
    return prepare_job(config, settings, problems, start=start, **options)


def _find_machine(config: Config, needs_hardware: bool, instances: int, problems: Problems) -> tuple[Machine, Group]:
    group, device = Group(), host_device() if config.device == "auto" else config.device
    with problems.collect():
        if needs_hardware:
            device = choose_device(config)
            group = join_group(device)
        elif config.on_ipu:
            check_launcher()
    return describe_machine(device, group)._replace(processes=max(instances, group.size)), group


def _open_start(config: Config, start: Weights | None, problems: Problems) -> Weights | None:
    if origin := getattr(config, STARTING_WEIGHTS[config.task]):
        with problems.collect():
            return start or models.open_model(origin)
    return None


def _open_teacher(method: Entry, problems: Problems) -> Weights | None:
    if taught := method.taught_by():
        with problems.collect():
            return open_teacher(taught[0])
    return None


def _taught(
    config: Config,
    method: Entry,
    spec: ModelSpec,
    teacher: Weights,
    feed: TrainingFeed,
    execution: Execution,
    typed: Mapping[str, Any],
) -> tuple[Entry, ModelSpec, Weights | None, TrainingFeed]:
    """Stored features take the teacher's place. A recipe's wish for them gives way where they cannot be had."""
    name, sets = method.taught_by() or ("", 0)
    if os.path.exists(place := os.path.expanduser(name)):  # so that the run resumes from any folder
        method = method.replace(teacher=os.path.abspath(place))
    teacher, description = fit_teacher(teacher, spec.encoder)
    spec = spec.replace(teacher=description)
    if sets:
        try:
            return method, spec, None, with_stored_crops(feed, spec, teacher, sets, execution, config.cache_dir)
        except UserError as obstacle:
            if "teacher_crops" in typed:
                raise UserError(f"{obstacle} Give --teacher_crops 0.") from None
            log.info("%s The teacher runs at each step instead.", obstacle)
    return method.replace(teacher_crops=0), spec, teacher, feed


def _with_checks(config: Config, method: Entry, steps: int) -> Config:
    if not method.may_collapse or "eval_every" in config.model_fields_set or config.synthetic_data:
        return config
    return config.replace(eval_every=min(steps, max(100, min(steps // 4, 5000))))


def _sizes(
    config: Config, method: Entry, start: Weights | None, typed: Mapping[str, Any], problems: Problems
) -> tuple[Sizes, bool]:
    """The sizes, and whether masks can be made for them."""
    stored = models.settings_of(start.spec, method) if start else {}
    sizes = resolve_sizes(config, stored, method.usual_decoder, typed, problems)
    sound = check_geometry(sizes, config, problems)
    if isinstance(config, FinetuneConfig):
        has_class_token = start.spec.encoder.class_token if start else not (sizes.frames and sizes.rotary)
        if not (config.global_pool or has_class_token):
            problems.add("This encoder has no class token to classify. Use --global_pool.")
    elif method.video not in (None, bool(sizes.frames)):
        video = " or ".join(name for name, entry in METHODS.items() if entry.video)
        wanted = "needs frames, as in --frames 16" if method.video else f"takes images; for video use {video}"
        problems.add(f"method {config.method} {wanted}.")
        sound = False
    return sizes, sound


def _shapes(
    config: Config, method: Entry, sizes: Sizes, execution: Execution, sound: bool, problems: Problems
) -> tuple[ShapeMenu, Maskers]:
    """Where the geometry or the shapes are wrong, one plain shape stands in, so that the data can still be checked."""
    sampler, batch = config.part(SamplerSettings), execution.batch
    if sound:
        with problems.collect():
            menu = ShapeMenu(sampler, sizes, batch.total)
            masked: Sequence[Shape] = menu.shapes if config.task == "pretrain" else ()
            check_masking(execution.masking, [sizes.grid(shape) for shape in masked])
            maskers = {shape.axes: method.masker(sizes.grid(shape), execution) for shape in masked}
            check_shapes(batch, sampler, [shape.batch for shape in menu.shapes])
            return menu, maskers
    return ShapeMenu(sampler.replace(sampler="fixed"), sizes, batch.total), {}


def _plan(
    config: Config,
    menu: ShapeMenu,
    execution: Execution,
    typed: Mapping[str, Any],
    cycle: bool,
    start: Weights | None,
    resumed: Architecture | None,
) -> tuple[Data, StepPlan]:
    video, one_call = bool(menu.shapes[0].frames), menu.largest_batch * config.device_iterations
    length = config.generated_length if "generated_length" in typed else max(config.generated_length, one_call)
    encoder = resumed or (start.spec.encoder if start else None)
    data = open_data(config, video, length, one_call if cycle else 0, encoder, resumed is not None)
    train, clips = data.splits.train, config.num_clips if video else 1
    balance = Balance.of(train, clips) if isinstance(config, FinetuneConfig) and config.balance else None
    advice = functools.partial(
        flags_for_batch, config, execution.batch.replicas, execution.placement.least_accumulation, execution.on_ipu
    )
    return data, StepPlan(
        menu, config.part(ScheduleSettings), len(train) * clips, execution.batch.steps_per_call, advice, balance
    )


def _batches(config: Config, spec: ModelSpec, source: Source, maskers: Maskers, hflip: float) -> TrainingBatches:
    encoder = spec.encoder
    crop = TrainingCrop(
        config.crop_scale, config.crop_ratio, hflip, clips_of(encoder, config.num_clips), config.vflip, config.rot90
    )
    if not isinstance(config, FinetuneConfig):
        return MaskedBatches(source, crop, config.seed, maskers)
    augment = Augment(config.part(AugmentSettings), encoder.mean, encoder.std, encoder.profile)
    margins = class_margins(source.labels, len(spec.classes)) if config.balance and not config.multi_label else None
    return LabelledBatches(source, crop, config.seed, augment, config.drop_path, encoder.depth, margins)
