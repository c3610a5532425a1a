"""A frozen model's outputs for a source. They are taken from the store where it has them, and put there if not."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import shutil
from typing import Any, Callable, Iterator, Mapping, Tuple

import numpy as np
import torch
from torch import Tensor

from maskwork import __version__
from maskwork.core.backends.pytorch.capabilities import fastest_precision
from maskwork.core.backends.pytorch.frozen.check import arithmetic_of, has_choice
from maskwork.core.measure.attentive import Tokens
from maskwork.core.measure.ridge import in_parts
from maskwork.core.methods.adapted import features_of
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.methods.pooled import feature_parts, pooled_columns
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights, digest, with_prefix
from maskwork.datasets.feature_store import FeatureStore, key_of, room_for
from maskwork.datasets.sources.base import Source, Subset
from maskwork.errors import RunFailed, UserError
from maskwork.files import scratch_folder
from maskwork.jobs.models import build, encoder_of
from maskwork.jobs.use.inference import Inference, OutputChunk, Outputs
from maskwork.jobs.use.precision import settled

log = logging.getLogger(__name__)

_PIXELS = 1  # raise it whenever a file comes to give other pixels
_LOOKED_AT = 256  # files
RecordOf = Callable[[int, Tensor], Tuple[Any, ...]]  # takes a sample's index, and the outputs for its clips


def _name_of(inference: Inference, weights: str, kind: str) -> str:
    """All that an entry depends on, but for its file. `weights` is their digest."""
    how = f"{inference.execution.device} {arithmetic_of(inference.execution)} {inference.settings.num_clips}"
    return f"{__version__} {_PIXELS} {kind} {weights} {how}"


class _Stored:
    """What a frozen model gives for each sample of `source`, which is seen through its profile.

    The weights' digest covers their description, so each of the `keys` stands for the view and the profile too.
    """

    def __init__(self, inference: Inference, encoder: Weights, source: Source, kind: str) -> None:
        self._inference, self._encoder, self._source = inference, encoder, source
        model = _name_of(inference, digest(encoder), kind)
        files = [None] * len(source) if inference.settings.compile_only else map(source.identity, range(len(source)))
        self.keys = [file and key_of(model, file) for file in files]
        self.bad_files: list[str] = []
        self.computed = 0  # samples that the store did not have

    def _agree_on(self, is_stored: np.ndarray) -> None:
        """What any process lacks is computed by them all."""
        self._missing = np.flatnonzero(~np.all(self._inference.group.gather(is_stored), axis=0))
        self.computed = len(self._missing)

    def _compute(self, method: Callable[[ModelSpec], Method] | None, title: str) -> Iterator[OutputChunk]:
        if len(self._missing):
            feed = self._inference.feed(self._encoder, Subset(self._source, self._missing))
            feed.bad_files.total = len(self._source)
            for part in self._inference.chunks(build(self._encoder, method), feed, title):
                yield part._replace(indices=torch.from_numpy(self._missing)[part.indices])
            self.bad_files = feed.bad_files.names()


class Features(_Stored):
    """One row for each sample: that of `embed`, or what a head reads. A small or read-only store costs only time."""

    def __init__(self, inference: Inference, encoder: Weights, source: Source, for_head: bool = False) -> None:
        super().__init__(inference, encoder, source, "head" if for_head else "pooled")
        self._method = functools.partial(features_of, is_dense=False) if for_head else None
        self.width = len(feature_parts(encoder.spec)) * encoder.spec.encoder.width

    def chunks(self, title: str) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indices and their rows, in any order. With several processes, a sample may come twice."""
        store, keys, size = self._inference.store(), self.keys, 4 * self.width
        is_stored = np.zeros(len(keys), bool)
        for part in in_parts(np.arange(len(keys))):
            if found := {at: data for at in part.tolist() if (key := keys[at]) and (data := store.get(key))}:
                is_stored[list(found)] = True
                rows = np.stack([np.frombuffer(data, np.float32) for data in found.values()])
                yield np.array(list(found)), torch.from_numpy(rows)
        self._agree_on(is_stored)
        keeps = any(keys) and room_for(len(keys), size) <= store.limit and self._inference.group.local_rank == 0
        room = room_for(self.computed, size)
        for indices, values in map(OutputChunk.means, self._compute(self._method, title)):
            keeps, room = keeps and _kept(store, room, [keys[at] for at in indices.tolist()], values.numpy()), 0
            yield indices.numpy(), values

    def fill(self, values: Tensor, title: str, columns: slice = slice(None)) -> np.ndarray:
        """Returns the indices of the samples that could be read."""
        is_read = np.zeros(len(self.keys), bool)
        for indices, rows in self.chunks(title):
            values[indices], is_read[indices] = rows[:, columns].to(values.dtype), True
        return np.flatnonzero(is_read)


