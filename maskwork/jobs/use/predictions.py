"""What a model with a head makes of a source, and which of the samples are unfamiliar to it."""

from __future__ import annotations

import functools
from typing import Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwork.core.measure.familiar import Familiar
from maskwork.core.methods.supervised import Supervised
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.jobs.models import build
from maskwork.jobs.use.features import Features, settled_for_head, without_head
from maskwork.jobs.use.inference import Inference, OutputChunk
from maskwork.tasks import task_of
from maskwork.tasks.outputs import UNFAMILIAR
from maskwork.wording import pluralise

_MOST_WAITING = 2**25  # outputs of stored samples, while earlier samples are computed
_USUAL, _FEWEST = 0.1, 3  # a share of unfamiliar samples that chance explains, and a number


class Answer(NamedTuple):
    path: str
    raw: Tensor | None  # the model's output, unless the sample could not be read
    unfamiliar: bool | None = None  # None for a model that remembers no samples

    def outputs(self, spec: ModelSpec) -> dict[str, Tensor]:
        assert self.raw is not None
        flag = {} if self.unfamiliar is None else {UNFAMILIAR: torch.tensor(self.unfamiliar)}
        return {**task_of(spec).answer(spec, self.raw), **flag}


class Predictions:
    """`source` is seen through the weights' profile. A head that `is_fitted` to a frozen encoder reads the store."""

    def __init__(self, inference: Inference, weights: Weights, source: Source, is_fitted: bool) -> None:
        method = build(weights)
        assert isinstance(method, Supervised)
        self._inference, self._weights, self._source, self._method = inference, weights, source, method
        is_plain = is_fitted and not (method.is_dense or method.memory)
        self._reads_store = is_plain and not (inference.execution.on_ipu or inference.group.size > 1)
        self._familiar = Familiar.among(weights.tensors)
        self.unfamiliar = np.zeros(len(source), bool)  # a sample's entry is set before its last chunk comes
        self.bad_files: list[str] = []

    @functools.cached_property
    def feed(self) -> EvaluationFeed:
        return self._inference.feed(self._weights, self._source)

    @property
    def flags_samples(self) -> bool:
        return self._familiar is not None

    def answer(self, index: int, raw: Tensor | None) -> Answer:
        is_judged = self.flags_samples and raw is not None
        return Answer(self._source.name(index), raw, bool(self.unfamiliar[index]) if is_judged else None)

    def answers(self) -> Iterator[Answer]:
        for part in self.in_order("Predicting"):
            for index, readable, output in zip(part.indices.tolist(), part.readable.tolist(), part.clips.mean(1)):
                yield self.answer(index, output if readable else None)

    def in_any_order(self, title: str, print_freq: int = 0) -> Iterator[OutputChunk]:
        if print_freq:  # whose lines are made from the outputs as they are
            self._familiar = None
        if self._reads_store and not print_freq:
            return (part for part, _ in self._from_features(title))
        return self._from_pixels(title, print_freq)

    def in_order(self, title: str) -> Iterator[OutputChunk]:
        """With the samples that cannot be read."""
        count, width = len(self._source), len(self._weights.spec.outputs)
        if not self._reads_store or count * width > _MOST_WAITING:
            yield from self._from_pixels(title)
            return
        every, done = (
            OutputChunk(torch.arange(count), torch.zeros(count, dtype=torch.bool), torch.empty(count, 1, width)),
            0,
        )
        for part, is_computed in self._from_features(title):
            every.readable[part.indices], every.clips[part.indices] = True, part.clips
            if is_computed and len(part.indices):  # those come in order, after all that were stored
                end = int(part.indices[-1]) + 1
                yield OutputChunk(*(own[done:end] for own in every))
                done = end
        yield OutputChunk(*(own[done:] for own in every))

    def _from_features(self, title: str) -> Iterator[tuple[OutputChunk, bool]]:
        inference, source, method = self._inference, self._source, self._method
        *adapted, encoder = without_head(self._weights)
        features = Features(settled_for_head(inference, encoder, source), encoder, source, for_head=True)
        first = torch.zeros(len(source), features.width * len(adapted))
        for one in adapted:
            Features(inference.exact(), one, source, for_head=True).fill(first, title)
        for indices, rows in features.chunks(title):
            self._judge(indices, rows)
            outputs = method.prediction(method.head(torch.cat([first[indices], rows], dim=1))).detach()
            is_read = torch.ones(len(indices), dtype=torch.bool)
            yield OutputChunk(torch.from_numpy(indices), is_read, outputs[:, None]), bool(features.computed)
        self.bad_files = features.bad_files

    def _from_pixels(self, title: str, print_freq: int = 0) -> Iterator[OutputChunk]:
        self._method.adds_summary = bool(self._familiar)
        parts = self._inference.chunks(self._method, self.feed, title, print_freq)
        yield from self._without_summaries(parts, len(self._familiar.centre)) if self._familiar else parts
        self.bad_files = self.feed.bad_files.names()

    def _without_summaries(self, parts: Iterator[OutputChunk], width: int) -> Iterator[OutputChunk]:
        """The tiles of a mask come one by one, so the last sample's sum is carried over to the next chunk."""
        shape = (-1, *self._weights.spec.encoder.input_size) if self._method.is_dense else (-1,)
        last, total = -1, torch.zeros(width + 1)
        for part in (part for part in parts if len(part.indices)):
            indices, which = part.indices.unique_consecutive(return_inverse=True)
            counted = torch.nn.functional.pad(part.clips[..., -width:].mean(1), (0, 1), value=1.0)
            totals = torch.zeros(len(indices), width + 1).index_add_(0, which, counted)
            totals[0] += total if indices[0] == last else 0
            last, total = int(indices[-1]), totals[-1]
            self._judge(indices.numpy(), totals[:, :-1] / totals[:, -1:])
            yield part._replace(clips=part.clips[..., :-width].unflatten(2, shape))

    def _judge(self, indices: np.ndarray, summaries: Tensor) -> None:
        if self._familiar:
            self.unfamiliar[indices] = self._familiar.is_unfamiliar(summaries).numpy()


def unfamiliar_warning(count: int, total: int) -> list[str]:
    if count < max(_FEWEST, _USUAL * total):
        return []
    return [
        f"{count:,} of the {pluralise(total, 'sample')} are unlike those that the model was trained on, where about 2% "
        "would be usual. If the camera, the site or the subject has changed, label some of these and fit again."
    ]
