"""`benchmark`: your own throughput, where the time goes, and what to change."""

from __future__ import annotations

import contextlib
import cProfile
import functools
import itertools
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from maskwork.commands.benchmark.advice import advise
from maskwork.config.resolving.batch import BatchLayout
from maskwork.core.backends import describe_machine
from maskwork.core.backends.base import Steps
from maskwork.core.backends.loading import load_batches
from maskwork.core.measure.profiling import matrix_rate, time_by_kind
from maskwork.core.run.failures import explaining_failures
from maskwork.datasets.batches import MaskedBatches, TrainingBatches, stack_pixels
from maskwork.datasets.decode import images, resize
from maskwork.datasets.decode.profiles import FromRaster
from maskwork.datasets.decode.video.files import VideoFile
from maskwork.datasets.feeds import SteadyFeed
from maskwork.datasets.several_views import ViewBatches
from maskwork.datasets.sources.containers.archives.members import read_span
from maskwork.datasets.transforms.augment import Augment
from maskwork.errors import Problems, UserError
from maskwork.geometry import Shape
from maskwork.jobs.prepare.costs import costs_of
from maskwork.jobs.prepare.job import Job
from maskwork.jobs.prepare.prepare_job import prepare_job
from maskwork.jobs.prepare.recipes import load_recipe

_PREFETCH = 2  # batches that each worker has ready, which must be used up before timing starts


def benchmark(what: str, config: str | Path | None = None, *, seconds: float = 10.0, **settings: Any) -> dict[str, Any]:
    """`what` is "data" or "step". To say which of the two is the limit, the other is measured too, more briefly.

    Both count complete batches only. The model is timed on a resident batch, so `step` needs no data.
    """
    if not 0 < seconds < 10**6:
        raise UserError("seconds must be above 0.")
    problems = Problems()
    loaded, _, start = load_recipe(None, config, settings, problems)
    has_data = bool(loaded.data_path or loaded.generated_data)
    loaded = loaded.replace(
        memory_cache="memory_cache" in settings and loaded.memory_cache, synthetic_data=what == "step" and not has_data
    )
    job = prepare_job(loaded, settings, problems, needs_hardware=what == "step", cycle=True, start=start)
    if not job.feed.steps:
        raise UserError("The run has no steps to measure. Leave out --max_steps 0.")
    with contextlib.closing(job.group), explaining_failures():
        data = _measure_data(job, seconds if what == "data" else seconds / 4) if has_data else None
        step = _measure_step(job, seconds, job.execution.batch) if what == "step" else _estimate_step(job, seconds / 4)
        cores = describe_machine(job.execution.device, job.group).cores
    own = (data if what == "data" else step) or {}
    rates = {f"{name}_samples_per_s": one["samples_per_s"] for name, one in (("data", data), ("step", step)) if one}
    return {
        **own,
        "device": job.execution.device,
        "num_workers": job.execution.workers,
        **rates,
        **advise(job, cores, data, step),
    }


def _rate(seconds: float, work: Callable[[], int], agree: Callable[[bool], list[bool]]) -> float:
    """Repeat `work`, which returns how many samples it finished, for about so long."""
    started, samples = time.perf_counter(), 0
    while True:
        samples += work()
        elapsed = time.perf_counter() - started
        if any(agree(elapsed >= seconds)):
            return samples / elapsed


def _measure_data(job: Job, seconds: float) -> dict[str, Any]:
    feed, workers = job.feed, job.execution.workers

    def tickets() -> Iterator[list[Any]]:
        return feed.tickets(itertools.chain.from_iterable(itertools.repeat(range(feed.steps))))

    batches = load_batches(tickets(), feed.collate, workers)

    def one_round() -> int:  # workers deliver together, so stopping between two of them would flatter the rate
        loaded = list(itertools.islice(batches, max(1, workers)))
        feed.bad_files.add(index for batch in loaded for index in batch["bad"].tolist())
        return sum(len(batch["index"]) for batch in loaded)

    with contextlib.closing(batches):
        for _ in range(_PREFETCH):
            one_round()
        rate = _rate(seconds, one_round, job.group.gather)

    profile, few = cProfile.Profile(), tickets()
    with profile:
        _rate(min(1.0, seconds), lambda: len(feed.collate(next(few))["index"]), lambda done: [done])
    return {"samples_per_s": sum(job.group.gather(rate)), "time_shares": _loader_shares(profile)}


