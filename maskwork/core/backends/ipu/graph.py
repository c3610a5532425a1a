"""The module that PopTorch traces: a method's segments, with the annotations that place them.

A stage takes tensors only from the host and from the stage before it. In a pipeline that loops back, PopART cannot
recompute two stages of one IPU from the same input, and would not keep a tensor for a later stage of the IPU that made
it. So each stage has its own stream of each field that it needs, and passes on explicitly what later stages need.
"""

from __future__ import annotations

import copy

import poptorch
from torch import Tensor, nn

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.ipu.placement import Stage, device_copy, stages_of
from maskwork.core.backends.ipu.routing import fields_by_stage
from maskwork.core.methods.base import Method, Tensors


class Graph(nn.Module):
    """Has a copy of the method to itself, since PopTorch takes over the module that it is given."""

    def __init__(self, method: Method, execution: Execution, example: Tensors, training: bool) -> None:
        super().__init__()
        self.method = device_copy(method, execution).train(training)
        self._placement = execution.placement
        self._checkpoints = training and execution.ipu.recompute and self._placement.ipu_pipeline
        self._fields = [list(example)]
        if self._placement.pipeline:
            self._fields = fields_by_stage(stages_of(copy.deepcopy(self.method).to("meta"), self._placement), example)

    def streams(self, inputs: Tensors) -> Tensors:
        """The arguments of `forward`."""
        return {f"{name}_{number}": inputs[name] for number, names in enumerate(self._fields) for name in names}

    def forward(self, **streams: Tensor) -> Tensor:
        batch = {name.rpartition("_")[0]: tensor for name, tensor in streams.items()}  # so that every shape is known
        carried: Tensors = {}
        for number, stage in enumerate(stages_of(self.method, self._placement)):
            poptorch.Block.start(stage.name, ipu_id=stage.ipu)
            own = {name: self._widened(name, streams[f"{name}_{number}"]) for name in self._fields[number]}
            carried = self._run(stage, {**batch, **own}, carried)
        output = carried["output"]
        return poptorch.identity_loss(output, reduction="none") if self.method.training else output

    def _run(self, stage: Stage, batch: Tensors, received: Tensors) -> Tensors:
        carried = received
        for segment in stage.segments:
            before, carried = carried, segment.run(batch, carried)
            if self._checkpoints and segment is not stage.segments[-1]:
                made = {name: tensor for name, tensor in carried.items() if tensor is not before.get(name)}
                carried = {**carried, **{name: poptorch.recomputationCheckpoint(t) for name, t in made.items()}}
        return {name: poptorch.nop(t) if t is received.get(name) else t for name, t in carried.items()}

    def _widened(self, name: str, tensor: Tensor) -> Tensor:
        """Pixels travel as bytes or in float16. The model's own type holds them exactly."""
        return tensor.to(self.method.encoder.dtype) if name.endswith("pixels") else tensor
