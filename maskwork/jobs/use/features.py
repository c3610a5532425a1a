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
from maskwork.core.measure.attentive import Tokens
from maskwork.core.methods.base import Method, Segment, Tensors
from maskwork.core.weights.model_file import Weights, digest
from maskwork.datasets.feature_store import FeatureStore, key_of, room_for
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.sources.base import Source, Subset
from maskwork.errors import RunFailed, UserError
from maskwork.files import scratch_folder
from maskwork.jobs.models import build
from maskwork.jobs.use.inference import Inference, OutputChunk, Outputs

log = logging.getLogger(__name__)

_PIXELS = 1  # raise it whenever a file comes to give other pixels


def pooled_features(inference: Inference, encoder: Weights, source: Source, title: str) -> Outputs:
    """`source` is seen through the encoder's profile. A store that is small or read-only costs only time."""
    store, keys, width = _store(inference), _keys(inference, encoder, source, "pooled"), encoder.spec.encoder.width
    values, is_read = np.zeros((len(source), width), np.float32), np.zeros(len(source), bool)
    for index, key in enumerate(keys):
        if key and (data := store.get(key)):
            values[index], is_read[index] = np.frombuffer(data, np.float32), True
    missing, bad_files = np.flatnonzero(~is_read), []
    if len(missing):
        feed = _feed(inference, encoder, source, missing)
        keeps = any(keys) and room_for(len(source), values[0].nbytes) <= store.limit
        keeps = keeps and _tries(lambda: store.make_room(room_for(len(missing), values[0].nbytes)))
        for indices, found in map(OutputChunk.means, inference.chunks(build(encoder), feed, title)):
            rows = missing[indices.numpy()]
            values[rows], is_read[rows] = found.numpy(), True
            keeps = keeps and _tries(functools.partial(_keep, store, [keys[row] for row in rows], values[rows]))
        bad_files = feed.bad_files.names()
    indices = torch.from_numpy(np.flatnonzero(is_read))
    return Outputs(torch.from_numpy(values if is_read.all() else values[is_read]), indices, bad_files)


@contextlib.contextmanager
def stored_tokens(
    inference: Inference, encoder: Weights, sources: dict[str, Source]
) -> Iterator[list[tuple[Outputs, Tokens]]]:
    """For each source, by its title: the mean features, and the class token and the patches of all a sample's clips.

    Tokens stay on disk. Where the store cannot keep them, they are there only until the block ends.
    """
    known, store = encoder.spec.encoder, _store(inference)
    clips = inference.settings.num_clips if known.video else 1
    count = clips * (known.class_token + math.prod(known.grid))
    record = np.dtype([("mean", "f4", known.width), ("tokens", "f2", (count, known.width))])
    keys = {title: _keys(inference, encoder, source, "tokens") for title, source in sources.items()}
    with contextlib.ExitStack() as stack:
        if room_for(sum(map(len, keys.values())), record.itemsize) > store.limit or not all(map(any, keys.values())):
            store = FeatureStore(stack.enter_context(scratch_folder(store.folder.parent)) / "features", 2**62)
        names = {title: [key or key_of(title, str(at)) for at, key in enumerate(own)] for title, own in keys.items()}
        missing = {title: np.flatnonzero([store.get(key) is None for key in own]) for title, own in names.items()}
        _make_room(store, room_for(sum(map(len, missing.values())), record.itemsize))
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
        with torch.device("meta"):
            method = _AllTokens(encoder.spec)
        method.encoder, feed = build(encoder).encoder, _feed(inference, encoder, source, missing)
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


def _store(inference: Inference) -> FeatureStore:
    return FeatureStore.in_cache(inference.execution.cache_dir, inference.settings.cache_size)


def _keys(inference: Inference, weights: Weights, source: Source, kind: str) -> list[str | None]:
    """The weights' digest covers their description, and so the view and the pixel profile."""
    execution = inference.execution
    how = f"{execution.device} {execution.precision} {inference.settings.num_clips}"
    model = f"{__version__} {_PIXELS} {kind} {digest(weights)} {how}"
    return [(file := source.identity(index)) and key_of(model, file) for index in range(len(source))]


def _feed(inference: Inference, weights: Weights, source: Source, missing: np.ndarray) -> EvaluationFeed:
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


def _make_room(store: FeatureStore, needed: int) -> None:
    store.folder.mkdir(parents=True, exist_ok=True)
    if needed:
        store.make_room(needed)
    if needed > (free := shutil.disk_usage(store.folder).free):
        raise UserError(
            f"The attentive probe keeps {needed / 2**30:,.1f} GiB of tokens in {store.folder} while it runs, and "
            f"{free / 2**30:,.1f} GiB are free. Give another --cache_dir."
        )
