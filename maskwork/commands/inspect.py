"""`inspect`: the first micro-batches of a run, just as the model gets them."""

from __future__ import annotations

import itertools
import logging
import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskwork.core.methods.base import Tensors
from maskwork.core.methods.contrast import recoloured
from maskwork.core.methods.supervised import mix_pixels
from maskwork.core.models.spec import Architecture, ModelSpec
from maskwork.core.models.vit import grid_of
from maskwork.errors import UserError
from maskwork.files import atomic_path, output_file
from maskwork.geometry import kept_tokens
from maskwork.jobs.drawing import (
    BANDS_AS_COLOURS,
    as_rgb,
    legend,
    outlined,
    patch_map,
    save_picture,
    sheet,
    showing_only,
)
from maskwork.jobs.prepare.prepare_job import load_job
from maskwork.notices import Notices, notices_to

_MAX_IMAGES, _MAX_CLIPS = 8, 2  # drawn of each micro-batch
_MAX_FRAMES = 4
_NOTE_WIDTH = 150
_TINTS = np.array([(230, 60, 50), (40, 120, 240), (250, 200, 30), (40, 190, 110), (190, 80, 220), (30, 200, 210)])


def inspect(
    config: str | Path | None = None, *, output: str | Path, batches: int = 1, **settings: Any
) -> dict[str, Any]:
    """Write the arrays, as `<n>.<field>` in an .npz file, or draw the first samples of each with their masks."""
    if batches < 1:
        raise UserError("batches must be at least 1.")
    target = output_file(output, ".npz", ".png")
    look: list[str] = []
    with notices_to(Notices(look.append), logging.INFO):
        job = load_job(None, config, settings, needs_hardware=False, cycle=True)
    if job.feed.steps and target.suffix.lower() == ".npz":  # a picture does not show a teacher's stored features
        job.feed.prepare(min(job.feed.steps - 1, (batches - 1) // job.feed.micro_batches), 1)
    tickets = itertools.islice(job.feed.tickets(range(job.feed.steps)), batches)
    loaded = [job.feed.collate(micro_batch) for micro_batch in tickets]
    if len(loaded) < batches:
        raise UserError(f"The run has only {len(loaded)} micro-batches. Ask for fewer, or raise --epochs.")
    job.feed.bad_files.add(index for batch in loaded for index in batch["bad"].tolist())
    if target.suffix.lower() == ".npz":
        arrays = {f"{n}.{name}": t.contiguous().numpy() for n, batch in enumerate(loaded) for name, t in batch.items()}
        with atomic_path(target) as partial, open(partial, "wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    else:
        encoder = job.spec.encoder
        most = _MAX_CLIPS if encoder.video else _MAX_IMAGES
        shown = [_each_view(batch, job.spec) for batch in loaded] if job.method.view_count() > 1 else loaded
        most *= job.method.view_count()
        samples = [_views(batch, row, encoder) for batch in shown for row in range(min(len(batch["pixels"]), most))]
        rows = [row for views in samples for row in zip(*views.values())]  # a clip takes a row for each frame
        notes = [*look, *([BANDS_AS_COLOURS] if encoder.channels > 3 else [])]
        notes += [legend(job.spec.outputs)] if "label" in loaded[0] and loaded[0]["label"].ndim == 3 else []
        note = "\n".join(line for text in notes for line in textwrap.wrap(text, _NOTE_WIDTH))
        save_picture(sheet(rows, list(samples[0]), 1 if encoder.video else 8 // len(samples[0]), note), target)
    fields = {name: f"{str(field.dtype)[6:]} {list(field.shape)}" for name, field in loaded[0].items()}
    return {"output": str(target), "batches": len(loaded), "fields": fields, "look": look}


def _each_view(batch: Tensors, spec: ModelSpec) -> Tensors:
    """A batch of samples with several views, as one of those views in their changed colours."""
    views = {name: field.flatten(0, 1) for name, field in batch.items() if field.ndim > 1}
    pixels = views["pixels"].movedim(1, -1).float()
    mix = views["colour_mix"] if spec.encoder.profile.has_hue else None
    changed = recoloured(pixels.flatten(2), views["colour_gains"], mix)
    is_hidden = views["ids_shuffle"].argsort(1) >= kept_tokens(views["ids_shuffle"].shape[1], spec.mask_ratio)
    return {"pixels": changed.view(pixels.shape).movedim(-1, 1), "mask": is_hidden}


def _views(batch: Tensors, row: int, encoder: Architecture) -> dict[str, list[np.ndarray]]:
    """Titled ways to see one sample, each as a few frames."""
    grid = grid_of(batch["pixels"], encoder)
    slices = np.unique(np.linspace(0, grid[0] - 1, _MAX_FRAMES).astype(int)) if encoder.video else np.zeros(1, int)

    def frames_of(pixels: torch.Tensor) -> list[np.ndarray]:
        clip = as_rgb(pixels[row].movedim(0, -1).numpy()).reshape(-1, *pixels.shape[-2:], 3)
        return list(clip[slices * (encoder.tubelet_size or 1)])

    def maps_of(ids: np.ndarray) -> list[np.ndarray]:
        flags = np.isin(np.arange(math.prod(grid)), ids).reshape(-1, *grid[-2:])
        return [patch_map(flags[t], encoder.patch_size) for t in slices]

    frames = frames_of(batch["pixels"])
    views = {"input": frames}
    if encoder.pixel_range:  # for the eye alone: one range for all files leaves the dim ones dark
        low, high = np.percentile(batch["pixels"][row].float().numpy(), [0.5, 99.5])
        views["stretched"] = frames_of((batch["pixels"].float() - float(low)) * (255 / max(float(high - low), 1e-3)))
    if "mix_weight" in batch:
        views["mixed"] = frames_of(mix_pixels(batch, torch.float32).round())
    if "label" in batch and batch["label"].ndim == 3:
        views["mask"] = [outlined(frames[0], batch["label"][row].numpy(), tint=0.35)]
    if "mask" in batch:
        views["visible"] = list(map(showing_only, frames, maps_of(np.flatnonzero(batch["mask"][row].numpy() == 0))))
    for m in itertools.takewhile(lambda m: f"context_{m}" in batch, itertools.count()):
        context, targets = (
            [ids[valid].numpy() for ids, valid in zip(batch[f"{kind}_{m}"][row], batch[f"{kind}_valid_{m}"][row])]
            for kind in ("context", "target")
        )
        views[f"context {m}"] = list(map(showing_only, frames, maps_of(np.concatenate(context))))
        tinted = frames
        for ids, tint in zip(targets, itertools.cycle(_TINTS)):
            tinted = [
                np.where(where, (frame + tint) // 2, frame).astype(np.uint8)
                for frame, where in zip(tinted, maps_of(ids))
            ]
        views[f"targets {m}"] = tinted
    return views
