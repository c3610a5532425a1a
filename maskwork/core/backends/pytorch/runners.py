"""Ways to get a step's gradients: the whole model in each process, or its stages spread over several."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.base import Group
from maskwork.core.backends.pytorch.casts import autocast, cast_once
from maskwork.core.methods.base import Method, Segment, Tensors


class Runner(ABC):
    stages: dist.ProcessGroup | None = None  # the processes that share this replica

    def __init__(self, method: Method, group: Group, execution: Execution) -> None:
        self.replica, self._method, self._group, self._execution = group.rank, method, group, execution

    def owns(self, name: str) -> bool:
        return True

    @abstractmethod
    def backward(self, batches: Iterator[Tensors], count: int, scale: Tensor) -> Tensor:
        """Leave the gradients of `scale` times the mean loss of `count` micro-batches a replica; return that mean."""

    def share_weights(self) -> None:  # noqa: B027 - most have nothing to share
        """Bring every process's copy of the whole model up to date."""


class WholeModel(Runner):
    """One replica per process, by DistributedDataParallel where there are several."""

    def __init__(self, method: Method, group: Group, execution: Execution) -> None:
        super().__init__(method, group, execution)
        self._model: nn.Module = method
        if group.size > 1:
            self._model = nn.parallel.DistributedDataParallel(method, gradient_as_bucket_view=True)

    def backward(self, batches: Iterator[Tensors], count: int, scale: Tensor) -> Tensor:
        losses, factor = [], scale / count
        # The gradients of casts that are made first arrive last, too late for replicas to exchange them meanwhile.
        with cast_once(self._method, self._execution, lambda name: self._group.size == 1):
            for number in range(count):
                postponed = self._group.size > 1 and number < count - 1
                with self._model.no_sync() if postponed else contextlib.nullcontext():  # type: ignore[operator]
                    with autocast(self._execution):
                        loss = self._model(next(batches))
                    loss.backward(factor)
                losses.append(loss.detach())
        loss = torch.stack(losses).mean()
        if self._group.size > 1:
            dist.all_reduce(loss)
        return loss / self._group.size


class _StageModule(nn.Module):
    """Some segments as torch's pipeline wants them. Each process has the batches, so only activations travel."""

    def __init__(
        self, segments: Sequence[Segment], receives: Sequence[str], sends: Sequence[str], run: Callable[..., Tensors]
    ) -> None:
        super().__init__()
        self._segments, self._receives, self._sends, self._run = segments, receives, sends, run

    def forward(self, *received: Tensor, micro: Tensor) -> tuple[Tensor, ...]:
        # Only contiguous tensors of one or more axes can travel. Going through a flat view makes gradients so.
        carried = {name: tensor.view(-1).view_as(tensor) for name, tensor in zip(self._receives, received)}
        carried = self._run(self._segments, int(micro), carried)
        return tuple(torch.atleast_1d(carried[name]).contiguous() for name in self._sends)


class Pipeline(Runner):
    """`pipeline` has blocks per stage, and stage i is on process i % `devices` of its replica, so the stages loop.

    Each process keeps all the weights, but has activations, gradients and optimiser state for its own stages alone.
    """

    def __init__(self, method: Method, group: Group, execution: Execution) -> None:
        super().__init__(method, group, execution)
        pipeline, devices = execution.placement.pipeline, execution.placement.devices
        self._devices = devices
        self.replica, self._place = divmod(group.rank, devices)
        self._replicas = group.size // devices
        ranks = list(range(group.size))
        replicas = [dist.new_group(ranks[r * devices : (r + 1) * devices]) for r in range(self._replicas)]
        self.stages: Any = replicas[self.replica]
        self._twins: Any = [dist.new_group(ranks[place::devices]) for place in range(devices)][self._place]
        stage_of_block = [stage for stage, blocks in enumerate(pipeline) for _ in range(blocks)]
        self._last_stage = stage_of_block[-1]
        self._segments = [[s for s in method.segments() if stage_of_block[s.block] == i] for i in range(len(pipeline))]
        self._batches: list[Tensors] = []
        self._schedules: dict[torch.Size, Any] = {}

    def owns(self, name: str) -> bool:
        return self._place_of(name) == self._place

    def backward(self, batches: Iterator[Tensors], count: int, scale: Tensor) -> Tensor:
        self._batches = [next(batches) for _ in range(count)]
        shape = self._batches[0]["pixels"].shape
        if shape not in self._schedules:
            self._schedules[shape] = self._schedule(count, scale.device)
        weights = (scale / (count * self._replicas)).expand(count)
        losses: list[Tensor] = []
        first = [torch.zeros(count, device=scale.device)] if self._place == 0 else []
        with cast_once(self._method, self._execution, self.owns):
            self._schedules[shape].step(*first, micro=torch.arange(count), target=weights, losses=losses)
        self._batches = []
        if self._replicas > 1:
            for parameter in self._method.parameters():
                if parameter.grad is not None:  # only its own stages' have one
                    dist.all_reduce(parameter.grad, group=self._twins)
        loss = torch.stack(losses).detach().sum() / scale if losses else torch.zeros_like(scale)
        dist.all_reduce(loss)
        return loss

    def share_weights(self) -> None:
        for name, parameter in self._method.named_parameters():
            dist.broadcast(parameter.data, self.replica * self._devices + self._place_of(name), group=self.stages)

    def _place_of(self, name: str) -> int:
        stage = next(i for i, segments in enumerate(self._segments) if any(s.owns(name) for s in segments))
        return stage % self._devices

    def _run(self, segments: Sequence[Segment], micro: int, carried: Tensors) -> Tensors:
        with autocast(self._execution):
            return self._method.run(segments, self._batches[micro], carried)

    def _schedule(self, count: int, device: torch.device) -> Any:
        """A pipeline's buffers have fixed sizes, so each shape has its own."""
        from torch.distributed import pipelining

        def sent_by(stage: int) -> Sequence[str]:
            return () if stage < 0 else ("output",) if stage >= self._last_stage else self._method.carried

        total = len(self._segments)
        stages = [
            pipelining.PipelineStage(
                _StageModule(self._segments[i], sent_by(i - 1), sent_by(i), self._run),
                i,
                total,
                device,
                group=self.stages,
            )
            for i in range(self._place, total, self._devices)
        ]
        # Interleaving holds fewer activations, but wants the micro-batches in equal rounds.
        interleaves = count >= self._devices and count % (count // self._devices) == 0
        kind = pipelining.ScheduleInterleaved1F1B if interleaves else pipelining.ScheduleLoopedBFS
        return kind(stages, count, loss_fn=lambda output, weight: (output[0] * weight).sum(), scale_grads=False)  # type: ignore[arg-type]