def _spread(steps: int) -> Iterator[int]:
    """Endless step numbers that cover the whole run evenly from the start, since shapes may change along it."""
    return (int(turn * 0.6180339887 % 1 * steps) for turn in itertools.count())


def _loader_shares(profile: cProfile.Profile) -> dict[str, float]:
    """Stages are known by their functions, not by name. Decoding is what is left of loading the pixels."""
    times = {entry.code: entry.totaltime for entry in profile.getstats()}

    def spent(*functions: Any) -> float:
        return sum(times.get(function.__code__, 0.0) for function in functions)

    seconds = {
        "reading files": spent(images.read_image_file, read_span, VideoFile.__init__),
        "resizing": spent(resize.resize, FromRaster.crop),
        "augmentation": spent(Augment.__call__),
        "flipping and stacking": spent(resize.mirror, stack_pixels),
    }
    seconds["decoding"] = spent(TrainingBatches.load) - sum(seconds.values())
    seconds["masks"] = spent(MaskedBatches.fields, ViewBatches.fields)
    total = spent(TrainingBatches.__call__)
    seconds["other"] = total - sum(seconds.values())
    return {stage: value / total for stage, value in sorted(seconds.items(), key=lambda item: -item[1]) if value > 0}


def _measure_step(job: Job, seconds: float, batch: BatchLayout, profile: bool = True) -> dict[str, Any]:
    """Each shape is timed alone, and counts by how often the run has it."""
    execution = job.execution._replace(synthetic=True, batch=batch)
    shapes = [job.feed.step(number).shape for number in itertools.islice(_spread(job.feed.steps), 1000)]
    rates, shares = {}, {}
    with contextlib.closing(job._replace(execution=execution).open_backend()) as backend:

        def call(samples: int) -> int:
            float(backend.step(job.schedule.at(0.0))[-1])  # reading the loss waits for the device
            return samples * backend.steps_per_call

        for shape in sorted(set(shapes)):
            samples = max(1, shape.batch * batch.size // job.execution.batch.total) * batch.micro_batches
            feed, work = SteadyFeed(job.feed, shape, samples, batch.micro_batches), functools.partial(call, samples)
            backend.begin(feed, Steps(0, feed.steps))
            work()
            rates[shape] = _rate(seconds / len(set(shapes)), work, job.group.gather)
            if profile and not execution.on_ipu and shape == max(shapes):
                shares = time_by_kind(work, execution.device == "cuda")
            backend.end()
    mean_rate = sum(shape.batch for shape in shapes) / sum(shape.batch / rates[shape] for shape in shapes)
    found = {"samples_per_s": mean_rate, "compile_seconds": backend.compile_seconds, "time_shares": shares}
    return {**found, **_arithmetic(job, shapes, mean_rate), "left_out": backend.left_out} if profile else found


def _arithmetic(job: Job, shapes: list[Shape], rate: float) -> dict[str, float | None]:
    """Of one device. An IPU's own rate would take a compilation of its own, so there is no share of that."""
    execution = job.execution
    per_micro_batch = {
        shape: sum(cost.flops for cost in costs_of(execution, job.method, job.spec, [shape], job.maskers)[1].values())
        for shape in set(shapes)
    }
    per_sample = sum(map(per_micro_batch.__getitem__, shapes)) / sum(shape.batch for shape in shapes)
    reached = rate * per_sample * execution.batch.accumulation / execution.placement.devices
    most = None if execution.on_ipu else matrix_rate(execution.device, execution.precision)
    return {"gflop_per_s": reached / 1e9, "matrix_rate_share": most and reached / most}


def _estimate_step(job: Job, seconds: float) -> dict[str, Any] | None:
    """The step's rate from a few samples at a time, where that takes no compilation and so little time."""
    if job.execution.on_ipu or job.execution.torch.compile:
        return None
    most = 64 if job.execution.device == "cuda" or job.spec.encoder.width <= 192 else 2
    together = job.method.samples_together(job.execution.batch.total)
    size = min(job.execution.batch.size, max(1, most // together) * together)
    return _measure_step(job, seconds, BatchLayout(size), profile=False)
