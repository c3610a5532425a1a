"""A frozen teacher: fitting it to its student, and storing its features for fixed crops."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import math
import time
from pathlib import Path
from typing import Generator, NamedTuple

import filelock
import numpy as np
import torch

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends import host_device
from maskwork.core.backends.loading import load_batches
from maskwork.core.backends.pytorch.casts import autocast
from maskwork.core.methods.base import Tensors
from maskwork.core.methods.distillation import compares_class_tokens, targets_of
from maskwork.core.models.spec import Architecture, ModelSpec, Teacher
from maskwork.core.weights.channels import channel_change, fit_channels
from maskwork.core.weights.model_file import Weights, digest
from maskwork.core.weights.transfer import fit_patches
from maskwork.datasets.batches import MaskedBatches
from maskwork.datasets.feeds import TrainingFeed
from maskwork.datasets.stored_crops import StoredBatches, StoredFeed
from maskwork.errors import RunFailed, UserError
from maskwork.files import atomic_path, cache_folder
from maskwork.geometry import kept_tokens
from maskwork.jobs import models

log = logging.getLogger(__name__)

MAX_STORED_BYTES = 8 * 2**30
_BATCH = 32  # the same for every run, so that the features are too
_KERNEL = "encoder.patch_embed.proj.weight"


def open_teacher(model: str) -> Weights:
    if not model:
        raise UserError("Distillation needs a teacher, as in --teacher facebook/dinov2-small.")
    return models.encoder_of(models.open_model(model))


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
    pixels = student.model_dump(include={"mean", "std", "bands", "pixel_range", "pixel_depth"})
    if old.channels != student.channels or (old.bands and old.bands != student.bands):
        new = new.replace(**pixels)
        tensors = fit_channels(tensors, old, new)
        changes += filter(None, [channel_change(old, new)])
    elif old.pixel_range and old.pixel_range != student.pixel_range:
        log.warning("The teacher was trained with another pixel_range, and gets the student's.")
    log.info("The teacher is %s%s.", teacher.origin, ": " + "; ".join(changes) if changes else "")
    fitted = teacher._replace(spec=teacher.spec.replace(encoder=new), tensors=tensors)
    return fitted, Teacher(encoder=new, digest=digest(teacher))


def with_stored_crops(
    feed: TrainingFeed, spec: ModelSpec, teacher: Weights, sets: int, execution: Execution, cache_dir: str | None
) -> StoredFeed:
    """Refuses a run that is too large for that, or has several shapes."""
    plain, patches = feed.collate, math.prod(spec.encoder.grid)
    assert isinstance(plain, MaskedBatches)
    tokens = compares_class_tokens(spec) + patches, teacher.spec.encoder.width
    batches = StoredBatches(**vars(plain), sets=sets, tokens=tokens, kept=kept_tokens(patches, spec.mask_ratio))
    if [shape.axes[-2:] for shape in feed.shapes] != [spec.encoder.input_size]:
        raise UserError("The teacher's features cannot be stored for batches that change shape.")
    used = batches.sets_in(feed.step(feed.steps - 1).epoch) if feed.steps else 0
    samples = len(plain.source) * plain.crop.clips.per_video
    if (size := used * samples * batches.record_type(feed.shapes[0]).itemsize) > MAX_STORED_BYTES:
        raise UserError(
            f"The teacher's features would take {size / 2**30:,.0f} GiB, and the limit for storing them is "
            f"{MAX_STORED_BYTES / 2**30:g} GiB."
        )
    stored = StoredFeed(feed.plan, batches, feed.micro_batches, feed.bad_files.max_share)
    stored.store = _Store(stored, samples, teacher, compares_class_tokens(spec), execution, cache_dir).file
    return stored


class _Store(NamedTuple):
    feed: StoredFeed
    samples: int
    teacher: Weights
    with_class: bool
    execution: Execution
    cache_dir: str | None

    def file(self, number: int) -> Path:
        """A file is named after the teacher and the very pixels, so it is never used for files that have changed."""
        execution = self.execution
        if execution.on_ipu:
            execution = execution._replace(device=host_device(), precision="float32")
        key = hashlib.sha256(f"{digest(self.teacher)} {self.with_class} {execution.precision}".encode())
        with contextlib.closing(self._crops(number)) as batches:
            for batch in batches:
                self.feed.bad_files.add(batch["bad"].tolist())
                key.update(f"{list(batch['pixels'].shape)}{batch['index'].tolist()}{batch['bad'].tolist()}".encode())
                key.update(batch["pixels"].movedim(1, -1).contiguous().numpy().data)
        path = cache_folder(self.cache_dir) / "teachers" / f"{key.hexdigest()[:32]}.bin"
        size = self.samples * self.feed.collate.record_type(self.feed.shapes[0]).itemsize
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):  # of several processes, the first does the work
                if not path.exists() or path.stat().st_size != size:
                    log.info("Running the teacher on crop %d of each sample, for %s.", number + 1, path.parent)
                    started = time.monotonic()
                    self._write(path, number, execution)
                    log.info("That took %.0f s and %.0f MiB.", time.monotonic() - started, size / 2**20)
        except OSError as error:
            raise RunFailed(
                f"The teacher's features cannot be stored in {path.parent} ({error}). Free some space or give another "
                "--cache_dir, and add --resume."
            ) from None
        return path

    def _crops(self, number: int) -> Generator[Tensors, None, None]:
        parts = [list(range(first, min(first + _BATCH, self.samples))) for first in range(0, self.samples, _BATCH)]
        load = functools.partial(self.feed.collate.crops, self.feed.shapes[0], number)
        return load_batches(parts, load, self.execution.workers, False)

    @torch.no_grad()
    def _write(self, path: Path, number: int, execution: Execution) -> None:
        encoder = models.build(self.teacher).encoder.to(execution.device)
        with atomic_path(path) as partial, open(partial, "wb") as file, contextlib.closing(
            self._crops(number)
        ) as crops:
            for batch in crops:
                with autocast(execution):
                    tokens = encoder(batch["pixels"].to(execution.device))
                tokens = targets_of(tokens, encoder.architecture, self.with_class).cpu()
                records = np.empty(len(tokens), self.feed.collate.record_type(self.feed.shapes[0]))
                for name, values in {**batch, "pixels": batch["pixels"].movedim(1, -1), "tokens": tokens}.items():
                    records[name] = values.numpy()
                file.write(records.tobytes())
