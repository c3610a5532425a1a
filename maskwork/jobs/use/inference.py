"""Running a frozen model over a source, with each readable sample counted once."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from maskwork.config.resolving.execution import Execution, resolve_execution
from maskwork.config.resolving.pipeline import Placement
from maskwork.config.resolving.unused import mention_unused
from maskwork.config.schema.tasks import ExecutionConfig, InferenceSettings
from maskwork.core.backends import choose_device, describe_machine, join_group, open_backend
from maskwork.core.backends.base import Backend, Group
from maskwork.core.backends.pytorch.capabilities import check_capabilities
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.models.spec import ModelSpec
from maskwork.core.run.failures import explaining_failures
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.feature_store import FeatureStore
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source
from maskwork.errors import Problems
from maskwork.jobs.models import build, views_of
from maskwork.jobs.prepare.settings import load_settings
from maskwork.jobs.use.compiling import Compiled
from maskwork.jobs.use.progress import with_loss_lines, with_progress
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer

_BATCHES_ON_THE_DEVICE = 256
_VALUES_AT_ONCE = 2**21


class Outputs(NamedTuple):
    """One row for each sample that could be read, in the source's order."""

    values: Tensor
    indices: Tensor
    bad_files: list[str]


class OutputChunk(NamedTuple):
    """Some of a source's samples."""

    indices: Tensor
    readable: Tensor
    clips: Tensor  # `[samples, clips, ...]`: the output for each, or one for all tiles

    def means(self) -> tuple[Tensor, Tensor]:
        """The samples that could be read, and their outputs over all clips."""
        return self.indices[self.readable], self.clips.mean(1)[self.readable]


def chunks_of(
    backend: Backend, feed: EvaluationFeed, batches: Iterator[Tensors] | None = None
) -> Iterator[OutputChunk]:
    """Every sample once, in every process; with one process, in order. No more than a few batches' outputs are held.

    A method that is dense gives each tile by itself, in order. `batches` are the back end's, if they are watched.
    """
    rounds = _rounds(batches or backend.predict(feed), backend.group, feed)
    if not feed.views.zoom:
        return _with_all_clips(rounds, feed.views.clips.per_video)
    tiles = map(_in_order, rounds)
    return tiles if backend.method.is_dense else _over_all_tiles(tiles, feed, backend.method.highest_outputs)


