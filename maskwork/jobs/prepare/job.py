"""A training job, with nothing left to decide."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from maskwork.config.resolving.batch import BatchLayout
from maskwork.config.resolving.execution import Execution
from maskwork.config.schema.tasks import Config
from maskwork.core.backends import open_backend
from maskwork.core.backends.base import Backend, Group
from maskwork.core.methods.base import Method
from maskwork.core.models.spec import ModelSpec
from maskwork.core.optim.schedule import Schedule
from maskwork.core.weights.model_file import Weights, load_strictly, with_prefix
from maskwork.core.weights.transfer import start_from
from maskwork.datasets.batches import Maskers
from maskwork.datasets.feeds import TrainingFeed
from maskwork.datasets.sources.base import Splits
from maskwork.datasets.sources.splitting.division import Division
from maskwork.jobs import models
from maskwork.jobs.methods import MethodConfig


class Job(NamedTuple):
    config: Config  # resolved
    method: MethodConfig
    spec: ModelSpec
    start: Weights | None
    execution: Execution
    schedule: Schedule
    splits: Splits
    division: Division | None  # how the splits were cut from the data; None for generated data
    feed: TrainingFeed
    maskers: Maskers
    group: Group
    is_blank: bool  # whether the model sees next to nothing of the data
    teacher: Weights | None = None  # where the method runs a frozen one
    sliced_from: Weights | None = None  # the teacher, where a new run starts as a slice of it

    @property
    def data_path(self) -> str | None:
        """None for a Dataset, too."""
        return self.config.data_path if isinstance(self.config.data_path, str) else None

    def stored_settings(self) -> dict[str, Any]:
        return self.config.as_stored()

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
        return self._replace(config=self.config.replace(**execution.as_settings()), execution=execution, feed=feed)

    def open_backend(self, method: Method | None = None) -> Backend:
        return open_backend(method or self.build_method(), self.execution, self.group, self.schedule)
