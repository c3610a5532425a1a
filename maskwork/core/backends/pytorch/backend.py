"""Training and prediction with plain PyTorch."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Generator, Iterator

import torch
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Backend, FeedsEvaluation, FeedsTraining, Group, Steps
from maskwork.core.backends.loading import load_batches
from maskwork.core.backends.pytorch.casts import autocast, cast_once
from maskwork.core.backends.pytorch.frozen.check import checked_precision, views_to_check
from maskwork.core.backends.pytorch.frozen.model import FrozenModel
from maskwork.core.backends.pytorch.one_graph import OneGraph
from maskwork.core.backends.pytorch.optimiser import Optimiser
from maskwork.core.backends.pytorch.runners import Pipeline, Runner, WholeModel
from maskwork.core.backends.pytorch.tuning import tune
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.optim.schedule import Rates, Schedule


class PyTorchBackend(Backend):
    def __init__(self, method: Method, execution: Execution, group: Group, schedule: Schedule | None) -> None:
        super().__init__(method, execution, group, schedule)
        self.host_device = execution.device
        self._cuda = execution.device == "cuda"
        self._device = torch.device("cuda", torch.cuda.current_device()) if self._cuda else torch.device("cpu")
        self._copies = torch.cuda.Stream() if self._cuda else None
        self._batches: Iterator[Tensors] = iter(())
        self._loader = contextlib.ExitStack()
        tune(method.to(self._device), execution)

    @functools.cached_property
    def _runner(self) -> Runner:
        execution, settings = self.execution, self.execution.torch
        # Several processes keep DistributedDataParallel, whose exchange of gradients overlaps the backward pass.
        whole = settings.compile and self.group.size == 1 and not settings.activation_checkpointing
        kind = Pipeline if execution.placement.pipeline else OneGraph if whole or execution.replays else WholeModel
        return kind(self.method, self.group, execution)

    @functools.cached_property
    def _optimiser(self) -> Optimiser:
        assert self.schedule
        return Optimiser(
            self.method, self.schedule, self.execution, self._device, self._runner.owns, self._runner.stages
        )

    def begin(self, feed: FeedsTraining, steps: Steps) -> None:
        execution = self.execution
        self.method.train()
        if execution.synthetic:
            resident = {shape: self._to_device(feed.example(shape)) for shape in feed.shapes}
            count = execution.batch.accumulation
            self._batches = (resident[feed.step(number).shape] for number in steps for _ in range(count))
        else:

            def load(skipped: int) -> Generator[Tensors, None, None]:
                tickets = feed.tickets(steps, self._runner.replica, execution.batch.replicas)
                rest = itertools.islice(tickets, skipped, None)
                return load_batches(rest, feed.collate, execution.workers, self._cuda)

            loaded = self._mending(feed, load)
            self._loader.callback(loaded.close)
            self._batches = (self._to_device(self.next_batch(loaded)) for _ in itertools.count())

    def step(self, rates: Rates) -> Tensor:
        loss = self._runner.backward(self._batches, self.execution.batch.accumulation, self._optimiser.loss_scale)
        return self._optimiser.step(loss, rates)[None]

    def end(self) -> None:
        self._loader.close()
        self._batches = iter(())

    def weights(self) -> Tensors:
        self._runner.share_weights()
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.method.stored().items()}

    def state(self) -> Tensors:
        if self._runner.stages is None:
            return self._optimiser.state()
        parts = self.group.gather(self._optimiser.state() if self._runner.replica == 0 else {})
        return {name: tensor for part in parts for name, tensor in part.items()}

    def restore(self, weights: Tensors, state: Tensors) -> None:
        self.method.restore(weights)
        self._optimiser.restore(state)

    def predict(self, feed: FeedsEvaluation) -> Iterator[Tensors]:
        # Without gradients the whole model fits, so every process of a pipeline takes its own samples.
        if self.execution.placement.pipeline:
            self._runner.share_weights()
        was_training = self.method.training
        self.method.eval()
        if self.schedule is None and not self.execution.torch.compile:
            yield from self._frozen_predictions(feed)
        else:
            with cast_once(self.method, self.execution, lambda name: True):
                yield from self._predictions(feed, self.execution.batch.size, self.execution.torch.compile, self._infer)
        self.method.train(was_training)

    def _frozen_predictions(self, feed: FeedsEvaluation) -> Iterator[Tensors]:
        def run(pixels: Tensor) -> Tensor:
            with autocast(self.execution):
                return self.method({"pixels": pixels})

        precision, size = self.execution.products, self.execution.batch.size
        if numbers := views_to_check(self.execution, len(feed)):
            sample = feed.collate(numbers)
            precision = checked_precision(run, self.method.encoder, self.execution, sample["pixels"][sample["valid"]])
        model = FrozenModel(run, self.method.encoder, precision)
        return self._predictions(feed, size, False, lambda batch: model(self._to_device(batch)["pixels"]))

    def _infer(self, batch: Tensors) -> Tensor:
        with torch.no_grad(), autocast(self.execution):
            return self.method(self._to_device(batch))

    def _to_device(self, batch: Tensors) -> Tensors:
        """The host runs ahead of a GPU, so a copy on a stream of its own overlaps the work that is already queued."""
        wanted = {name: batch[name] for name in self.method.inputs(batch)}
        if self._copies is None:
            return wanted
        with torch.cuda.stream(self._copies):
            moved = {name: tensor.to(self._device, non_blocking=True) for name, tensor in wanted.items()}
        computing = torch.cuda.current_stream()
        computing.wait_stream(self._copies)
        for tensor in moved.values():
            tensor.record_stream(computing)
        return moved
