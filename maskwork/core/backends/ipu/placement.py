"""A method as an IPU gets it: in the device's forms and precision, and cut into stages."""

from __future__ import annotations

import copy
import itertools
from typing import NamedTuple

import torch

from maskwork.config.resolving.execution import Execution
from maskwork.config.resolving.pipeline import Placement
from maskwork.core.methods.base import Method, Segment
from maskwork.core.models.forms import matmul_attention, selection


class Stage(NamedTuple):
    name: str
    ipu: int
    segments: list[Segment]


def stages_of(method: Method, placement: Placement) -> list[Stage]:
    """A new stage begins wherever the IPU changes, so a decoder that loops back has stages of its own."""
    ipus = placement.block_devices
    runs = itertools.groupby(method.segments(), lambda segment: ipus[segment.block] if ipus else 0)
    return [Stage(f"stage{number}", ipu, list(segments)) for number, (ipu, segments) in enumerate(runs)]


def reserved_ipus(execution: Execution, replicas: int) -> int:
    """The IPUs that so many replicas take. Hardware hands them out in powers of two."""
    used = execution.placement.devices * replicas
    return 1 << (used - 1).bit_length() if execution.device == "ipu" else used


def device_copy(method: Method, execution: Execution) -> Method:
    """PopTorch has no autocast, so in half precision the weights themselves are half."""
    twin = copy.deepcopy(method)
    twin.use_forms(selection(execution.masking, execution.precision), matmul_attention, spell_out_gelu=True)
    return twin.to(getattr(torch, execution.precision))
