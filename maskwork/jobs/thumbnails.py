"""Small pictures of the samples that a run's report shows."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from PIL import Image

from maskwork.core.run.run_folder import PICTURES
from maskwork.datasets.sources.base import Source
from maskwork.datasets.transforms.views import EvaluationViews
from maskwork.geometry import Shape
from maskwork.jobs.drawing import as_rgb, outlined, save_picture
from maskwork.tasks.scorer import Scorer

_SIDE, _GAP = 128, 4


def thumbnail(
    source: Source, index: int, video: bool, outlines: Sequence[np.ndarray] = (), longest: int = _SIDE
) -> Image.Image:
    """The whole sample, in its own proportions; with `outlines`, once for each of them."""
    item = source.open(index)
    height, width = (max(1, side * longest // max(item.height, item.width)) for side in (item.height, item.width))
    height, width = outlines[0].shape if outlines else (height, width)
    seen = EvaluationViews(Shape(height, width, int(video), 1), whole=True).choose(item).of(item)
    pixels = as_rgb(seen.reshape(height, width, -1))
    if outlines:
        gap = ((0, _GAP), (0, 0), (0, 0))
        pixels = np.concatenate([np.pad(outlined(pixels, own), gap, constant_values=255) for own in outlines])[:-_GAP]
    return Image.fromarray(pixels)


def save_thumbnail(
    run: Path, name: str, source: Source, index: int, video: bool, outlines: Sequence[np.ndarray] = ()
) -> str:
    """Gives its path in the run."""
    save_picture(thumbnail(source, index, video, outlines), run / PICTURES / name)
    return f"{PICTURES}/{name}"


def with_pictures(run: Path, scorer: Scorer, result: Mapping[str, Any]) -> dict[str, Any]:
    """The first of the result's `mistakes`, and any of its `best` samples, each with its `picture`."""

    def drawn(sample: Mapping[str, Any], name: str) -> dict[str, Any]:
        index, video = sample["index"], scorer.spec.encoder.video
        return {**sample, "picture": save_thumbnail(run, name, scorer.source, index, video, scorer.outlines(index))}

    return {
        key: [drawn(sample, f"{word}-{place:02}.jpg") for place, sample in enumerate(result[key][: scorer.pictured])]
        for key, word in (("mistakes", "mistake"), ("best", "best"))
        if key in result
    }
