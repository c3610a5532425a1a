"""Training on a few fixed crops of each sample, which are stored together with what a teacher makes of them.

A set has one crop of every sample. The first epochs use one set, and more come in as the run goes on, so a short run
pays for few. The crops do not depend on the run's seed, so that other runs can use them too.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch

from maskwork.datasets.batches import Batch, MaskedBatches, Ticket
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import TrainingFeed
from maskwork.geometry import Shape

EPOCHS_PER_SET = 6


@dataclass
class StoredBatches(MaskedBatches):
    """Without `files`, as when speed or memory is measured, the batches have fresh crops and zeros for tokens."""

    sets: int
    tokens: tuple[int, int]  # the count and width of a crop's tokens: any class token, then the patches
    kept: int  # patches that the student sees
    files: list[Path] = field(default_factory=list)

    def sets_in(self, epoch: int) -> int:
        return min(self.sets, 1 + epoch // EPOCHS_PER_SET)

    def record_type(self, shape: Shape) -> np.dtype:
        pixels = self.source.profile.dtype, (*shape.axes, self.source.profile.channels)
        return np.dtype([("index", "i8"), ("bad", "i8"), ("tokens", "f2", self.tokens), ("pixels", *pixels)])

    def crops(self, shape: Shape, number: int, samples: list[int]) -> Batch:
        """Those samples' crops in the set of that `number`."""
        loaded = self.load(shape, samples, Draws("stored crops", number, samples))
        return {name: torch.as_tensor(values) for name, values in zip(("pixels", "index", "bad"), loaded)}

    def _one_step(self, tickets: list[Ticket]) -> Batch:
        step = tickets[0].step
        records = np.zeros(len(tickets), self.record_type(step.shape))
        if self.files:
            draws = self._draws(step, np.array([ticket.offset for ticket in tickets]))
            chosen = (draws.child("set").uniform() * self.sets_in(step.epoch)).astype(int)
            for row, (ticket, number) in enumerate(zip(tickets, chosen)):
                records[row] = np.fromfile(
                    self.files[number], records.dtype, 1, offset=ticket.sample * records.itemsize
                )[0]
            fields = {name: records[name].copy() for name in ("pixels", "index", "bad")}
            fields.update(self.fields(tickets, fields["index"], Draws(self.seed, "step", tickets[0].number), draws))
            batch = {name: torch.from_numpy(values) for name, values in fields.items()}
            batch["pixels"] = batch["pixels"].movedim(-1, 1)
        else:
            batch = super()._one_step(tickets)
        ids = batch["ids_shuffle"].numpy()
        first = self.tokens[0] - ids.shape[1]
        places = np.pad(ids[:, : self.kept] + first, ((0, 0), (first, 0)))
        return {**batch, "teacher_tokens": torch.from_numpy(records["tokens"][np.arange(len(ids))[:, None], places])}


class StoredFeed(TrainingFeed):
    """`store` gives the file of a set, by its number."""

    collate: StoredBatches
    store: Callable[[int], Path]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "store"}  # it holds the teacher

    def __copy__(self) -> StoredFeed:
        twin = object.__new__(StoredFeed)
        vars(twin).update(vars(self))
        return twin

    def prepare(self, first: int, steps_per_call: int) -> int:
        def needed(call: int) -> int:
            return self.collate.sets_in(self.step(call + steps_per_call - 1).epoch)

        files = self.collate.files
        files += map(self.store, range(len(files), needed(first)))
        return next(
            (call for call in range(first, self.steps, steps_per_call) if needed(call) > len(files)), self.steps
        )
