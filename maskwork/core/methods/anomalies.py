"""How far an image's oddest patches lie from those of good images. The memory's scale puts the threshold at 1."""

from __future__ import annotations

from torch import Tensor, nn

from maskwork.core.methods.base import Tensors
from maskwork.core.methods.pooled import PatchLevels
from maskwork.core.methods.supervised import Supervised
from maskwork.core.models.patch_memory import oddness


class AnomalyDetector(PatchLevels, Supervised):
    is_dense = False
    highest_outputs = 1

    def new_head(self) -> nn.Module:
        return nn.Identity()

    def head_inputs(self, batch: Tensors, carried: Tensors, own: Tensor) -> Tensor:
        assert self.memory
        return oddness(self.memory(own))

    def evidence(self, levels: Tensor, direction: Tensor) -> Tensor:
        assert self.memory
        return self.memory(levels[None])[0]
