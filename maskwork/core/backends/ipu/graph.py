"""The module that PopTorch traces: a method's segments, with the annotations that place them."""

from __future__ import annotations

import poptorch
import torch
from torch import Tensor, nn

from maskwork.config.tasks import ExecutionConfig
from maskwork.core.backends.ipu.placement import device_copy, is_pipelined, stages_of
from maskwork.core.methods.base import Method, Tensors


class Graph(nn.Module):
    """Has a copy of the method to itself, since PopTorch takes over the module that it is given."""

    def __init__(self, method: Method, config: ExecutionConfig, training: bool) -> None:
        super().__init__()
        self.method = device_copy(method, config)
        self._config = config
        self._checkpoints = training and config.recompute and is_pipelined(config)
        self.train(training)

    def forward(self, **batch: Tensor) -> Tensor:
        carried: Tensors = {}
        for number, stage in enumerate(stages_of(self.method, self._config)):
            poptorch.Block.start(stage.name, ipu_id=stage.ipu)
            if number == 0:
                batch = {name: self._widened(tensor) for name, tensor in batch.items()}
            for segment in stage.segments:
                before, carried = carried, segment.run(batch, carried)
                if self._checkpoints and segment is not stage.segments[-1]:
                    carried = {
                        name: tensor if tensor is before.get(name) else poptorch.recomputationCheckpoint(tensor)
                        for name, tensor in carried.items()
                    }
        return poptorch.identity_loss(carried["output"], reduction="none") if self.training else carried["output"]

    def _widened(self, tensor: Tensor) -> Tensor:
        """Bytes are only for the journey: an IPU computes on wider types, all of which hold a pixel exactly."""
        return tensor.to(self.method.encoder.dtype) if tensor.dtype == torch.uint8 else tensor
