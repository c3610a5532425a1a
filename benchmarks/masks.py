"""Time the mask collators against plain per-sample loops, and the planning of an ImageNet-sized epoch.

Run with `OMP_NUM_THREADS=1 python benchmarks/masks.py`. Times are this process's CPU time.
"""

from __future__ import annotations

import math
import statistics
import time
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate

from maskwork.datasets.masks.collators import MultiBlock3DMaskCollator, MultiBlockMaskCollator
from maskwork.datasets.samplers.multiscale import MultiScaleBatchSampler
from maskwork.datasets.samplers.views import AspectViewBatchSampler

BATCH = 256
EPOCH = 1_281_167
SIDE, SLICES = 14, 8
RATIO = (0.75, 1.5)
TUBES = [(8, 0.15), (2, 0.7)]  # blocks, and the share of a frame that each covers


def block_size(rng: np.random.Generator, scale: Sequence[float], ratio: Sequence[float]) -> list[int]:
    area, shape = math.floor(SIDE * SIDE * rng.uniform(*scale)), rng.uniform(*ratio)
    return [min(SIDE, max(1, round(math.sqrt(area * factor)))) for factor in (shape, 1 / shape)]


def place(rng: np.random.Generator, grid: Sequence[int], size: Sequence[int]) -> np.ndarray:
    mask = np.zeros(grid, bool)
    starts = [rng.integers(length - side + 1) for length, side in zip(grid, size)]
    mask[tuple(slice(start, start + side) for start, side in zip(starts, size))] = True
    return mask


def cut_and_stack(rng: np.random.Generator, rows: Sequence[np.ndarray]) -> torch.Tensor:
    keep = min(map(len, rows))
    cut = [row if len(row) == keep else np.sort(rng.choice(row, keep, replace=False)) for row in rows]
    return torch.from_numpy(np.stack(cut))


def image_loop(rng: np.random.Generator, batch: list[Any]) -> tuple[Any, ...]:
    grid = (SIDE, SIDE)
    target_size, context_size = block_size(rng, (0.15, 0.2), RATIO), block_size(rng, (0.85, 1), (1, 1))
    contexts: list[np.ndarray] = []
    targets = []
    while len(contexts) < len(batch):
        blocks = [place(rng, grid, target_size) for _ in range(4)]
        context = place(rng, grid, context_size)
        for block in blocks:
            context &= ~block
        if np.count_nonzero(context) > 10:
            contexts.append(np.flatnonzero(context))
            targets.append([np.flatnonzero(block) for block in blocks])
    return default_collate(batch), [cut_and_stack(rng, contexts)], [cut_and_stack(rng, rows) for rows in zip(*targets)]


def video_loop(rng: np.random.Generator, batch: list[Any]) -> tuple[Any, ...]:
    grid = (SLICES, SIDE, SIDE)
    all_contexts, all_targets = [], []
    for blocks, share in TUBES:
        size = [SLICES, *block_size(rng, (share, share), RATIO)]
        contexts: list[np.ndarray] = []
        targets = []
        while len(contexts) < len(batch):
            target = np.zeros(grid, bool)
            for _ in range(blocks):
                target |= place(rng, grid, size)
            if not target.all():
                contexts.append(np.flatnonzero(~target))
                targets.append(np.flatnonzero(target))
        all_contexts.append(cut_and_stack(rng, contexts))
        all_targets.append(cut_and_stack(rng, targets))
    return default_collate(batch), all_contexts, all_targets


def alternate(jobs: Sequence[Callable[[], Any]], rounds: int) -> list[list[float]]:
    """Milliseconds per job and round, after one round of warm-up. Jobs take turns, so that noise falls on all."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, taken in zip(jobs, times):
            began = time.process_time()
            job()
            taken.append(1000 * (time.process_time() - began))
    return [taken[1:] for taken in times]


def summary(times: Sequence[float]) -> str:
    low, median, high = statistics.quantiles(times, n=4)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def plan_epoch(sampler: MultiScaleBatchSampler | AspectViewBatchSampler) -> int:
    sampler.set_epoch(1)
    return sum(map(len, sampler))


def main() -> None:
    rng = np.random.default_rng(0)
    images, clips = list(range(BATCH)), [(0, 0, [np.arange(2 * SLICES)])] * BATCH  # no pixels: only masks are timed
    configs = [{"num_blocks": blocks, "spatial_scale": share, "aspect_ratio": RATIO} for blocks, share in TUBES]
    cases = [
        ("I-JEPA, 14x14", images, image_loop, MultiBlockMaskCollator),
        ("V-JEPA, 8x14x14", clips, video_loop, partial(MultiBlock3DMaskCollator, configs, [2 * SLICES])),
    ]
    print(f"Milliseconds: median (quartiles). Masks for a batch of {BATCH}.\n")
    print("| Masks | Per-sample NumPy loop | Collator | Speed-up | Samples/s | Static form |\n" + "|---" * 6 + "|")
    for name, batch, loop, collator in cases:
        jobs = [partial(loop, rng, batch), partial(collator(), batch), partial(collator(static=True), batch)]
        plain, ours, static = alternate(jobs, rounds=30)
        median = statistics.median(ours)
        gain = f"{statistics.median(plain) / median:.1f}x | {1000 * BATCH / median:,.0f}"
        print(f"| {name} | {summary(plain)} | {summary(ours)} | {gain} | {summary(static)} |")

    samplers = [MultiScaleBatchSampler(EPOCH, 128, True), AspectViewBatchSampler(range(EPOCH), 128, 10, 4, 64)]
    print(f"\n| Sampler | Every batch of {EPOCH:,} samples |\n|---|---|")
    for sampler, times in zip(samplers, alternate([partial(plan_epoch, each) for each in samplers], rounds=5)):
        print(f"| {type(sampler).__name__} | {summary(times)} |")


if __name__ == "__main__":
    main()
