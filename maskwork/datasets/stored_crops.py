"""Training on a few fixed crops of each sample, which are stored together with what a teacher makes of them.

A set has one crop of every sample. The first epochs use one set, and more come in as the run goes on, so a short run
pays for few. The crops do not depend on the run's seed, so that other runs can use them too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, NamedTuple

import numpy as np
import torch

from maskwork.datasets.batches import Batch, MaskedBatches, Ticket
from maskwork.datasets.draws import Draws
from maskwork.datasets.feature_store import FeatureStore
from maskwork.datasets.feeds import TrainingFeed
from maskwork.errors import CanGoOn
from maskwork.geometry import Shape

EPOCHS_PER_SET = 6


class CropSet(NamedTuple):
    """For each sample."""

    keys: np.ndarray  # in the store
    index: np.ndarray  # type: ignore[assignment]
    bad: np.ndarray


@dataclass
class StoredBatches(MaskedBatches):
    """Without `ready` sets, as when speed or memory is measured, the batches have fresh crops and zeros for tokens."""

    sets: int
    dtype: np.dtype  # of a crop's record: its `tokens`, with any class token first, and its `pixels`
    kept: int  # patches that the student sees
    store: FeatureStore
    ready: list[CropSet] = field(default_factory=list)

    def sets_in(self, epoch: int) -> int:
        return min(self.sets, 1 + epoch // EPOCHS_PER_SET)

    def crops(self, shape: Shape, number: int, samples: list[int]) -> Batch:
        """Those samples' crops in the set of that `number`."""
        loaded = self.load(shape, samples, Draws("stored crops", number, samples))
        return {name: torch.as_tensor(values) for name, values in zip(("pixels", "index", "bad"), loaded)}

    def _one_step(self, tickets: list[Ticket]) -> Batch:
        step = tickets[0].step
        records = np.zeros(len(tickets), self.dtype)
        if self.ready:
            draws = self._draws(step, np.array([ticket.offset for ticket in tickets]))
            chosen = (draws.child("set").uniform() * self.sets_in(step.epoch)).astype(int)
            crops = [(self.ready[number], ticket.sample) for ticket, number in zip(tickets, chosen)]
            for row, (crop_set, sample) in enumerate(crops):
                records[row] = np.frombuffer(self._read(crop_set.keys[sample].decode()), records.dtype)[0]
            index, bad = np.array([(own.index[sample], own.bad[sample]) for own, sample in crops]).T.copy()
            fields = {"index": index, "bad": bad, "pixels": records["pixels"].copy()}
            fields.update(self.masks(tickets, Draws(self.seed, "step", tickets[0].number), draws))
            batch = {name: torch.from_numpy(values) for name, values in fields.items()}
            batch["pixels"] = batch["pixels"].movedim(-1, 1)
        else:
            batch = super()._one_step(tickets)
        ids = batch["ids_shuffle"].numpy()
        first = records["tokens"].shape[1] - ids.shape[1]
        places = np.pad(ids[:, : self.kept] + first, ((0, 0), (first, 0)))
        return {**batch, "teacher_tokens": torch.from_numpy(records["tokens"][np.arange(len(ids))[:, None], places])}

    def _read(self, key: str) -> memoryview:
        if (data := self.store.get(key, mark_as_used=False)) is None:
            raise CanGoOn(f"The teacher's features do not stay in {self.store.folder}. Give another --cache_dir.")
        return data


class StoredFeed(TrainingFeed):
    """`make_set` takes a set's number and a way to ask whether to stop. It gives None if it did."""

    collate: StoredBatches
    make_set: Callable[[int, Callable[[], object]], CropSet | None]

    def prepare(self, first: int, steps_per_call: int, stop: Callable[[], object] = bool) -> int:
        def needed(call: int) -> int:
            return self.collate.sets_in(self.step(call + steps_per_call - 1).epoch)

        ready = self.collate.ready
        while len(ready) < needed(first) and (made := self.make_set(len(ready), stop)):
            ready.append(made)
        calls = range(first, self.steps, steps_per_call)
        return next((call for call in calls if needed(call) > len(ready)), self.steps)

    def mend(self) -> bool:
        ready = self.collate.ready
        ready[:] = [self.make_set(number, bool) or old for number, old in enumerate(ready)]
        return True
