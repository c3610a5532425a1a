"""`benchmark`: your own throughput, where the time goes, and what to change."""

from __future__ import annotations

import contextlib
import cProfile
import dataclasses
import functools
import itertools
import pstats
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from maskwork.commands.benchmark.advice import advise
from maskwork.config.loading.layers import load_config
from maskwork.core.backends import describe_machine, open_backend
from maskwork.core.backends.base import Steps
from maskwork.core.backends.loading import load_batches
from maskwork.core.measure.profiling import time_by_kind
from maskwork.core.optim.schedule import rates_at
from maskwork.core.run.failures import explaining_failures
from maskwork.datasets.batches import TrainingBatches, stack_pixels
from maskwork.datasets.decode import images, resize, video
from maskwork.datasets.feeds import TrainingFeed
from maskwork.datasets.masks.mae import RandomMasker
from maskwork.datasets.masks.multiblock import MultiBlockMasker
from maskwork.datasets.masks.multiblock3d import MultiBlock3DMasker
from maskwork.datasets.sources.packs.reader import PackedFiles
from maskwork.datasets.transforms.augment import Augment
from maskwork.errors import Problems, UserError
from maskwork.geometry import Shape
from maskwork.jobs.job import Job, prepare_job

_PREFETCH = 2  # batches that each worker has ready, which must be used up before timing starts


def benchmark(what: str, config: str | Path | None = None, *, seconds: float = 10.0, **settings: Any) -> dict[str, Any]:
    """`what` is "data" or "step". To say which of the two is the limit, the other is measured too, more briefly.

    Both count complete batches only. The model is timed on a resident batch, so `step` needs no data.
    """
    if not 0 < seconds < 10**6:
        raise UserError("seconds must be above 0.")
    problems = Problems()
    loaded = load_config(None, config, settings, problems)
    has_data = bool(loaded.data_path or loaded.generated_data)
    changes = {
        "memory_cache": "memory_cache" in settings and loaded.memory_cache,
        "synthetic_data": what == "step" and not has_data,
    }
    job = prepare_job(loaded.model_copy(update=changes), settings, problems, needs_hardware=what == "step", cycle=True)
    if not job.feed.steps:
        raise UserError("The run has no steps to measure. Leave out --max_steps 0.")
    with contextlib.closing(job.group), explaining_failures():
        data = _measure_data(job, seconds if what == "data" else seconds / 4) if has_data else None
        step = (
            _measure_step(job, seconds, not job.config.on_ipu) if what == "step" else _estimate_step(job, seconds / 4)
        )
        cores = describe_machine(job.config.device, job.group).cores
    own = data if what == "data" else step
    assert own is not None
    rates = {
        f"{name}_samples_per_s": found["samples_per_s"] for name, found in (("data", data), ("step", step)) if found
    }
    return {
        **own,
        "device": job.config.device,
        "num_workers": job.config.num_workers,
        **rates,
        **advise(job.config, cores, data, step),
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
    feed, workers = job.feed, job.config.num_workers or 0

    def tickets() -> Iterator[list[Any]]:
        return feed.tickets(itertools.chain.from_iterable(itertools.repeat(range(feed.steps))))

    batches = load_batches(tickets(), feed.collate, workers)

    def one_round() -> int:  # workers deliver together, so stopping between two of them would flatter the rate
        loaded = list(itertools.islice(batches, max(1, workers)))
        feed.bad_files.add(index for batch in loaded for index in batch["bad"].tolist() if index >= 0)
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
        "reading files": spent(images.read_image_file, PackedFiles.read, video.open_video),
        "resizing": spent(resize.resize),
        "augmentation": spent(Augment.__call__),
        "flipping and stacking": spent(resize.mirror, stack_pixels),
    }
    seconds["decoding"] = spent(TrainingBatches._load) - sum(seconds.values())
    seconds["masks"] = spent(RandomMasker.__call__, MultiBlockMasker.__call__, MultiBlock3DMasker.__call__)
    total = spent(TrainingBatches.__call__)
    seconds["other"] = total - sum(seconds.values())
    return {stage: value / total for stage, value in sorted(seconds.items(), key=lambda item: -item[1]) if value > 0}


def _measure_step(job: Job, seconds: float, profile: bool) -> dict[str, Any]:
    """Each shape is timed alone, and counts by how often the run has it."""
    config = job.config.model_copy(update={"synthetic_data": True})
    shapes = [job.feed.step(number).shape for number in itertools.islice(_spread(job.feed.steps), 1000)]
    rates = {}
    with contextlib.closing(open_backend(job.build_method(), config, job.group)) as backend:

        def call(shape: Shape) -> int:
            float(backend.step(rates_at(config, 0.0))[-1])  # reading the loss waits for the device
            return shape.batch * backend.steps_per_call

        for shape in sorted(set(shapes)):
            feed = job.feed.holding(shape)
            backend.begin(feed, Steps(0, feed.steps))
            call(shape)
            rates[shape] = _rate(seconds / len(set(shapes)), functools.partial(call, shape), job.group.gather)
            shares = (
                time_by_kind(functools.partial(call, shape), config.device == "cuda")
                if profile and shape == max(shapes)
                else {}
            )
            backend.end()
    mean_rate = sum(shape.batch for shape in shapes) / sum(shape.batch / rates[shape] for shape in shapes)
    return {"samples_per_s": mean_rate, "compile_seconds": backend.compile_seconds, "time_shares": shares}


def _estimate_step(job: Job, seconds: float) -> dict[str, Any] | None:
    """The step's rate from a few samples at a time, where that takes no compilation and so little time."""
    if job.config.on_ipu or job.config.compile:
        return None
    size = min(job.config.batch_size or 1, 64 if job.config.device == "cuda" or job.spec.encoder.width <= 192 else 2)
    small = {"batch_size": size, "global_batch_size": size, "gradient_accumulation_count": 1, "batch_multiple": 1}
    config = job.config.model_copy(update={**small, "max_steps": min(job.feed.steps, 1000)})
    return _measure_step(
        dataclasses.replace(job, config=config, feed=TrainingFeed(config, job.splits.train)), seconds, False
    )
