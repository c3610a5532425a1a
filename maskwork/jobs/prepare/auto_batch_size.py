"""The largest micro-batch that fits in memory. Whichever it is, the global batch and so the result stay."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import logging
import math
from typing import Callable, Iterator

import torch

from maskwork.config.resolving.batch import BatchLayout, divisors
from maskwork.config.resolving.limits import machine_memory
from maskwork.config.resolving.pipeline import Placement
from maskwork.core.backends.base import Backend, Group, Steps
from maskwork.core.run.failures import is_out_of_memory
from maskwork.datasets.feeds import SteadyFeed
from maskwork.errors import UserError
from maskwork.geometry import Shape
from maskwork.jobs.prepare.costs import costs_of
from maskwork.jobs.prepare.job import Job

log = logging.getLogger(__name__)

_GPU_RESERVE = 0.1  # of its memory, for fragments, graphs, validation and the replicas' exchange
_CPU_SHARE = 0.5  # of the machine's memory
_NOT_EVEN_ONE = "Not even one sample fits. Train with --activation_checkpointing, or use a smaller model or input."


def fitting_batch(job: Job) -> BatchLayout:
    """For `--batch_size auto`. Every process takes the smallest that any of them found."""
    own = _largest_that_fits(job, _layouts(job))
    found = job.group.gather(own)
    if None in found:
        raise UserError(_NOT_EVEN_ONE)
    batch = min(layout for layout in found if layout)
    log.info("The largest micro-batch that fits is %d.", batch.size)
    return batch


def cure_for_memory(job: Job) -> str:
    """After the job's own micro-batch did not fit, and its back end is gone."""
    smaller = [layout for layout in _layouts(job) if layout.size < job.execution.batch.size]
    if smaller and job.execution.placement.pipeline:  # which cannot be tried in one process
        return f"Try --batch_size {smaller[-1].size}, which leaves the result as it is."
    fits = _largest_that_fits(job, smaller)
    if not fits:
        return _NOT_EVEN_ONE
    flags = f"--batch_size {fits.size} --gradient_accumulation_count {fits.accumulation}"
    return f"{flags} fits, and leaves the result as it is."


def _layouts(job: Job) -> list[BatchLayout]:
    """Those that split the batch of every shape evenly, and part no samples that the loss compares. Smallest first."""
    batch, totals = job.execution.batch, [shape.batch for shape in job.feed.plan.menu.shapes]
    share, together = batch.total // batch.replicas, job.method.samples_together(batch.total)
    layouts = [batch._replace(size=size, accumulation=share // size) for size in divisors(share)]
    return [layout for layout in layouts if not any(total % (layout.micro_batches * together) for total in totals)]


def _largest_that_fits(job: Job, layouts: list[BatchLayout]) -> BatchLayout | None:
    shape = max(job.feed.shapes, key=lambda shape: shape.batch * math.prod(shape.axes))
    with (_by_trial if job.execution.device == "cuda" else _by_estimate)(job, shape) as fits:
        return max(itertools.takewhile(lambda one: fits(shape.batch // one.micro_batches), layouts), default=None)


@contextlib.contextmanager
def _by_trial(job: Job, shape: Shape) -> Iterator[Callable[[int], bool]]:
    """Real steps of two micro-batches, so that gradients and the optimiser's state take their room too."""
    plain = job.execution.torch.replace(compile=False, cuda_graphs=False)
    execution = job.execution._replace(synthetic=True, batch=BatchLayout(1, 2), placement=Placement(), torch=plain)

    @functools.lru_cache(maxsize=None)
    def opened() -> tuple[Backend, torch.Tensor]:
        reserve = torch.empty(int(_GPU_RESERVE * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
        return job._replace(execution=execution, group=Group(), start=None).open_backend(), reserve

    def fits(size: int) -> bool:
        try:
            backend = opened()[0]
            backend.begin(SteadyFeed(job.feed, shape, 2 * size, 2), Steps(0, 2))
            for _ in range(2):
                backend.step(job.schedule.at(0.0))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    try:
        _free_memory()
        yield fits
    finally:
        opened.cache_clear()
        _free_memory()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _by_estimate(job: Job, shape: Shape) -> Iterator[Callable[[int], bool]]:
    """A CPU that runs out is often killed instead of told, so nothing is tried."""
    one = job.execution._replace(batch=BatchLayout(1), precision="float32")
    costs = costs_of(one, job.method, job.spec, [shape._replace(batch=1)], job.maskers)[1].values()
    fixed = sum(16 * cost.trained + 4 * cost.frozen for cost in costs)  # weights, gradients and two moments
    per_sample = sum(cost.saved_bytes for cost in costs)
    memory = _CPU_SHARE * machine_memory() / job.group.local_size
    yield lambda size: size == 1 or fixed + size * per_sample <= memory