def pooled_features(inference: Inference, encoder: Weights, source: Source, title: str) -> Outputs:
    features = Features(inference, encoder, source)
    return _filled(features, features.width, slice(None), title)


def _filled(features: Features, width: int, columns: slice, title: str) -> Outputs:
    values = torch.zeros(len(features.keys), width)
    indices = torch.from_numpy(features.fill(values, title, columns))
    return Outputs(values if len(indices) == len(values) else values[indices], indices, features.bad_files)


def embedded(inference: Inference, encoder: Weights, source: Source, title: str) -> Outputs:
    """As `pooled_features`. Of a whole view they are a part of what a head reads, so the two share their entries."""
    known, spec = encoder.spec.encoder, encoder.spec.replace(pool="levels")
    room = room_for(len(source), 4 * len(feature_parts(spec)) * known.width)
    if known.eval_view != "whole" or room > inference.store().limit:
        return pooled_features(settled(inference, encoder, source), encoder, source, title)
    whole = encoder._replace(spec=spec)
    features = Features(settled_for_head(inference, whole, source), whole, source, for_head=True)
    return _filled(features, known.width, pooled_columns(encoder.spec), title)


def settled_for_head(inference: Inference, encoder: Weights, source: Source) -> Inference:
    """As `settled`. But the fastest precision of all is one in which most of the features are stored already."""
    execution = inference.execution
    if not has_choice(execution):
        return settled(inference, encoder, source)
    precisions = "float32", fastest_precision(execution.device)
    options = [inference._replace(execution=execution.settled(precision)) for precision in precisions]

    def count() -> list[float]:
        files, weights, store = some_files(source), digest(encoder), inference.store()
        names = (_name_of(option, weights, "head") for option in options)
        return [sum(store.has(key_of(name, file)) for file in files) / max(1, len(files)) for name in names]

    shares = inference.group.on_writer(count)
    if max(shares) > max(0.5, min(shares)):
        return options[shares.index(max(shares))]
    return settled(inference, encoder, source)


