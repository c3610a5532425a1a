"""Starting weights, as the papers' training runs have them."""

from __future__ import annotations

import math

import torch
from torch import nn

from maskwork.core.models.vit import Transformer


@torch.no_grad()
def initialise(model: Transformer, scheme: str, rescale_blocks: bool = False) -> None:
    """`scheme` is "xavier" (MAE) or "normal" (JEPA). `rescale_blocks` shrinks the output of deeper blocks."""
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.Conv2d, nn.Conv3d)):
            matrix = module.weight.view(len(module.weight), -1)
            if scheme == "xavier":
                nn.init.xavier_uniform_(matrix)
            else:
                matrix.normal_(std=0.02)
            if module.bias is not None:
                module.bias.zero_()
    for name, parameter in model.named_parameters():
        if name.endswith("_token"):
            parameter.normal_(std=0.02)
        elif rescale_blocks and name.endswith(("attn.proj.weight", "mlp.fc2.weight")):
            parameter.div_(math.sqrt(2 * (int(name.split(".")[1]) + 1)))
