"""Running a frozen model over a source, with each readable sample counted once."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from maskwork.config.schema.tasks import InferenceSettings
from maskwork.core.backends import describe_machine, host_device
from maskwork.core.backends.base import Group
from maskwork.core.backends.loading import load_batches
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture
from maskwork.core.models.vit import VisionTransformer
from maskwork.core.run.failures import explaining_failures
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.datasets.transforms.crops import Clips
from maskwork.errors import Problems, UserError
from maskwork.geometry import Shape
from maskwork.jobs.settings import load_settings


class Outputs(NamedTuple):
    """One row for each sample that could be read, in the source's order."""

    values: Tensor
    indices: Tensor
    labels: Tensor
    bad_files: list[str]


class Inference(NamedTuple):
    device: str
    workers: int
    batch_size: int
    num_clips: int = 1
    max_bad_share: float = 1.0
    cache_dir: str | None = None


def resolve_inference(given: Mapping[str, Any]) -> Inference:
    problems = Problems()
    settings = load_settings(InferenceSettings, given, problems)
    problems.raise_any()
    machine = describe_machine(host_device(settings.device), Group())
    rest = settings.model_dump(exclude={"device", "num_workers"})
    return Inference(machine.device, machine.workers(settings.num_workers), **rest)


def clips_of(encoder: Architecture, num_clips: int = 1) -> Clips:
    return Clips(encoder.frame_stride, encoder.fps, num_clips if encoder.video else 1)


def input_of(encoder: Architecture, num_clips: int = 1) -> tuple[Shape, Clips]:
    """What the encoder is shown in evaluation."""
    return Shape(*encoder.input_size, encoder.frames, 1), clips_of(encoder, num_clips)


def per_sample(feed: EvaluationFeed, batches: Sequence[Tensors]) -> Outputs:
    """Drop padding and bad files from batches of `output`, and average a video's clips."""
    output, index, valid, bad = (
        torch.cat([batch[name] for batch in batches]) for name in ("output", "index", "valid", "bad")
    )
    feed.bad_files.add(bad[bad >= 0].tolist())
    valid = valid.bool() & ~torch.isin(index, bad)
    indices, rows, counts = index[valid].long().unique(return_inverse=True, return_counts=True)
    values = torch.zeros(len(indices), output.shape[1]).index_add_(0, rows, output[valid].float()) / counts[:, None]
    labels = torch.from_numpy(feed.source.labels[indices.numpy()].astype("int64"))
    return Outputs(values, indices, labels, feed.bad_files.names())


def run_on_host(
    model: Callable[[Tensor], Tensor],
    encoder: Architecture,
    source: Source,
    settings: Inference,
    title: str | None = None,
) -> Outputs:
    """`model` takes uint8 pixels on `settings.device`. With a `title`, progress and bad files are shown."""
    feed = EvaluationFeed(source, *input_of(encoder, settings.num_clips), settings.max_bad_share, quiet=not title)
    numbers = feed.batches(settings.batch_size)
    loaded = load_batches(numbers, feed.collate, min(settings.workers, len(numbers) - 1))
    batches: Iterable[Tensors] = loaded
    if title and sys.stderr.isatty():
        batches = track(batches, title, len(numbers), console=Console(stderr=True), transient=True)
    results = []
    with torch.no_grad(), explaining_failures(), contextlib.closing(loaded):
        for batch in batches:
            output = model(batch.pop("pixels").to(settings.device)).cpu()
            # Copies, or each batch would keep a worker's shared memory open and each class token all the tokens.
            results.append({name: tensor.clone() for name, tensor in {"output": output, **batch}.items()})
    return per_sample(feed, results)


def check_pool(encoder: VisionTransformer, pool: str) -> None:
    if pool not in ("mean", "cls"):
        raise UserError(f"pool cannot be {pool!r}: it is mean or cls.")
    if pool == "cls" and not encoder.prefix:
        raise UserError("This encoder has no class token. Use the pool mean.")


def extract(
    encoder: VisionTransformer, source: Source, settings: Inference, pool: str = "mean", title: str | None = None
) -> Outputs:
    """Features from every patch of the evaluation crop, in float32, so they are the same each time."""
    check_pool(encoder, pool)
    encoder.to(settings.device)
    return run_on_host(
        lambda pixels: encoder.pool(encoder(pixels), pool), encoder.architecture, source, settings, title
    )
