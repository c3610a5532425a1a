"""A job's costs, without its data or its weights: for `plan`, and for `--pipeline auto`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from maskwork.config.resolving.pipeline import balanced_pipeline
from maskwork.config.schema.tasks import Config, PretrainConfig
from maskwork.core.backends.ipu.placement import device_copy
from maskwork.core.measure.costs import Cost, segment_costs
from maskwork.core.methods.base import Method
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import make_masker
from maskwork.datasets.planner import shape_tables
from maskwork.jobs.specs import untrained_method


class Costing(NamedTuple):
    method: Method  # on the meta device
    costs: dict[str, Cost]


def cost_job(config: Config, spec: ModelSpec) -> Costing:
    """For a micro-batch of the shape that has the most pixels. `config` is resolved."""
    assert config.replica and config.gradient_accumulation_count
    shapes = (shape for table in shape_tables(config) for shape in table)
    shape = max(shapes, key=lambda s: s.batch * s.height * s.width * max(1, s.frames))
    size = shape.batch // (config.replica * config.gradient_accumulation_count)
    fields = {"label": np.zeros(1, np.int64)}
    if isinstance(config, PretrainConfig):
        fields = make_masker(config, shape)(Draws("step"), Draws("sample", np.arange(1)))
    with torch.device("meta"):
        method = untrained_method(config, spec)
        pixels = torch.empty(
            size, 3, *[shape.frames] * bool(shape.frames), shape.height, shape.width, dtype=torch.uint8
        )
    batch = {name: torch.from_numpy(one).to("meta").expand(size, *one.shape[1:]) for name, one in fields.items()}
    method = device_copy(method.to("meta"), config)
    return Costing(method, segment_costs(method, {"pixels": pixels, **batch}))


def balance(config: Config, spec: ModelSpec) -> Config:
    """Move blocks between the devices of an even pipeline until their arithmetic is as equal as it gets."""
    assert isinstance(config.pipeline, list) and config.ipus
    loads = [0] * sum(config.pipeline)
    for cost in cost_job(config, spec).costs.values():
        loads[cost.block] += cost.flops
    return config.model_copy(update={"pipeline": balanced_pipeline(config.pipeline, config.ipus, loads)})
