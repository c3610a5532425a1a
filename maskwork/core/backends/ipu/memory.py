"""An estimate of the tensors that training keeps on each IPU. Only the compiler knows whether a model fits."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.ipu.placement import Stage
from maskwork.core.measure.costs import Cost

HOW = (
    "Memory is an estimate: weights, gradient accumulators, AdamW's moments, and the activations of the micro-batches "
    "in flight, from the sizes of traced tensors. Code, exchange buffers and scratch space come on top."
)
CAPACITY = {1: 1216 * 256 * 2**10, 2: 1472 * 624 * 2**10, 21: 1472 * 624 * 2**10}  # by IPU version, in bytes


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimiser: int
    activations: int


def estimate(ipu: int, stages: Sequence[Stage], costs: Mapping[str, Cost], execution: Execution) -> Memory:
    config, half = execution.ipu, execution.precision == "float16"
    own = [costs[segment.name] for stage in stages if stage.ipu == ipu for segment in stage.segments]
    trained = sum(cost.trained for cost in own)
    # With recomputation a micro-batch leaves only what passes between segments, and one segment at a time is redone.
    activations = max(cost.saved_bytes for cost in own) if config.recompute else 0
    for number, stage in enumerate(stages):
        if stage.ipu == ipu:
            in_flight = 2 * (len(stages) - number) - 1 if execution.placement.ipu_pipeline else 1
            kept = (costs[segment.name] for segment in stage.segments)
            activations += in_flight * sum(c.carried_bytes if config.recompute else c.saved_bytes for c in kept)
    return Memory(
        weights=(trained + sum(cost.frozen for cost in own)) * (2 if half else 4),
        gradients=trained * (2 if half and config.half_accumulation else 4),
        optimiser=0 if config.optimizer_offchip else trained * 8 // (execution.batch.replicas if config.rts else 1),
        activations=activations,
    )
