"""A job's costs, without its data or its weights: for `plan`, and for `--pipeline auto`."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import torch

from maskwork.config.resolving.execution import Execution
from maskwork.config.resolving.pipeline import balanced_pipeline
from maskwork.core.backends.ipu.placement import device_copy
from maskwork.core.measure.costs import Cost, segment_costs
from maskwork.core.methods.base import Method
from maskwork.core.methods.distillation import compares_class_tokens
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.batches import Maskers
from maskwork.datasets.draws import Draws
from maskwork.geometry import Shape, kept_tokens
from maskwork.jobs.methods import MethodConfig
from maskwork.jobs.models import untrained
from maskwork.tasks import task_of


def costs_of(
    execution: Execution, entry: MethodConfig, spec: ModelSpec, shapes: Sequence[Shape], maskers: Maskers
) -> tuple[Method, dict[str, Cost]]:
    """The method on the meta device, and its costs for a micro-batch of the shape that has the most pixels."""
    shape = max(shapes, key=lambda shape: shape.batch * math.prod(shape.axes))
    size = shape.batch // execution.batch.micro_batches
    masker, profile = maskers.get(shape.axes), spec.encoder.profile
    fields = masker(Draws("step"), Draws("sample", [0])) if masker else task_of(spec).example_fields(spec, shape)
    if spec.teacher:  # in case they are stored
        count = compares_class_tokens(spec) + kept_tokens(fields["ids_shuffle"].shape[1], spec.mask_ratio)
        fields["teacher_tokens"] = np.zeros((1, count, spec.teacher.encoder.width), np.float16)
    views = [entry.view_count()] * (entry.view_count() > 1)
    with torch.device("meta"):
        method = untrained(entry, spec)
        pixels = torch.empty(size, *views, profile.channels, *shape.axes, dtype=getattr(torch, profile.dtype))
    batch = {name: torch.from_numpy(one).to("meta").expand(size, *one.shape[1:]) for name, one in fields.items()}
    method = device_copy(method.to("meta"), execution)
    return method, segment_costs(method, {"pixels": pixels, **batch})


def balanced(
    execution: Execution, entry: MethodConfig, spec: ModelSpec, shapes: Sequence[Shape], maskers: Maskers
) -> Execution:
    """Move blocks between the devices of an even pipeline until their arithmetic is as equal as it gets."""
    even = execution.placement
    if not even.pipeline:
        return execution
    loads = [0] * sum(even.pipeline)
    for cost in costs_of(execution, entry, spec, shapes, maskers)[1].values():
        loads[cost.block] += cost.flops
    pipeline = balanced_pipeline(even.pipeline, even.devices, loads)
    return execution._replace(placement=even._replace(pipeline=tuple(pipeline)))
