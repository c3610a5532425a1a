"""The attentive probe: a linear classifier on tokens that learned queries have pooled. The tokens stay on disk."""

from __future__ import annotations

import functools
import math
from typing import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_QUERIES = 16
_BATCH = 64
_EPOCHS, _LEAST_STEPS = 10, 500
_RATE, _DECAY = 1e-3, 0.1
_BYTES_AT_ONCE = 2**27  # of tokens, in one pass


class Tokens:
    """Each sample's `[tokens, width]`, which `read_one` gives by its number."""

    def __init__(self, read_one: Callable[[int], Tensor], count: int) -> None:
        self._read_one, self.count, self.shape = read_one, count, read_one(0).shape

    def mean_and_spread(self) -> tuple[Tensor, Tensor]:
        each = (self._read_one(row).float() for row in range(self.count))
        mean, squares = (
            functools.reduce(torch.add, (torch.stack([x.mean(0), x.square().mean(0)]).double() for x in each))
            / self.count
        )
        return mean.float(), (squares - mean.square()).clamp(min=0).sqrt().float() + 1e-6

    def read(self, rows: Sequence[int]) -> Tensor:
        return torch.stack(list(map(self._read_one, rows)))


class _Probe(nn.Module):
    """Each query gives its own share of the pooled channels. At the start every query takes the mean."""

    def __init__(self, mean: Tensor, spread: Tensor, classes: int) -> None:
        super().__init__()
        width, share = len(mean), math.ceil(len(mean) / _QUERIES)
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)
        self.queries = nn.Parameter(torch.zeros(_QUERIES, width))
        self.values = nn.Parameter(torch.eye(_QUERIES * share, width).reshape(_QUERIES, share, width))
        self.weight = nn.Parameter(torch.zeros(classes, _QUERIES * share))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, tokens: Tensor) -> Tensor:
        x = tokens.to(self.bias.device).float().sub_(self.get_buffer("mean")).div_(self.get_buffer("spread"))
        pooled = (self.queries @ x.mT).softmax(-1) @ x
        return F.linear(torch.einsum("bqw,qsw->bqs", pooled, self.values).flatten(1), self.weight, self.bias)


def attentive_predict(train: Tokens, labels: Tensor, queries: Tokens, device: str) -> Tensor:
    probe, labels = _Probe(*train.mean_and_spread(), int(labels.max()) + 1).to(device), labels.to(device)
    at_once = max(1, _BYTES_AT_ONCE // (4 * train.shape.numel()))
    per_epoch = math.ceil(train.count / _BATCH)
    epochs = max(_EPOCHS, math.ceil(_LEAST_STEPS / per_epoch))
    optimiser = torch.optim.AdamW(probe.parameters(), _RATE, weight_decay=_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * per_epoch)
    generator = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(train.count, generator=generator).tensor_split(per_epoch):
            for rows in batch.split(at_once):
                loss = F.cross_entropy(probe(train.read(rows.tolist())), labels[rows], reduction="sum")
                (loss / len(batch)).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    with torch.no_grad():
        parts = torch.arange(queries.count).split(min(at_once, _BATCH))
        return torch.cat([probe(queries.read(rows.tolist())).argmax(1).cpu() for rows in parts])
