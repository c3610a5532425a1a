"""What is particular to DINOv3 in the layouts of Meta and timm, and the periods of its rotary positions."""

from __future__ import annotations

import re

import torch

from maskwork.core.methods.base import Tensors

BASE = 100.0  # of the released models' periods
PERIODS = "rope_embed.periods"  # Meta's files hold them, rounded to bfloat16
SATELLITE = {"mean": (0.430, 0.411, 0.296), "std": (0.213, 0.156, 0.143)}
_OTHER_NAMES = {
    r"^storage_tokens": "reg_token",
    r"gamma_(\d)": r"ls\1.gamma",
    r"\.w1\.": ".fc1_g.",
    r"\.w2\.": ".fc1_x.",
}


def periods_of(base: float, head_width: int) -> tuple[float, ...]:
    return tuple(base ** (4 * step / head_width) for step in range(head_width // 4))


def is_in(tensors: Tensors) -> bool:
    """timm stores no periods. Of its models without a position table, DINOv3 has both kinds of extra token."""
    is_timms = {"cls_token", "reg_token", "blocks.0.gamma_1"} <= tensors.keys() and "pos_embed" not in tensors
    return is_timms or PERIODS in tensors or "storage_tokens" in tensors


def with_plain_names(tensors: Tensors) -> Tensors:
    """As timm's plain vision transformer would have them. The keys' bias is zero: Meta masks it, and timm has none."""
    for theirs, ours in _OTHER_NAMES.items():
        tensors = {re.sub(theirs, ours, name): tensor for name, tensor in tensors.items()}
    for name in list(tensors):
        if name.endswith(".bias_mask"):
            bias = name.replace("bias_mask", "bias")
            tensors[bias] = tensors[bias] * tensors.pop(name)
        elif name.endswith(".q_bias"):
            query, value = tensors.pop(name), tensors.pop(name.replace("q_bias", "v_bias"))
            tensors[name.replace("q_bias", "qkv.bias")] = torch.cat([query, torch.zeros_like(query), value])
        elif ".fc1_g." in name:
            gates, values = tensors.pop(name), tensors.pop(name.replace("fc1_g", "fc1_x"))
            tensors[name.replace("fc1_g", "fc1")] = torch.cat([gates, values])
    return tensors
