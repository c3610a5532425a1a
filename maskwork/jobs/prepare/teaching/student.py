"""A student that starts as a slice of its teacher."""

from __future__ import annotations

import logging
import math
from typing import Any, Collection

import torch

from maskwork.config.resolving.sizes import Sizes
from maskwork.core.methods.base import Method, Tensors
from maskwork.core.methods.distillation import compares_class_tokens, targets_of
from maskwork.core.models.spec import Architecture
from maskwork.core.weights.slicing import refit, slice_encoder
from maskwork.datasets.draws import Draws
from maskwork.errors import Problems
from maskwork.geometry import Shape
from maskwork.jobs import models
from maskwork.jobs.prepare.job import Job

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 8192


def sizes_of_slice(
    student: Sizes, teacher: Architecture, overrides: Collection[str], problems: Problems
) -> Sizes | None:
    """None where no slice can be made. That is a mistake only if the user asked for one directly."""
    faults = []
    head, hidden = teacher.width // teacher.heads, round(teacher.width * teacher.mlp_ratio)
    is_asked = "slice_teacher" in overrides
    cure = "or start from random weights with --no_slice_teacher" if is_asked else "or it starts from random weights"
    sizes = [
        ("embed_dim", student.embed_dim, teacher.width),
        ("depth", student.depth, teacher.depth),
        ("embed_dim times mlp_ratio", round(student.embed_dim * student.mlp_ratio), hidden),
    ]
    if larger := [f"{name} is {own}, and the teacher's {most}" for name, own, most in sizes if own > most]:
        faults.append(f"A slice cannot be larger than its teacher: {'; '.join(larger)}. Make it smaller, {cure}.")
    elif student.embed_dim != student.num_heads * head:
        heads = max(1, round(student.embed_dim / head))
        faults.append(
            f"A slice has its teacher's heads, which are {head} wide. Give --embed_dim {heads * head} --num_heads "
            f"{heads}, {cure}."
        )
    inherited: dict[str, Any] = {"gelu_type": teacher.gelu, **({"rotary": teacher.rotary} if teacher.video else {})}
    for name, value in inherited.items():
        if name in overrides and getattr(student, name) != value:
            faults.append(f"A slice has its teacher's {name}, which is {value}. Leave it out, {cure}.")
    for fault in faults:
        (problems.add if is_asked else log.warning)(fault)
    return None if faults else student._replace(**inherited)


def slice_student(job: Job, method: Method) -> None:
    """One process does the work, on the host, so that all start from the same weights."""
    method.restore(job.group.on_writer(lambda: _sliced(job, method)))


@torch.no_grad()
def _sliced(job: Job, method: Method) -> Tensors:
    assert job.sliced_from
    teacher, pixels = models.build(job.sliced_from).encoder, _sample(job)
    log.info("Slicing the student from its teacher, on %d samples.", len(pixels))
    slice_encoder(method.encoder, teacher, pixels)
    own, wanted, with_class = method.encoder(pixels), teacher(pixels), compares_class_tokens(job.spec)
    projection = method.get_submodule("projection")
    assert isinstance(projection, torch.nn.Linear)
    projection.weight.zero_()
    own = torch.cat([own[:, : int(with_class)], own[:, method.encoder.prefix :]], dim=1)
    refit(projection, own, targets_of(wanted, teacher.architecture, with_class))
    return method.stored()


def _sample(job: Job) -> torch.Tensor:
    """Training crops at the student's own input size."""
    encoder, batches = job.spec.encoder, job.feed.collate
    count = len(batches.source) * batches.views.clips.per_video
    order = Draws(job.config.seed, "slice").permutation(count)[0]
    samples = order[[at % count for at in range(math.ceil(_SAMPLE_TOKENS / math.prod(encoder.grid)))]].tolist()
    draws = Draws(job.config.seed, "slice crops", list(range(len(samples))))
    return torch.as_tensor(batches.load(Shape(*encoder.input_size, encoder.frames, 1), samples, draws).pixels)
