"""Speed and memory options, applied to a plain method from outside. None of them changes what it computes."""

from __future__ import annotations

import functools

import torch
import torch.utils.checkpoint

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.pytorch.capabilities import bfloat16_instructions
from maskwork.core.methods.base import Method
from maskwork.core.models.blocks import Block
from maskwork.core.models.forms import Attend, SelectByMatmul, fused_attention, matmul_attention, select_by_gather

_SHORT_SEQUENCE = 48  # on a CPU, plain products beat the fused kernel up to about this many keys
# With AVX-512's bfloat16 and no AMX, a prototype's MAE was fastest with plain products. The limit itself is a guess.
_SHORT_SEQUENCE_AVX512_BF16 = 256
_MAX_GRAPHS = 1024  # all blocks share one function, which gets a graph for each stack, shape and mode


def _best_attention(execution: Execution) -> Attend:
    if execution.device != "cpu":
        return fused_attention
    avx512_alone = execution.precision == "bfloat16" and bfloat16_instructions() == {"avx512_bf16"}
    short = _SHORT_SEQUENCE_AVX512_BF16 if avx512_alone else _SHORT_SEQUENCE
    return lambda query, key, *rest: (matmul_attention if key.shape[2] <= short else fused_attention)(query, key, *rest)


def tune(method: Method, execution: Execution) -> None:
    config, best = execution.torch, _best_attention(execution)
    attend = {"auto": best, "fused": fused_attention, "matmul": matmul_attention}[config.attention]
    select = SelectByMatmul(getattr(torch, execution.precision)) if execution.masking == "matmul" else select_by_gather
    method.use_forms(select, attend)
    if config.compile:
        torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = _MAX_GRAPHS
    for block in method.modules():
        if isinstance(block, Block):
            forward = torch.compile(block.forward, dynamic=False, fullgraph=True) if config.compile else block.forward
            if config.activation_checkpointing and block.norm1.weight.requires_grad:
                recompute = torch.utils.checkpoint.checkpoint
                forward = functools.partial(recompute, forward, use_reentrant=False, preserve_rng_state=False)
            if config.compile or config.activation_checkpointing:
                block.forward = forward  # type: ignore[method-assign]
