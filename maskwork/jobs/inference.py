"""Running a frozen model over a source, with each readable sample counted once."""

from __future__ import annotations

import itertools
import math
import sys
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from maskwork.config.resolving.execution import Execution, resolve_execution
from maskwork.config.schema.tasks import EvaluateConfig, InferenceSettings
from maskwork.core.backends import describe_machine, host_device, open_backend
from maskwork.core.backends.base import Backend, Group
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.models.spec import Architecture
from maskwork.core.run.failures import explaining_failures
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.finding import Reading
from maskwork.datasets.transforms.clips import Clips
from maskwork.errors import Problems
from maskwork.geometry import Shape
from maskwork.jobs.models import build
from maskwork.jobs.settings import load_settings

_BATCHES_ON_THE_DEVICE = 256


class Outputs(NamedTuple):
    """One row for each sample that could be read, in the source's order."""

    values: Tensor
    indices: Tensor
    labels: Tensor
    bad_files: list[str]


def clips_of(encoder: Architecture, num_clips: int = 1) -> Clips:
    return Clips(encoder.frame_stride, encoder.fps, num_clips if encoder.video else 1)


def input_of(encoder: Architecture, num_clips: int = 1) -> tuple[Shape, Clips]:
    """What the encoder is shown in evaluation."""
    return Shape(*encoder.input_size, encoder.frames, 1), clips_of(encoder, num_clips)


def _predictions(backend: Backend, feed: EvaluationFeed, title: str | None) -> Iterator[Tensors]:
    batches: Iterable[Tensors] = backend.predict(feed)
    if title and sys.stderr.isatty():
        count = math.ceil(len(feed) / backend.execution.batch.size)
        batches = track(batches, title, count, console=Console(stderr=True), transient=True)
    return iter(batches)


def outputs_of(
    backend: Backend, feed: EvaluationFeed, title: str | None = None, report: Callable[[Tensors], None] | None = None
) -> Outputs:
    """For the whole feed, in every process. Padding and bad files are dropped, and a video's clips are averaged.

    The device is waited for only every few hundred batches, unless each is wanted by `report`.
    """
    own, waiting = [], _predictions(backend, feed, title)
    while chunk := list(itertools.islice(waiting, 1 if report else _BATCHES_ON_THE_DEVICE)):
        own.append({name: torch.cat([batch[name] for batch in chunk]).cpu() for name in chunk[0]})
        if report:
            report(own[-1])
    chunks = [chunk for part in backend.group.gather(own) for chunk in part]
    output, index, valid, bad = (torch.cat([c[name] for c in chunks]) for name in ("output", "index", "valid", "bad"))
    feed.bad_files.add(bad.tolist())
    valid = valid.bool() & ~torch.isin(index, bad)
    indices, rows, counts = index[valid].long().unique(return_inverse=True, return_counts=True)
    values = torch.zeros(len(indices), output.shape[1]).index_add_(0, rows, output[valid].float()) / counts[:, None]
    labels = torch.from_numpy(feed.source.labels[indices.numpy()].astype("int64"))
    return Outputs(values, indices, labels, feed.bad_files.names())


class Inference(NamedTuple):
    """A model in one process, on a CPU or a GPU."""

    execution: Execution
    settings: InferenceSettings

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Inference:
        problems = Problems()
        settings = load_settings(InferenceSettings, given, problems)
        problems.raise_any()
        config = EvaluateConfig(**dict(settings), attention="fused")
        machine = describe_machine(host_device(config.device), Group())._replace(precision="float32")
        execution = resolve_execution(config, [], machine, problems)
        check_capabilities(execution, problems)
        problems.raise_any()
        return cls(execution, settings)

    def reading(self, weights: Weights) -> Reading:
        return Reading.of(self.settings, weights.spec.encoder.video)

    def run(self, weights: Weights, source: Source, title: str | None = None) -> Outputs:
        """`source` is seen through the weights' profile. With a `title`, progress and bad files are shown."""
        feed = self.feed(weights, source, quiet=not title)
        with explaining_failures():
            return outputs_of(open_backend(build(weights), self.execution, Group()), feed, title)

    def feed(self, weights: Weights, source: Source, quiet: bool = False) -> EvaluationFeed:
        shown = input_of(weights.spec.encoder, self.settings.num_clips)
        return EvaluationFeed(source, *shown, self.settings.max_bad_share, quiet)

    def stream(self, method: Method, feed: EvaluationFeed, title: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For outputs too large to keep. Batch by batch: the samples, which could be read, and `[B, clips, ...]`."""
        clips, batch = len(feed) // len(feed.source), self.execution.batch
        whole = self.execution._replace(batch=batch._replace(size=max(1, batch.size // clips) * clips))
        with explaining_failures():
            for found in _predictions(open_backend(method, whole, Group()), feed, title):
                feed.bad_files.add(found["bad"].tolist())
                output, valid = (found[name].unflatten(0, (-1, clips)) for name in ("output", "valid"))
                yield found["index"][::clips], valid.all(1), output.float().cpu()
