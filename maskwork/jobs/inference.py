"""Running a frozen model over a source, with each readable sample counted once."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from maskwork.config.loading.layers import merge
from maskwork.config.resolving.layout import default_workers
from maskwork.config.schema.tasks import InferenceSettings
from maskwork.core.backends import describe_machine, host_device
from maskwork.core.backends.base import Group
from maskwork.core.backends.loading import load_batches
from maskwork.core.methods.base import Tensors
from maskwork.core.models.spec import Architecture
from maskwork.core.run.failures import explaining_failures
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.errors import Problems
from maskwork.jobs.specs import input_of


class Outputs(NamedTuple):
    """One row for each sample that could be read, in the source's order."""

    values: Tensor
    indices: Tensor
    labels: Tensor
    bad_files: list[str]


def inference_settings(given: Mapping[str, Any]) -> InferenceSettings:
    problems = Problems()
    settings = merge(InferenceSettings, [given], problems)
    problems.raise_any()
    device = host_device(settings.device)
    workers = (
        default_workers(describe_machine(device, Group())) if settings.num_workers is None else settings.num_workers
    )
    return settings.model_copy(update={"device": device, "num_workers": workers})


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
    settings: InferenceSettings,
    title: str | None = None,
) -> Outputs:
    """`model` takes uint8 pixels on `settings.device`. With a `title`, progress and bad files are shown."""
    feed = EvaluationFeed(source, *input_of(encoder, settings.num_clips), settings.max_bad_share, quiet=not title)
    tickets = feed.tickets(settings.batch_size)
    loaded = load_batches(tickets, feed.collate, min(settings.num_workers or 0, len(tickets) - 1))
    batches: Iterable[Tensors] = loaded
    if title and sys.stderr.isatty():
        batches = track(batches, title, len(tickets), console=Console(stderr=True), transient=True)
    results = []
    with torch.no_grad(), explaining_failures(), contextlib.closing(loaded):
        for batch in batches:
            output = model(batch.pop("pixels").to(settings.device)).cpu()
            # Copies, or each batch would keep a worker's shared memory open and each class token all the tokens.
            results.append({name: tensor.clone() for name, tensor in {"output": output, **batch}.items()})
    return per_sample(feed, results)
