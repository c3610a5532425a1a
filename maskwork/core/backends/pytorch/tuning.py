"""Speed and memory options, applied to a plain method from outside. None of them changes what it computes."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, TypeVar, cast

import torch
import torch.utils.checkpoint

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.pytorch.capabilities import HAS_STANCES, bfloat16_instructions
from maskwork.core.methods.base import Method
from maskwork.core.models.blocks import Block
from maskwork.core.models.constants import hide_from_compiler
from maskwork.core.models.forms import Attend, fused_attention, matmul_attention, selection

_F = TypeVar("_F", bound=Callable[..., Any])

_SHORT_SEQUENCE = 48  # on a CPU, plain products beat the fused kernel up to about this many keys
# With AVX-512's bfloat16 and no AMX, a prototype's MAE was fastest with plain products. The limit itself is a guess.
_SHORT_SEQUENCE_AVX512_BF16 = 256
_MAX_GRAPHS = 1024  # one function gets a graph for each stage, shape and mode


def _recomputed(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False, **named)


def _best_attention(execution: Execution) -> Attend:
    if execution.device != "cpu":
        return fused_attention
    avx512_alone = execution.precision == "bfloat16" and bfloat16_instructions() == {"avx512_bf16"}
    short = _SHORT_SEQUENCE_AVX512_BF16 if avx512_alone else _SHORT_SEQUENCE
    return lambda query, key, *rest: (matmul_attention if key.shape[2] <= short else fused_attention)(query, key, *rest)


def tune(method: Method, execution: Execution) -> None:
    config, best = execution.torch, _best_attention(execution)
    attend = {"auto": best, "fused": fused_attention, "matmul": matmul_attention}[config.attention]
    method.use_forms(selection(execution.masking, execution.precision), attend)
    if config.activation_checkpointing:
        for block in method.modules():
            if isinstance(block, Block) and block.norm1.weight.requires_grad:
                block.forward = functools.partial(_recomputed, block.forward)  # type: ignore[method-assign]
    if config.compile:  # all the segments that a process runs in one go, from the pixels to the loss
        method.run = compiled(method.run)  # type: ignore[method-assign]


def compiled(function: _F) -> _F:
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = _MAX_GRAPHS
    hide_from_compiler()
    checks = {"size_asserts", "alignment_asserts"}.intersection(torch._inductor.list_options())  # of its own code
    options: Any = dict.fromkeys(checks, False)
    return cast(_F, torch.compile(function, dynamic=False, fullgraph=True, options=options))


def unguarded() -> ContextManager[Any]:
    """For calls just like the one before: the compiler does not check every module and weight for changes again."""
    return torch.compiler.set_stance(skip_guard_eval_unsafe=True) if HAS_STANCES else contextlib.nullcontext()
