"""The losses of classification, with one label for each sample or with several."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.core.methods.base import Tensors
from maskwork.core.methods.supervised import Supervised, mixed


class _Logits(Supervised):
    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs if self.spec.logit_scale == 1 else outputs * self.spec.logit_scale


class Classifier(_Logits):
    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        count = len(self.spec.outputs)

        def one_hot(label: Tensor) -> Tensor:
            return (label[:, None] == torch.arange(count, device=label.device, dtype=label.dtype)).to(predicted.dtype)

        targets = mixed(batch, "label", one_hot) * (1 - self.smoothing) + self.smoothing / max(2, count)
        logits = predicted if self.temperature == 1 else predicted / self.temperature
        logits = logits - batch["margins"] if "margins" in batch else logits
        return -(targets * logits.log_softmax(-1)).sum(-1).mean()


class MultiLabelClassifier(_Logits):
    def loss(self, predicted: Tensor, batch: Tensors) -> Tensor:
        """Binary cross-entropy is spelled out, since PopTorch takes the built-in for a final loss."""
        floor = self.smoothing / max(2, len(self.spec.outputs))
        targets = mixed(batch, "label").to(predicted.dtype) * (1 - self.smoothing)
        if "label_weight" not in batch:
            return (F.softplus(predicted) - (targets + floor) * predicted).mean()
        weights = mixed(batch, "label_weight")  # a label that has none is 0
        return (weights * F.softplus(predicted) - (targets + floor * weights) * predicted).mean()