def _rounds(batches: Iterator[Tensors], group: Group, feed: EvaluationFeed) -> Iterator[Tensors]:
    """The device is waited for only every few hundred batches."""
    while found := [part for part in group.gather(_next_batches(batches, _VALUES_AT_ONCE // group.size)) if part]:
        rows = _joined(found)
        feed.bad_files.add(rows["bad"].tolist())
        yield rows


def _in_order(rows: Tensors) -> OutputChunk:
    order = rows["number"].argsort()[int((rows["number"] < 0).sum()) :]
    return OutputChunk(rows["index"][order].long(), rows["valid"][order].bool(), rows["output"][order, None].float())


def _over_all_tiles(parts: Iterator[OutputChunk], feed: EvaluationFeed, highest: int) -> Iterator[OutputChunk]:
    """Their mean, but the `highest` value of so many first outputs."""
    count, total, most, is_readable = 0, torch.zeros(()), torch.zeros(()), torch.tensor(True)
    for part in parts:
        done = []
        for index, readable, output in zip(*part):
            most = output[:, :highest].maximum(most) if count else output[:, :highest]
            count, total, is_readable = count + 1, total + output.double(), is_readable & readable
            if count == feed.counts[int(index)]:
                done.append((index, is_readable, torch.cat([most, (total / count).float()[:, highest:]], 1)))
                count, total, is_readable = 0, torch.zeros(()), torch.tensor(True)
        if done:
            yield OutputChunk(*map(torch.stack, zip(*done)))


def _with_all_clips(rounds: Iterator[Tensors], clips: int) -> Iterator[OutputChunk]:
    unfinished: list[Tensors] = []  # clips of videos that have more to come
    for found in rounds:
        rows = _joined([*unfinished, found]) if unfinished else found
        index, order = rows["index"].sort(stable=True)
        _, which, counts = index.unique(return_inverse=True, return_counts=True)
        is_whole = counts[which] == clips
        whole, rest = order[is_whole & (index >= 0)].view(-1, clips), order[~is_whole & (index >= 0)]
        unfinished = [{name: field[rest] for name, field in rows.items()}] if len(rest) else []
        yield OutputChunk(
            rows["index"][whole[:, 0]].long(), rows["valid"][whole].bool().all(1), rows["output"][whole].float()
        )


def _next_batches(batches: Iterator[Tensors], most_values: int) -> Tensors:
    taken = []
    for batch in batches:
        taken.append(batch)
        if len(taken) == _BATCHES_ON_THE_DEVICE or len(taken) * batch["output"].numel() >= most_values:
            break
    return _joined(taken) if taken else {}


def _joined(batches: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}


def scored(parts: Iterable[OutputChunk], source: Source, spec: ModelSpec) -> Scorer:
    scorer = task_of(spec).scorer(source, spec)
    for part in parts:
        indices, outputs = part.means()
        scorer.add(indices.numpy(), outputs)
    return scorer


class Inference(NamedTuple):
    """Where and how a frozen model is run."""

    execution: Execution
    settings: InferenceSettings
    group: Group = Group()

    @classmethod
    def of(cls, settings: InferenceSettings, depth: int, together: bool = False) -> Inference:
        """For an encoder of that depth. With `together`, the processes that were started together share the work."""
        given = settings.model_fields_set & ExecutionConfig.model_fields.keys()
        config = ExecutionConfig.model_construct(**{name: getattr(settings, name) for name in given})
        device = choose_device(config)
        group = join_group(device) if together else Group()
        machine = describe_machine(device, group)
        if not device.startswith("ipu"):
            machine = machine._replace(precision="float32")  # so that the figures do not depend on the machine
        execution = resolve_execution(config, [depth], machine, problems := Problems())
        check_capabilities(execution, problems)
        problems.raise_any()
        mention_unused(config, execution)
        return cls(execution, settings, group)

    @classmethod
    @contextlib.contextmanager
    def together(cls, settings: InferenceSettings, depth: int) -> Iterator[Inference]:
        inference = cls.of(settings, depth, together=True)
        with contextlib.closing(inference.group), explaining_failures():
            yield inference

    @classmethod
    def resolve(cls, given: Mapping[str, Any], weights: Weights) -> Inference:
        settings = load_settings(InferenceSettings, given, problems := Problems())
        problems.raise_any()
        return cls.of(settings, weights.spec.encoder.depth)

    def run(self, weights: Weights, source: Source) -> Outputs:
        """Quietly, and without the store. `source` is seen through the weights' profile."""
        feed = self.feed(weights, source, quiet=True)
        indices, values = map(torch.cat, zip(*(part.means() for part in self.chunks(build(weights), feed))))
        return Outputs(values, indices, feed.bad_files.names())

    def exact(self) -> Inference:
        """Without the faster products that the precision `fastest` allows."""
        return self._replace(execution=self.execution.settled(None))

    def alone(self) -> Inference:
        """For work that the other processes take no part in."""
        batch = self.execution.batch._replace(replicas=max(1, self.execution.batch.replicas // self.group.size))
        placement = self.execution.placement if self.execution.on_ipu else Placement()
        return Inference(self.execution._replace(batch=batch, placement=placement), self.settings)

    def store(self) -> FeatureStore:
        return FeatureStore.in_cache(self.execution.cache_dir, self.settings.cache_size)

    def feed(self, weights: Weights, source: Source, quiet: bool = False) -> EvaluationFeed:
        views = views_of(weights.spec.encoder, self.settings.num_clips)
        return EvaluationFeed(source, views, self.settings.max_bad_share, quiet)

    def chunks(
        self, method: Method, feed: EvaluationFeed, title: str = "", print_freq: int = 0
    ) -> Iterator[OutputChunk]:
        """Progress is shown under the `title`, or with `print_freq` as in training."""
        with explaining_failures(), contextlib.closing(open_backend(method, self.execution, self.group)) as backend:
            if self.settings.compile_only:
                raise Compiled(backend.compile_all(None, feed))
            batches = backend.predict(feed)
            if print_freq and self.group.is_writer:
                batches = with_loss_lines(batches, backend, feed.source, print_freq)
            elif title and self.group.size == 1:
                batches = with_progress(batches, len(feed), title)
            yield from chunks_of(backend, feed, batches)
