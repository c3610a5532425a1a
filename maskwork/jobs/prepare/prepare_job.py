"""Preparing a training job: settings, hardware, weights and data are all checked before a model is built."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Mapping

from maskwork.config.resolving.execution import Machine, resolve_execution
from maskwork.config.resolving.sizes import Sizes, check_geometry, resolve_sizes
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import STARTING_WEIGHTS, Config, FinetuneConfig
from maskwork.core.backends import choose_device, describe_machine, host_device, join_group
from maskwork.core.backends.base import Group
from maskwork.core.backends.ipu.pod import check_launcher
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.optim.schedule import resolve_schedule
from maskwork.core.run.checkpoints import Checkpoint
from maskwork.core.weights.model_file import Weights
from maskwork.core.weights.slicing import as_slice_of
from maskwork.datasets.planner import StepPlan
from maskwork.datasets.sources.splitting.division import Division
from maskwork.datasets.transforms.augment import check_policy
from maskwork.errors import Problems
from maskwork.jobs import models
from maskwork.jobs.methods import METHODS, Distill, MethodConfig
from maskwork.jobs.prepare import feeding
from maskwork.jobs.prepare.auto_batch_size import fitting_batch
from maskwork.jobs.prepare.costs import balanced
from maskwork.jobs.prepare.data import Data, open_data
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.prepare.pixel_warnings import warn_of_view
from maskwork.jobs.prepare.recipes import inherit_from_weights, load_recipe, mention_contradictions, with_adamw
from maskwork.jobs.prepare.settings import of_other_methods
from maskwork.jobs.prepare.teaching.student import sizes_of_slice
from maskwork.jobs.prepare.teaching.teacher import open_teacher, with_teacher
from maskwork.tasks import task_for


def prepare_job(
    config: Config,
    overrides: Mapping[str, Any],
    problems: Problems,
    *,
    needs_hardware: bool = True,
    cycle: bool = False,
    start: Weights | None = None,
    instances: int = 1,
    resumed: Checkpoint | None = None,
    division: Division | None = None,
) -> Job:
    """Raises one error for all of `problems` and those found here. `overrides` is what the user gave directly.

    Without `needs_hardware` the device is taken on trust. With `cycle`, a small data set is repeated, not refused.
    `start` stands in for the starting weights that `config` names, and `instances` for those that poprun will start.
    `division` stands in for all of its data.
    """
    machine, group = _find_machine(config, needs_hardware, instances, problems)
    suits_the_weights = bool(resumed or start)  # which are at hand only if the recipe was chosen for them
    start = _open_start(config, resumed.weights if resumed else start, problems)
    if start and not suits_the_weights:
        mention_contradictions(config, start, overrides)
    config = inherit_from_weights(config, start)
    if machine.device.startswith("ipu") and "optimizer" not in overrides:
        config = with_adamw(config, overrides)
    method, teacher = config.part(METHODS[config.method]), None
    if taught := method.taught_by():
        with problems.collect():
            teacher = open_teacher(taught[0], resumed and resumed.weights.spec.teacher)
    sizes, sound = _sizes(config, method, start, overrides, problems)
    is_sliced = isinstance(method, Distill) and method.slice_teacher and not start
    if teacher and is_sliced:
        if sliced := sizes_of_slice(sizes, teacher.spec.encoder, overrides, problems):
            sizes = sliced
        else:
            config, is_sliced = config.replace(slice_teacher=False), False
    execution = resolve_execution(config, sizes.depths, machine, problems)
    if execution.on_ipu and config.optimizer == "muon":
        problems.add("PopTorch has no Muon, so an IPU cannot use it. Give --optimizer adamw.")
    if isinstance(config, FinetuneConfig):
        with problems.collect():
            task_for(config).check_settings(config)
            task_for(config).check_metric(
                "best_by", config.best_by, [metric.key for metric in task_for(config).metrics]
            )
    if needs_hardware:
        check_capabilities(execution, problems)
    menu, maskers = feeding.shapes_and_maskers(config, method, sizes, execution, sound, problems)
    with problems.collect():
        one_call = menu.largest_batch * config.device_iterations
        length = config.generated_length if "generated_length" in overrides else max(config.generated_length, one_call)
        known = resumed.weights if resumed else start or teacher
        data = open_data(config, bool(sizes.frames), length, known.spec.encoder if known else None, resumed, division)
        drawn = feeding.drawn_from(data, sizes.input_size, one_call if cycle else 0)
        plan, constants = feeding.plan_steps(config, menu, execution, drawn)
    with problems.collect():
        check_policy(getattr(config, "aa", None))
    problems.raise_any()
    spec = models.spec_of(method, sizes, _head(config, data, start), start, data.pixels.fields)
    if teacher and is_sliced:
        spec = spec.replace(encoder=as_slice_of(spec.encoder, teacher.spec.encoder))
    warn_of_view(
        data.survey, spec.encoder, is_evaluated=bool(spec.target), can_grow=division is None or bool(spec.target)
    )
    schedule = resolve_schedule(config, execution.batch.total, **method.optimisation())
    config = _with_checks(config, method, plan, data, len(drawn), execution.on_ipu)
    decided = config.replace(**data.decided)
    feed = feeding.training_feed(decided, method, spec, drawn, plan, execution, maskers, constants)
    if teacher and isinstance(method, Distill):
        began = resumed and resumed.weights.spec.teacher
        is_fast = began.is_fast if began else config.precision in ("auto", "fastest")
        method, spec, teacher, feed = with_teacher(
            config, method, spec, teacher, feed, execution, "teacher_crops" in overrides, is_fast
        )
    if not isinstance(config.pipeline, list):
        execution = balanced(execution, method, spec, menu.shapes, maskers)
    unused = task_for(config).unused_settings if spec.target else of_other_methods(method)
    mention_unused(config, execution, sizes.frames, overrides, unused)
    taught_by = method.model_dump(include={"teacher", "teacher_crops"})
    resolved = {**taught_by, **sizes.as_settings(), **execution.as_settings(), **data.decided, "lr": schedule.peak_lr}
    if spec.target and not config.has_masks:
        resolved["pool"] = spec.pool
    job = Job(
        config.model_copy(update=resolved),
        method,
        spec,
        start,
        execution,
        schedule,
        data.splits,
        data.division,
        feed,
        maskers,
        group,
        data.pixels.is_blank,
        None if taught_by.get("teacher_crops") else teacher,
        teacher if is_sliced else None,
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
            return models.to_train_from(start or models.open_model(origin))
    return None


def _head(config: Config, data: Data, start: Weights | None) -> dict[str, Any]:
    if not isinstance(config, FinetuneConfig):
        return {}
    task, targets = task_for(config), data.splits.train.targets
    facts = task.facts(targets)
    if start and (start.spec.target, start.spec.outputs) == (task.name, tuple(targets.names)):
        own = start.spec.target_facts  # in whose units its head works
        facts = own if own and task.can_predict(start.spec, targets) else facts
    return {"target": task.name, "outputs": targets.names, "target_facts": facts}


def _with_checks(config: Config, method: MethodConfig, plan: StepPlan, data: Data, drawn: int, on_ipu: bool) -> Config:
    """A sample is validated in a third of the time that it is trained in, so validating takes about a thirtieth of a
    run. An IPU also loads another graph each time. `drawn` counts the training samples by their tiles.
    """
    steps, (train, held) = plan.steps, data.splits
    if "eval_every" in config.model_fields_set or config.synthetic_data:
        return config
    if isinstance(config, FinetuneConfig):
        batches = len(held or ()) * config.num_clips * drawn / len(train) / plan.menu.batch
        return config.replace(eval_every=math.ceil(max(steps / 10, 10 * batches, 1000 if on_ipu else 10)))
    return config.replace(eval_every=min(steps, max(100, min(steps // 4, 5000)))) if method.may_collapse else config


def _sizes(
    config: Config, method: MethodConfig, start: Weights | None, overrides: Mapping[str, Any], problems: Problems
) -> tuple[Sizes, bool]:
    """The sizes, and whether masks can be made for them."""
    stored = models.settings_of(start.spec, method) if start else {}
    sizes = resolve_sizes(config, stored, method.usual_decoder, overrides, problems)
    sound = check_geometry(sizes, config, problems)
    if isinstance(config, FinetuneConfig):
        has_class_token = start.spec.encoder.class_token if start else not (sizes.frames and sizes.rotary)
        if not has_class_token and config.pool == "cls":
            problems.add("This encoder has no class token to classify. Use --pool mean.")
        if config.fit_head and not config.finetune:
            problems.add("fit_head needs an encoder to fit it to. Name one with --finetune MODEL.")
    elif method.video not in (None, bool(sizes.frames)):
        video = " or ".join(name for name, entry in METHODS.items() if entry.video)
        wanted = "needs frames, as in --frames 16" if method.video else f"takes images; for video use {video}"
        problems.add(f"method {config.method} {wanted}.")
        sound = False
    return sizes, sound
