"""A micro-batch as one function, from the pixels to the summed gradients, on buffers that never move.

Compiled, it leaves autograd nothing to do at run time. Recorded as a CUDA graph, it costs the host one launch.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Group
from maskwork.core.backends.pytorch.casts import autocast, product_weights
from maskwork.core.backends.pytorch.runners import Runner
from maskwork.core.backends.pytorch.tuning import compiled, unguarded
from maskwork.core.methods.base import Method, Tensors

_WARM_UPS = 3  # compiling, tuning and first allocations cannot be recorded


class OneGraph(Runner):
    """Gradients are summed in float32. Replicas add theirs up at the end of the step, not during the backward pass."""

    def __init__(self, method: Method, group: Group, execution: Execution) -> None:
        super().__init__(method, group, execution)
        self._originals = product_weights(method, execution)
        self._copies = {name: p.detach().to(getattr(torch, execution.precision)) for name, p in self._originals.items()}
        self._trained = {name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad}
        self._inputs = {name: self._copies.get(name, parameter.detach()) for name, parameter in self._trained.items()}
        self._frozen = {name: copy for name, copy in self._copies.items() if name not in self._trained}
        self._sums = [torch.zeros_like(parameter) for parameter in self._trained.values()]
        self._loss, self._factor = self._sums[0].new_zeros(()), self._sums[0].new_ones(())
        self._add = compiled(self._add_gradients) if execution.torch.compile else self._add_gradients
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensors]] = {}
        # Shapes take turns in one pool, whose blocks are reused only on the stream that took them.
        if execution.replays:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @torch.no_grad()
    def backward(self, batches: Iterator[Tensors], count: int, scale: Tensor) -> Tensor:
        for name, copy in self._copies.items():
            copy.copy_(self._originals[name])
        self._factor.copy_(scale / (count * self._group.size))
        first, sums = next(batches), [self._loss, *self._sums]
        add = self._recorded(first) if self._execution.replays else self._add
        torch._foreach_zero_(sums)
        add(first)
        with unguarded() if self._execution.torch.compile else contextlib.nullcontext():
            for _ in range(count - 1):
                add(next(batches))
        if self._group.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in sums])
            dist.all_reduce(flat)
            for tensor, total in zip(sums, flat.split([tensor.numel() for tensor in sums])):
                tensor.copy_(total.view_as(tensor))
        for parameter, gradient in zip(self._trained.values(), self._sums):
            parameter.grad = gradient
        return self._loss / (count * self._group.size)

    def _add_gradients(self, batch: Tensors) -> None:
        def scaled_loss(weights: Tensors) -> tuple[Tensor, Tensor]:
            with autocast(self._execution):
                loss = torch.func.functional_call(
                    self._method, {**weights, **self._frozen}, (batch,), tie_weights=False
                )
            return loss * self._factor, loss

        if self._execution.torch.compile:
            by_name, loss = torch.func.grad(scaled_loss, has_aux=True)(self._inputs)
            gradients = tuple(by_name.values())
        else:  # uncompiled, torch.func would keep every activation to the end, for a second derivative
            leaves = {name: weight.detach().requires_grad_() for name, weight in self._inputs.items()}
            with torch.enable_grad():
                scaled, loss = scaled_loss(leaves)
            gradients = torch.autograd.grad(scaled, list(leaves.values()), materialize_grads=True)
        for total, gradient in zip(self._sums, gradients):
            total.add_(gradient)
        self._loss.add_(loss)

    def _recorded(self, example: Tensors) -> Callable[[Tensors], None]:
        """All of a step's micro-batches have one shape. Recording leaves rubbish in the sums."""
        shape = example["pixels"].shape
        if shape not in self._graphs:
            graph, inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in example.items()}
            stream = self._stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS):
                    self._add(inputs)
            torch.cuda.current_stream().wait_stream(stream)
            # The loader's thread pins memory meanwhile, which the default mode would take for a fault.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                self._add(inputs)
            self._graphs[shape] = graph, inputs
        return functools.partial(_replay, *self._graphs[shape])


def _replay(graph: torch.cuda.CUDAGraph, inputs: Tensors, batch: Tensors) -> None:
    for name, tensor in inputs.items():
        tensor.copy_(batch[name])
    graph.replay()
