"""A frozen teacher: opening it, and fitting it to its student."""

from __future__ import annotations

import logging
import os

from maskwork.config.resolving.execution import Execution
from maskwork.config.schema.execution import TorchSettings
from maskwork.config.schema.tasks import Config
from maskwork.core.backends import host_device
from maskwork.core.models.spec import Architecture, ModelSpec, Teacher
from maskwork.core.weights.channels import channel_change, fit_channels
from maskwork.core.weights.model_file import Weights, digest
from maskwork.core.weights.transfer import fit_patches
from maskwork.datasets.feature_store import FeatureStore
from maskwork.datasets.feeds import TrainingFeed
from maskwork.errors import UserError
from maskwork.jobs import models
from maskwork.jobs.methods import Distill
from maskwork.jobs.prepare.teaching.teacher_cache import with_stored_crops

log = logging.getLogger(__name__)

_KERNEL = "encoder.patch_embed.proj.weight"


def open_teacher(model: str, resumed: Teacher | None = None) -> Weights:
    """A run that is `resumed` keeps the resizing of positions and the input size that it took the teacher to have."""
    if not model:
        raise UserError("Distillation needs a teacher, as in --teacher facebook/dinov2-small.")
    teacher = models.encoder_of(models.open_model(model))
    if resumed is None:
        return teacher
    encoder = teacher.spec.encoder.replace(resizing=resumed.encoder.resizing)
    at_table_size = encoder.replace(input_size=encoder.table_size or encoder.input_size, table_size=None)
    usual, other = (teacher._replace(spec=teacher.spec.replace(encoder=one)) for one in (encoder, at_table_size))
    return other if encoder.table_size and digest(other) == resumed.digest else usual


def fit_teacher(teacher: Weights, student: Architecture) -> tuple[Weights, Teacher]:
    """The teacher gets the student's own pixels, in the student's patches, and normalises them in its own way."""
    old, tensors, changes = teacher.spec.encoder, dict(teacher.tensors), []
    if old.tubelet_size != student.tubelet_size:
        cure = f"--frames 16 --tubelet_size {old.tubelet_size}" if old.video else "no --frames"
        raise UserError(f"The teacher takes {'video' if old.video else 'still images'}, so the student needs {cure}.")
    side = student.patch_size
    new = old.replace(patch_size=side, input_size=[count * side for count in old.table_grid[-2:]], table_size=None)
    if side != old.patch_size:
        tensors[_KERNEL] = fit_patches(tensors[_KERNEL], side)
        changes.append(f"each patch of {side} px is resized to its {old.patch_size} px")
    pixels = student.model_dump(include={"mean", "std", "bands", "pixel_range", "pixel_depth", "colours"})
    if old.channels != student.channels or (old.bands and old.bands != student.bands):
        new = new.replace(**pixels)
        tensors = fit_channels(tensors, old, new)
        changes += filter(None, [channel_change(old, new)])
    elif old.pixel_range and old.pixel_range != student.pixel_range:
        log.warning("The teacher was trained with another pixel_range, and gets the student's.")
    log.info("The teacher is %s%s.", teacher.origin, ": " + "; ".join(changes) if changes else "")
    fitted = teacher._replace(spec=teacher.spec.replace(encoder=new), tensors=tensors)
    return fitted, Teacher(encoder=new, digest=digest(teacher))


def with_teacher(
    config: Config,
    method: Distill,
    spec: ModelSpec,
    teacher: Weights,
    feed: TrainingFeed,
    execution: Execution,
    must_store: bool,
    is_fast: bool,
) -> tuple[Distill, ModelSpec, Weights, TrainingFeed]:
    """Stored features take the teacher's place. A recipe's wish for them gives way where they cannot be had."""
    name, sets = method.taught_by()
    if os.path.exists(place := os.path.expanduser(name)):  # so that the run resumes from any folder
        method = method.replace(teacher=os.path.abspath(place))
    teacher, description = fit_teacher(teacher, spec.encoder)
    spec = spec.replace(teacher=description.replace(is_fast=is_fast))
    if sets:
        store = FeatureStore.in_cache(execution.cache_dir, config.cache_size)
        own = execution._replace(device=host_device()) if execution.on_ipu else execution
        if is_fast or execution.on_ipu:
            own = own._replace(precision="float32", fastest=is_fast, torch=TorchSettings())
        try:
            return method, spec, teacher, with_stored_crops(feed, spec, teacher, sets, own, store)
        except UserError as obstacle:
            if must_store:
                raise UserError(f"{obstacle} Give --teacher_crops 0.") from None
            log.info("%s The teacher runs at each step instead.", obstacle)
    return method.replace(teacher_crops=0), spec, teacher, feed
