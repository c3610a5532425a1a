"""A frozen model's outputs for a source. They are taken from the store where it has them, and put there if not."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import shutil
from typing import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from maskwork import __version__
from maskwork.core.backends.pytorch.frozen.check import arithmetic_of
from maskwork.core.measure.attentive import Tokens
from maskwork.core.measure.ridge import in_parts
from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.base import Method, Segment, Tensors
from maskwork.core.methods.pooled import feature_parts
from maskwork.core.methods.supervised import Supervised
from maskwork.core.weights.model_file import Weights, digest, with_prefix
from maskwork.datasets.feature_store import FeatureStore, key_of, room_for
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source, Subset
from maskwork.errors import RunFailed, UserError
from maskwork.files import scratch_folder
from maskwork.jobs.models import build, encoder_of
from maskwork.jobs.use.inference import Inference, OutputChunk, Outputs
from maskwork.jobs.use.precision import settled
from maskwork.tasks import task_of
from maskwork.tasks.scorer import Scorer

log = logging.getLogger(__name__)

_PIXELS = 1  # raise it whenever a file comes to give other pixels


class Features:
    """One row for each sample of `source`, which is seen through the encoder's profile. They are those of `embed`, or
    else those that a head reads. A store that is small or read-only costs only time.
    """

    def __init__(self, inference: Inference, encoder: Weights, source: Source, for_head: bool = False) -> None:
        self._inference, self._encoder, self._source, self._for_head = inference, encoder, source, for_head
        self.width = len(feature_parts(encoder.spec)) * encoder.spec.encoder.width
        self.bad_files: list[str] = []
        self.computed = 0  # samples that the store did not have

    def chunks(self, title: str) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indices and their rows, in any order. With several processes, a sample may come twice."""
        inference, source, size = self._inference, self._source, 4 * self.width
        store = inference.store()
        keys = keys_of(inference, self._encoder, source, "head" if self._for_head else "pooled")
        is_missing = np.ones(len(source), bool)
        for part in in_parts(np.arange(len(source))):
            if found := {at: data for at in part.tolist() if (key := keys[at]) and (data := store.get(key))}:
                is_missing[list(found)] = False
                rows = np.stack([np.frombuffer(data, np.float32) for data in found.values()])
                yield np.array(list(found)), torch.from_numpy(rows)
        missing = np.flatnonzero(np.any(inference.group.gather(is_missing), axis=0))
        if not len(missing):
            return
        feed, self.computed = feed_of(inference, self._encoder, source, missing), len(missing)
        keeps = any(keys) and room_for(len(source), size) <= store.limit and inference.group.local_rank == 0
        keeps = keeps and _tries(lambda: store.make_room(room_for(len(missing), size)))
        method = build(self._encoder, functools.partial(features_of, is_dense=False) if self._for_head else None)
        for indices, values in map(OutputChunk.means, inference.chunks(method, feed, title)):
            rows = missing[indices.numpy()]
            keeps = keeps and _tries(functools.partial(_keep, store, [keys[row] for row in rows], values.numpy()))
            yield rows, values
        self.bad_files = feed.bad_files.names()

    def fill(self, values: Tensor, title: str) -> np.ndarray:
        """Returns the indices of the samples that could be read."""
        is_read = np.zeros(len(self._source), bool)
        for indices, rows in self.chunks(title):
            values[indices], is_read[indices] = rows.to(values.dtype), True
        return np.flatnonzero(is_read)


def pooled_features(inference: Inference, encoder: Weights, source: Source, title: str) -> Outputs:
    features = Features(inference, encoder, source)
    values = torch.zeros(len(source), features.width)
    indices = torch.from_numpy(features.fill(values, title))
    return Outputs(values if len(indices) == len(source) else values[indices], indices, features.bad_files)


def without_head(weights: Weights) -> list[Weights]:
    """The encoders that stand under a head, in the order of its inputs and with its pool.

    An adapted one is described together with the frozen one, whose input it takes.
    """
    frozen = encoder_of(weights._replace(spec=weights.spec.replace(adapted=None)))
    frozen = frozen._replace(spec=frozen.spec.replace(pool=weights.spec.pool))
    if not weights.spec.adapted:
        return [frozen]
    spec = frozen.spec.replace(adapted=weights.spec.adapted)
    return [weights._replace(spec=spec, tensors=with_prefix(weights.tensors, "adapted.")), frozen]


def scored_from_features(
    inference: Inference, weights: Weights, source: Source, title: str
) -> tuple[Scorer, list[str]]:
    """For a head on a frozen encoder, whose features may well be in the store. Also gives the bad files."""
    *adapted, encoder = without_head(weights)
    features, method = Features(settled(inference, encoder, source), encoder, source, for_head=True), build(weights)
    assert isinstance(method, Supervised) and inference.group.size == 1
    scorer = task_of(weights.spec).scorer(source, weights.spec)
    first = torch.zeros(len(source), features.width * len(adapted))
    for one in adapted:
        Features(inference.exact(), one, source, for_head=True).fill(first, title)
    for indices, rows in features.chunks(title):
        scorer.add(indices, method.prediction(method.head(torch.cat([first[indices], rows], dim=1))).detach())
    return scorer, features.bad_files


