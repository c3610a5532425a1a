"""From settings and data to the feed of a run: its shapes, its plan of steps and how its batches are made."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import numpy as np

from maskwork.config.resolving.batch import check_sets, check_shapes, flags_for_batch
from maskwork.config.resolving.execution import Execution
from maskwork.config.resolving.sizes import Sizes, check_masking
from maskwork.config.schema.tasks import AugmentSettings, Config, FinetuneConfig
from maskwork.config.schema.training import SamplerSettings, ScheduleSettings
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.batches import LabelledBatches, MaskedBatches, Maskers, SegmentationBatches, TrainingBatches
from maskwork.datasets.feeds import TrainingFeed
from maskwork.datasets.planner import StepPlan
from maskwork.datasets.samplers.shapes import ShapeMenu
from maskwork.datasets.several_views import ViewBatches
from maskwork.datasets.sources.base import Source, Subset
from maskwork.datasets.tiles.source import Tiled
from maskwork.datasets.transforms.augment import Augment
from maskwork.datasets.transforms.views import TrainingViews, tile_size
from maskwork.errors import Problems
from maskwork.geometry import Shape, Size
from maskwork.jobs.methods import MethodConfig
from maskwork.jobs.models import clips_of
from maskwork.jobs.prepare.data import Data
from maskwork.tasks import task_for


def shapes_and_maskers(
    config: Config, method: MethodConfig, sizes: Sizes, execution: Execution, sound: bool, problems: Problems
) -> tuple[ShapeMenu, Maskers]:
    """Where the geometry or the shapes are wrong, one plain shape stands in, so that the data can still be checked."""
    sampler, batch = config.part(SamplerSettings), execution.batch
    if sound:
        with problems.collect():
            menu = ShapeMenu(sampler, sizes, batch.total)
            masked: Sequence[Shape] = menu.shapes if config.task == "pretrain" else ()
            check_masking(execution.masking, [sizes.grid(shape) for shape in masked])
            maskers = {shape.axes: method.masker(sizes.grid(shape), execution) for shape in masked}
            totals = [shape.batch for shape in menu.shapes]
            check_shapes(batch, sampler, totals)
            check_sets(batch, totals, method.samples_together(batch.total), execution.placement.least_accumulation)
            return menu, maskers
    return ShapeMenu(sampler.replace(sampler="fixed"), sizes, batch.total), {}


def drawn_from(data: Data, input_size: Size, least: int) -> Source:
    """The training samples, each once for every tile that it has, and repeated until there are so many."""
    train = data.splits.train
    if isinstance(train, Tiled) and (tile := data.pixels.fields["tile"]):
        train = train.in_tiles(tile_size(input_size, tile / input_size[0]))
    return Subset(train, np.arange(least) % len(train)) if len(train) < least else train


def plan_steps(
    config: Config, menu: ShapeMenu, execution: Execution, train: Source
) -> tuple[StepPlan, dict[str, np.ndarray]]:
    """Also gives the fields that `--balance` adds to every sample."""
    clips, batch = config.num_clips if menu.shapes[0].frames else 1, execution.batch
    is_balanced = isinstance(config, FinetuneConfig) and config.balance
    balance, constants = task_for(config).balance(train.targets, clips) if is_balanced else (None, {})
    advice = functools.partial(
        flags_for_batch, config, batch.replicas, execution.placement.least_accumulation, execution.on_ipu
    )
    plan = StepPlan(menu, config.part(ScheduleSettings), len(train) * clips, batch.steps_per_call, advice, balance)
    return plan, constants


def training_feed(
    config: Config,
    method: MethodConfig,
    spec: ModelSpec,
    train: Source,
    plan: StepPlan,
    execution: Execution,
    maskers: Maskers,
    constants: Mapping[str, np.ndarray],
) -> TrainingFeed:
    encoder, clips = spec.encoder, clips_of(spec.encoder, config.num_clips)
    is_whole = encoder.eval_view == "whole"
    views = TrainingViews(
        config.crop_scale, config.crop_ratio, config.hflip, clips, config.vflip, config.rot90, is_whole, encoder.zoom
    )._replace(shrink=getattr(config, "shrink", 0.0))
    batches: TrainingBatches = MaskedBatches(train, views, config.seed, maskers)
    if method.view_count() > 1:
        batches = ViewBatches(train, views, config.seed, maskers, method.view_count())
    if isinstance(config, FinetuneConfig):
        augment = Augment(config.part(AugmentSettings), encoder.mean, encoder.std, encoder.profile)
        kind = SegmentationBatches if task_for(config).is_dense else LabelledBatches
        batches = kind(train, views, config.seed, augment, config.drop_path, encoder.depth, constants)
    return TrainingFeed(plan, batches, execution.batch.micro_batches, config.max_bad_share)
