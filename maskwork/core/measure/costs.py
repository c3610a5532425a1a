"""What each segment of a method costs, found by running it on tensors that have shapes but no values."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from maskwork.core.methods.base import Method, Tensors

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


class Cost(NamedTuple):
    """For one micro-batch."""

    block: int  # that the segment is placed with
    trained: int  # values in its parameters
    frozen: int  # values in its tables and its teacher
    flops: int  # in matrix products, forward and backward
    saved_bytes: int  # that the backward pass needs, if nothing is recomputed
    carried_bytes: int  # that it makes for the next segment


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.saved: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _PRODUCTS:  # each factor that needs a gradient costs one more product
            left, right = args[-2:]
            self.flops += 2 * result.numel() * left.shape[-1] * (1 + left.requires_grad + right.requires_grad)
        return result

    def save(self, tensor: Tensor) -> None:
        whole = tensor if tensor._base is None else tensor._base
        if not isinstance(whole, nn.Parameter):
            self.saved[id(whole)] = whole


def segment_costs(method: Method, batch: Tensors) -> dict[str, Cost]:
    """By segment name, in order. Both arguments are on the meta device, and attention is in its matmul form."""
    tensors, costs = method.state_dict(keep_vars=True), {}
    carried: Tensors = {}
    for segment in method.segments():
        before, tally = carried, _Tally()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(tally.save, lambda nothing: nothing), tally:
            carried = segment.run(batch, carried)
        own = [tensor for name, tensor in tensors.items() if segment.owns(name)]
        costs[segment.name] = Cost(
            block=segment.block,
            trained=sum(tensor.numel() for tensor in own if tensor.requires_grad),
            frozen=sum(tensor.numel() for tensor in own if not tensor.requires_grad),
            flops=tally.flops,
            saved_bytes=sum(map(_bytes, tally.saved.values())),
            carried_bytes=sum(
                _bytes(t) for name, t in carried.items() if t.requires_grad and t is not before.get(name)
            ),
        )
    return costs
