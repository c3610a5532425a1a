"""Running a teacher once on a few fixed crops of each sample, and keeping its features in the store."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from typing import Callable, Iterator

import filelock
import numpy as np
import torch

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.loading import load_batches
from maskwork.core.backends.pytorch.casts import autocast
from maskwork.core.backends.pytorch.frozen.check import arithmetic_of, checked_precision, views_to_check
from maskwork.core.backends.pytorch.frozen.model import FrozenModel, Run
from maskwork.core.methods.base import Tensors
from maskwork.core.methods.distillation import compares_class_tokens, targets_of
from maskwork.core.models.spec import ModelSpec
from maskwork.core.models.vit import VisionTransformer
from maskwork.core.weights.model_file import Weights, digest
from maskwork.datasets.batches import MaskedBatches
from maskwork.datasets.feature_store import FeatureStore, key_of, room_for
from maskwork.datasets.feeds import TrainingFeed
from maskwork.datasets.stored_crops import CropSet, StoredBatches, StoredFeed
from maskwork.errors import CanGoOn, UserError
from maskwork.geometry import kept_tokens
from maskwork.jobs import models

log = logging.getLogger(__name__)

MAX_STORED_BYTES = 8 * 2**30
_BATCH = 32  # the same for every run, so that the features are too


def with_stored_crops(
    feed: TrainingFeed, spec: ModelSpec, teacher: Weights, sets: int, execution: Execution, store: FeatureStore
) -> StoredFeed:
    """Refuses a run that is too large for that, or has several shapes."""
    plain, patches, with_class = feed.collate, math.prod(spec.encoder.grid), compares_class_tokens(spec)
    assert isinstance(plain, MaskedBatches)
    if [shape.axes[-2:] for shape in feed.shapes] != [spec.encoder.input_size]:
        raise UserError("The teacher's features cannot be stored for batches that change shape.")
    profile, tokens = plain.source.profile, (with_class + patches, teacher.spec.encoder.width)
    dtype = np.dtype([("tokens", "f2", tokens), ("pixels", profile.dtype, (*feed.shapes[0].axes, profile.channels))])
    kept = kept_tokens(patches, spec.mask_ratio)
    batches = StoredBatches(**vars(plain), sets=sets, dtype=dtype, kept=kept, store=store)
    stored = StoredFeed(feed.plan, batches, feed.micro_batches, feed.bad_files.max_share)
    stored.make_set = teacher_pass = _TeacherPass(stored, teacher, with_class, execution)
    crops = teacher_pass.samples * (batches.sets_in(feed.step(feed.steps - 1).epoch) if feed.steps else 0)
    if crops * dtype.itemsize > MAX_STORED_BYTES or room_for(crops, dtype.itemsize) > store.limit:
        raise UserError(
            f"The teacher's features would take {room_for(crops, dtype.itemsize) / 2**30:,.3g} GiB, and the limit for "
            f"storing them is {MAX_STORED_BYTES / 2**30:g} GiB, or --cache_size if that is less."
        )
    return stored


class _TeacherPass:
    def __init__(self, feed: StoredFeed, teacher: Weights, with_class: bool, execution: Execution) -> None:
        self._teacher, self._with_class, self._execution = teacher, with_class, execution
        self._store, self._dtype, self._bad_files = feed.collate.store, feed.collate.dtype, feed.bad_files
        self._crops = functools.partial(feed.collate.crops, feed.shapes[0])
        self._sets_made = 0
        self.samples = len(feed.collate.source) * feed.collate.views.clips.per_video

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()  # a loader's process gets the feed, and has no use for the teacher

    def __call__(self, number: int, stop: Callable[[], object]) -> CropSet | None:
        if self._execution.fastest:  # it is settled on crops of the first set, so that all sets get one precision
            checked = None
            if numbers := views_to_check(self._execution, self.samples):
                checked = checked_precision(*self._model(), self._execution, self._crops(0, numbers)["pixels"])
            self._execution = self._execution.settled(checked)
        kind = key_of(digest(self._teacher), str(self._with_class), arithmetic_of(self._execution), str(self._dtype))
        parts = [list(range(first, min(first + _BATCH, self.samples))) for first in range(0, self.samples, _BATCH)]
        batches = load_batches(parts, functools.partial(self._crops, number), self._execution.workers)
        try:
            self._store.folder.mkdir(parents=True, exist_ok=True)
            # Of several processes, the first does the work.
            with filelock.FileLock(self._store.folder / f"{kind}.lock"), contextlib.closing(batches):
                return self._fill(batches, number, kind, stop)
        except OSError as error:
            raise CanGoOn(
                f"The teacher's features cannot be stored in {self._store.folder} ({error}). Free some space or give "
                "another --cache_dir."
            ) from None

    def _fill(self, batches: Iterator[Tensors], number: int, kind: str, stop: Callable[[], object]) -> CropSet | None:
        """An entry is named after the teacher and the very pixels, so it is never used for a file that has changed."""
        keys: list[str] = []
        store, index, bad, encoder, made, started = self._store, [], [], None, 0, time.monotonic()
        for batch in batches:
            if stop():
                return None
            self._bad_files.add(batch["bad"].tolist())
            pixels = batch["pixels"].movedim(1, -1).contiguous().numpy()
            own = [key_of(kind, crop.data) for crop in pixels]
            if missing := [row for row, key in enumerate(own) if store.get(key) is None]:
                if encoder is None:
                    log.info("Running the teacher on crop %d of each sample, for %s.", number + 1, store.folder)
                    if number == self._sets_made:  # or two jobs would remove each other's for ever
                        store.make_room(room_for(self.samples - len(keys), self._dtype.itemsize))
                    encoder = FrozenModel(*self._model(), self._execution.products)
                    missing = [row for row, key in enumerate(own) if store.get(key) is None]
                tokens = encoder(batch["pixels"].to(self._execution.device)).cpu().numpy()
                for row in missing:
                    store.put(own[row], np.array((tokens[row], pixels[row]), self._dtype).tobytes())
                made += len(missing)
            keys += own
            index += batch["index"].tolist()
            bad += batch["bad"].tolist()
        if made:
            size = made * self._dtype.itemsize / 2**20
            log.info("That took %.0f s and %.0f MiB, for %d crops.", time.monotonic() - started, size, made)
        self._sets_made = max(self._sets_made, number + 1)
        return CropSet(np.array(keys, "S"), np.array(index), np.array(bad))

    def _model(self) -> tuple[Run, VisionTransformer]:
        encoder = models.build(self._teacher).encoder.to(self._execution.device)

        def run(pixels: torch.Tensor) -> torch.Tensor:
            with autocast(self._execution):
                tokens = encoder(pixels)
            return targets_of(tokens, encoder.architecture, self._with_class)

        return run, encoder