def some_files(source: Source) -> list[str]:
    """The identities of enough of them to tell what the store has."""
    return list(filter(None, map(source.identity, range(0, len(source), len(source) // _LOOKED_AT + 1))))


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


class Records(_Stored):
    """A record on disk for each sample, for outputs that are too large to hold in memory.

    What another job removes from the store is computed again, and kept where no other job looks.
    """

    def look_in(self, store: FeatureStore, dtype: np.dtype, title: str) -> int:
        """Returns how many are missing. A sample that has no key of its own is called after the `title`."""
        self._agree_on(np.array([bool(key and store.get(key) is not None) for key in self.keys]))
        self._stores, self.dtype, self._title = [store], dtype, title
        self._names = [key or key_of(title, str(index)) for index, key in enumerate(self.keys)]
        self.is_read = ~np.isin(np.arange(len(self.keys)), self._missing)
        return self.computed

    def fill(self, method: Callable[[ModelSpec], Method], record_of: RecordOf, own: Callable[[], FeatureStore]) -> None:
        """`own` makes a store for this job alone."""
        self._method, self._record_of, self._own = method, record_of, own
        self._put_missing()

    def get(self, index: int, *fields: str) -> list[Tensor]:
        if (data := self._find(index)) is None:
            log.info("Some features have left %s, and are computed again.", self._stores[0].folder)
            self._inference, self._stores = self._inference.alone(), [self._stores[0], self._own()]
            self._missing = np.flatnonzero([read and self._find(at) is None for at, read in enumerate(self.is_read)])
            self._put_missing()
            if (data := self._find(index)) is None:
                raise RunFailed(f"{self._source.name(index)} can no longer be read. Check that it is still there.")
        return [torch.from_numpy(np.frombuffer(data, self.dtype)[field][0].copy()) for field in fields]

    def _find(self, index: int) -> memoryview | None:
        return next(filter(None, (store.get(self._names[index], mark_as_used=False) for store in self._stores)), None)

    def _put_missing(self) -> None:
        for part in self._compute(self._method, self._title):
            for index, clips in zip(part.indices[part.readable].tolist(), part.clips[part.readable]):
                self._stores[-1].put(self._names[index], np.array(self._record_of(index, clips), self.dtype).tobytes())
                self.is_read[index] = True


@contextlib.contextmanager
def stored_records(
    inference: Inference,
    encoder: Weights,
    sources: Mapping[str, Source],
    method: Callable[[ModelSpec], Method],
    dtype: np.dtype,
    record_of: RecordOf,
    share: float = 1.0,
) -> Iterator[list[Records]]:
    """For each source, by its title. If they would exceed their `share` of the store, they last only for the block."""
    store = inference.store()
    each = {title: Records(inference, encoder, source, str(dtype)) for title, source in sources.items()}
    fits = room_for(sum(map(len, sources.values())), dtype.itemsize) <= share * store.limit
    with contextlib.ExitStack() as stack:

        @functools.lru_cache(maxsize=None)
        def own() -> FeatureStore:
            return FeatureStore(stack.enter_context(scratch_folder(inference.execution.cache_dir)) / "features", 2**62)

        if not (fits and all(any(records.keys) for records in each.values())):
            store = own()
        if missing := sum(records.look_in(store, dtype, title) for title, records in each.items()):
            _make_room(store, room_for(missing, dtype.itemsize))
        for records in each.values():
            records.fill(method, record_of, own)
        yield list(each.values())


@contextlib.contextmanager
def stored_tokens(
    inference: Inference, encoder: Weights, sources: dict[str, Source]
) -> Iterator[list[tuple[Outputs, Tokens]]]:
    """For each source, by its title: the mean features, and the class token and the patches of all a sample's clips."""
    known = encoder.spec.encoder
    count = (inference.settings.num_clips if known.video else 1) * (known.class_token + math.prod(known.grid))
    dtype = np.dtype([("mean", "f4", known.width), ("tokens", "f2", (count, known.width))])

    def record_of(index: int, clips: Tensor) -> tuple[np.ndarray, ...]:
        first, patches = clips[:, : int(known.class_token)], clips[:, known.class_token + known.registers :]
        return patches.mean(1).mean(0).numpy(), torch.cat([first, patches], dim=1).flatten(0, 1).numpy()

    def opened(records: Records) -> tuple[Outputs, Tokens]:
        indices = np.flatnonzero(records.is_read).tolist()
        means = torch.stack([records.get(index, "mean")[0] for index in indices])
        tokens = Tokens(lambda row: records.get(indices[row], "tokens")[0], len(indices))
        return Outputs(means, torch.tensor(indices), records.bad_files), tokens

    with stored_records(inference, encoder, sources, _AllTokens, dtype, record_of) as each:
        yield list(map(opened, each))


class _AllTokens(Method):
    def _features(self, batch: Tensors, carried: Tensors) -> Tensors:
        return {"output": self.encoder(batch["pixels"])}


def _kept(store: FeatureStore, room: int, keys: list[str | None], values: np.ndarray) -> bool:
    """Makes that much `room` first."""
    try:
        if room:
            store.make_room(room)
        for key, row in zip(keys, values):
            if key:
                store.put(key, row.tobytes())
    except OSError as error:
        log.warning("Features cannot be kept (%s), so they will be computed again. Give another --cache_dir.", error)
        return False
    return True


def _make_room(store: FeatureStore, needed: int) -> None:
    store.folder.mkdir(parents=True, exist_ok=True)
    store.make_room(needed)
    if needed > (free := shutil.disk_usage(store.folder).free):
        raise UserError(
            f"The command keeps {needed / 2**30:,.1f} GiB of tokens in {store.folder} while it runs, and "
            f"{free / 2**30:,.1f} GiB are free. Give another --cache_dir."
        )
