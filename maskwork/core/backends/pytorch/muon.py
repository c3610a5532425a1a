"""Muon: momentum, made nearly orthogonal, for the blocks' matrices.

`torch.optim.Muon` takes one matrix at a time, always in bfloat16, and cannot skip a step without waiting for the
device. Here all matrices of one shape go through together.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from maskwork.core.methods.base import Tensors

_MOMENTUM = 0.95
_ROUNDS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # as published with the method
_ADAMW_RMS = 0.2  # an update is scaled to the usual size of AdamW's, so that rates and decay mean the same


def is_for_muon(name: str, parameter: Tensor) -> bool:
    return ".blocks." in name and parameter.ndim == 2


def orthogonalise(matrices: Tensor) -> Tensor:
    """`[count, rows, columns]`, with every singular value brought near 1 by Newton-Schulz iteration."""
    a, b, c = _QUINTIC
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon:
    """`groups` are as torch's optimisers have them. The iteration is done in `dtype`."""

    def __init__(self, groups: Sequence[dict[str, Any]], names: Mapping[Any, str], dtype: torch.dtype) -> None:
        self.groups, self._dtype = groups, dtype
        alike: dict[torch.Size, list[tuple[nn.Parameter, dict[str, Any]]]] = {}
        for group in groups:
            for parameter in group["params"]:
                alike.setdefault(parameter.shape, []).append((parameter, group))
        self._stacks = [(members, members[0][0].new_zeros(len(members), *shape)) for shape, members in alike.items()]
        self.state: Tensors = {
            f"muon/{names[parameter]}/momentum": own
            for members, momenta in self._stacks
            for (parameter, _), own in zip(members, momenta)
        }

    def step(self, divisor: Tensor, finite: Tensor) -> None:
        """Apply the gradients over `divisor`. Nothing changes unless `finite`."""
        for members, momenta in self._stacks:
            gradients = torch.stack([parameter.grad for parameter, _ in members]).div_(divisor)  # type: ignore[misc]
            gradients = torch.where(finite, gradients, momenta)
            momenta.lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalise(gradients.lerp_(momenta, _MOMENTUM).to(self._dtype)).to(momenta.dtype)
            updates = updates * (_ADAMW_RMS * math.sqrt(max(momenta.shape[1:])))
            for (parameter, group), update in zip(members, updates):
                parameter.addcmul_(update.add_(parameter, alpha=group["weight_decay"]), finite, value=-group["lr"])
