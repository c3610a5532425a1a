"""Running a teacher once on a few fixed crops of each sample, and keeping its features in the store."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from typing import Callable, Generator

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
from maskwork.errors import RunFailed, UserError
from maskwork.geometry import kept_tokens
from maskwork.jobs import models

log = logging.getLogger(__name__)

MAX_STORED_BYTES = 8 * 2**30
_BATCH = 32  # the same for every run, so that the features are too


def with_stored_crops(
    feed: TrainingFeed, spec: ModelSpec, teacher: Weights, sets: int, execution: Execution, store: FeatureStore
) -> StoredFeed:
    """Refuses a run that is too large for that, or has several shapes."""
    plain, patches = feed.collate, math.prod(spec.encoder.grid)
    assert isinstance(plain, MaskedBatches)
    tokens, kept = (
        (compares_class_tokens(spec) + patches, teacher.spec.encoder.width),
        kept_tokens(patches, spec.mask_ratio),
    )
    batches = StoredBatches(**vars(plain), sets=sets, tokens=tokens, kept=kept, store=store)
    if [shape.axes[-2:] for shape in feed.shapes] != [spec.encoder.input_size]:
        raise UserError("The teacher's features cannot be stored for batches that change shape.")
    used = batches.sets_in(feed.step(feed.steps - 1).epoch) if feed.steps else 0
    samples, each = len(plain.source) * plain.views.clips.per_video, batches.record_type(feed.shapes[0]).itemsize
    if used * samples * each > MAX_STORED_BYTES or room_for(used * samples, each) > store.limit:
        raise UserError(
            f"The teacher's features would take {room_for(used * samples, each) / 2**30:,.3g} GiB, and the limit for "
            f"storing them is {MAX_STORED_BYTES / 2**30:g} GiB, or --cache_size if that is less."
        )
    stored = StoredFeed(feed.plan, batches, feed.micro_batches, feed.bad_files.max_share)
    stored.make_set = _TeacherPass(stored, samples, teacher, compares_class_tokens(spec), execution).make_set
    return stored


class _TeacherPass:
    def __init__(
        self, feed: StoredFeed, samples: int, teacher: Weights, with_class: bool, execution: Execution
    ) -> None:
        self._feed, self._samples, self._teacher, self._with_class = feed, samples, teacher, with_class
        self._execution = execution
        self._store, self._record_type = feed.collate.store, feed.collate.record_type(feed.shapes[0])

    def make_set(self, number: int, stop: Callable[[], object]) -> CropSet | None:
        self._settle()
        precision = arithmetic_of(self._execution)
        kind = key_of(digest(self._teacher), str(self._with_class), precision, str(self._record_type))
        try:
            self._store.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(
                self._store.folder / f"{kind}.lock"
            ):  # of several processes, the first does the work
                return self._go_through(number, kind, stop)
        except OSError as error:
            raise RunFailed(
                f"The teacher's features cannot be stored in {self._store.folder} ({error}). Free some space or give "
                "another --cache_dir, and add --resume."
            ) from None

    def _go_through(self, number: int, kind: str, stop: Callable[[], object]) -> CropSet | None:
        """An entry is named after the teacher and the very pixels, so it is never used for a file that has changed."""
        keys: list[str] = []
        device = self._execution.device
        index, bad, encoder, made, started = [], [], None, 0, time.monotonic()
        with contextlib.closing(self._crops(number)) as batches:
            for batch in batches:
                if stop():
                    return None
                self._feed.bad_files.add(batch["bad"].tolist())
                pixels = batch["pixels"].movedim(1, -1).contiguous().numpy()
                own = [key_of(kind, crop.data) for crop in pixels]
                if missing := [row for row, key in enumerate(own) if self._store.get(key) is None]:
                    if encoder is None:
                        log.info(
                            "Running the teacher on crop %d of each sample, for %s.", number + 1, self._store.folder
                        )
                        self._store.make_room(room_for(self._samples - len(keys), self._record_type.itemsize))
                        encoder = FrozenModel(*self._model(), self._execution.products)
                        missing = [row for row, key in enumerate(own) if self._store.get(key) is None]
                    records = np.empty(len(own), self._record_type)
                    records["pixels"], records["tokens"] = pixels, encoder(batch["pixels"].to(device)).cpu().numpy()
                    for row in missing:
                        self._store.put(own[row], records[row].tobytes())
                    made += len(missing)
                keys += own
                index += batch["index"].tolist()
                bad += batch["bad"].tolist()
        if made:
            size = made * self._record_type.itemsize / 2**20
            log.info("That took %.0f s and %.0f MiB, for %d crops.", time.monotonic() - started, size, made)
        return CropSet(np.array(keys, "S"), np.array(index), np.array(bad))

    def _crops(self, number: int) -> Generator[Tensors, None, None]:
        parts = [list(range(first, min(first + _BATCH, self._samples))) for first in range(0, self._samples, _BATCH)]
        load = functools.partial(self._feed.collate.crops, self._feed.shapes[0], number)
        return load_batches(parts, load, self._execution.workers, False)

    def _settle(self) -> None:
        """On crops of the first set, so that all sets get one precision."""
        if not self._execution.fastest:
            return
        checked = None
        if numbers := views_to_check(self._execution, self._samples):
            pixels = self._feed.collate.crops(self._feed.shapes[0], 0, numbers)["pixels"]
            checked = checked_precision(*self._model(), self._execution, pixels)
        self._execution = self._execution.settled(checked)

    def _model(self) -> tuple[Run, VisionTransformer]:
        encoder = models.build(self._teacher).encoder.to(self._execution.device)

        def run(pixels: torch.Tensor) -> torch.Tensor:
            with autocast(self._execution):
                tokens = encoder(pixels)
            return targets_of(tokens, encoder.architecture, self._with_class)

        return run, encoder