@contextlib.contextmanager
def stored_tokens(
    inference: Inference, encoder: Weights, sources: dict[str, Source]
) -> Iterator[list[tuple[Outputs, Tokens]]]:
    """For each source, by its title: the mean features, and the class token and the patches of all a sample's clips.

    Tokens stay on disk. Where the store cannot keep them, they are there only until the block ends.
    """
    known, store = encoder.spec.encoder, inference.store()
    clips = inference.settings.num_clips if known.video else 1
    count = clips * (known.class_token + math.prod(known.grid))
    record = np.dtype([("mean", "f4", known.width), ("tokens", "f2", (count, known.width))])
    keys = {title: keys_of(inference, encoder, source, "tokens") for title, source in sources.items()}
    with contextlib.ExitStack() as stack:
        if room_for(sum(map(len, keys.values())), record.itemsize) > store.limit or not all(map(any, keys.values())):
            store = FeatureStore(stack.enter_context(scratch_folder(store.folder.parent)) / "features", 2**62)
        names = {title: [key or key_of(title, str(at)) for at, key in enumerate(own)] for title, own in keys.items()}
        missing = {title: np.flatnonzero([store.get(key) is None for key in own]) for title, own in names.items()}
        make_room(store, room_for(sum(map(len, missing.values())), record.itemsize), "The attentive probe")
        yield [_tokens(inference, encoder, sources[t], t, store, names[t], missing[t], record) for t in sources]


def _tokens(
    inference: Inference,
    encoder: Weights,
    source: Source,
    title: str,
    store: FeatureStore,
    keys: list[str],
    missing: np.ndarray,
    record: np.dtype,
) -> tuple[Outputs, Tokens]:
    def read(index: int, field: str) -> Tensor:
        if (data := store.get(keys[index], mark_as_used=False)) is None:
            raise RunFailed(f"Tokens in {store.folder} are damaged or gone. Run the same command again.")
        return torch.from_numpy(np.frombuffer(data, record)[field][0].copy())

    is_read, bad_files = np.ones(len(source), bool), []
    if len(missing):
        method, feed = build(encoder, _AllTokens), feed_of(inference, encoder, source, missing)
        for part in inference.chunks(method, feed, title):
            patches, records = part.clips[:, :, method.encoder.prefix :], np.empty(len(part.indices), record)
            with_class = torch.cat([part.clips[:, :, : int(encoder.spec.encoder.class_token)], patches], dim=2)
            records["mean"], records["tokens"] = patches.mean(2).mean(1).numpy(), with_class.flatten(1, 2).numpy()
            is_read[missing[part.indices.numpy()]] = part.readable.numpy()
            for index, one in zip(missing[part.indices.numpy()], records):
                if is_read[index]:
                    store.put(keys[index], one.tobytes())
        bad_files = feed.bad_files.names()
    indices = np.flatnonzero(is_read)
    means = torch.stack([read(index, "mean") for index in indices.tolist()])
    return Outputs(means, torch.from_numpy(indices), bad_files), Tokens(
        lambda row: read(indices[row], "tokens"), len(indices)
    )


class _AllTokens(Method):
    def segments(self) -> list[Segment]:
        return [Segment("tokens", self._tokens, ("encoder",), 0)]

    def _tokens(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": self.encoder(batch["pixels"])}


def keys_of(inference: Inference, weights: Weights, source: Source, kind: str) -> list[str | None]:
    """The weights' digest covers their description, and so the view and the pixel profile."""
    execution = inference.execution
    how = f"{execution.device} {arithmetic_of(execution)} {inference.settings.num_clips}"
    model = f"{__version__} {_PIXELS} {kind} {digest(weights)} {how}"
    return [(file := source.identity(index)) and key_of(model, file) for index in range(len(source))]


def feed_of(inference: Inference, weights: Weights, source: Source, missing: np.ndarray) -> EvaluationFeed:
    feed = inference.feed(weights, Subset(source, missing))
    feed.bad_files.total = len(source)
    return feed


def _keep(store: FeatureStore, keys: list[str | None], values: np.ndarray) -> None:
    for key, row in zip(keys, values):
        if key:
            store.put(key, row.tobytes())


def _tries(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError as error:
        log.warning("Features cannot be kept (%s), so they will be computed again. Give another --cache_dir.", error)
        return False
    return True


def make_room(store: FeatureStore, needed: int, user: str) -> None:
    store.folder.mkdir(parents=True, exist_ok=True)
    if needed:
        store.make_room(needed)
    if needed > (free := shutil.disk_usage(store.folder).free):
        raise UserError(
            f"{user} keeps {needed / 2**30:,.1f} GiB of tokens in {store.folder} while it runs, and "
            f"{free / 2**30:,.1f} GiB are free. Give another --cache_dir."
        )
