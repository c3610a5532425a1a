"""Heat maps: where in an image the evidence for a prediction lies."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from maskwork.core.methods.adapted import AllPatches
from maskwork.core.methods.supervised import Supervised
from maskwork.core.models.spec import ModelSpec
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.names import HEAT_MAP
from maskwork.datasets.tiles.listed import Tiles
from maskwork.datasets.transforms.views import EvaluationViews, View
from maskwork.errors import UserError
from maskwork.geometry import Shape
from maskwork.jobs.drawing import as_rgb, heated, save_picture
from maskwork.jobs.models import build
from maskwork.jobs.use.inference import Inference
from maskwork.jobs.use.writing.mask_folder import paths_in
from maskwork.tasks import task_of

_SMALLEST, _LARGEST = 256, 2048  # the longer side of a heat map
_FAINT = 0.4  # of an image's strongest evidence, below which nothing is drawn


def has_heat_maps(spec: ModelSpec) -> bool:
    return task_of(spec).has_heat_maps and not spec.encoder.video


def check_heat_maps(spec: ModelSpec, folder: str | Path) -> Path:
    if not has_heat_maps(spec):
        kind = "video" if spec.encoder.video else f"--target {spec.target}"
        raise UserError(
            f"Heat maps are for classes and anomalies in images, and not for {kind}. Leave out --heat_maps."
        )
    if (path := Path(folder).expanduser()).exists() and not path.is_dir():
        raise UserError(f"heat_maps {path} is a file. Name a folder.")
    return path


def write_heat_maps(
    folder: Path, inference: Inference, weights: Weights, source: Source, explained: Sequence[Tensor | None]
) -> None:
    """Their ending marks them as maskwork's own, so they are never read as data, and earlier ones are replaced."""
    paths = paths_in(folder, source, lambda image: Path(image).stem + HEAT_MAP)
    for index, image in heat_maps(inference, weights, source, explained):
        save_picture(image, paths[index])


def heat_maps(
    inference: Inference, weights: Weights, source: Source, explained: Sequence[Tensor | None], most: int = _LARGEST
) -> Iterator[tuple[int, Image.Image]]:
    """For each readable sample, by its index. `explained` has what the task gave for it."""
    weights = weights._replace(spec=weights.spec.replace(encoder=weights.spec.encoder.replace(eval_view="whole")))
    method, task, known = build(weights), task_of(weights.spec), weights.spec.encoder
    assert isinstance(method, Supervised)
    feed = inference.feed(weights, source, quiet=True)
    tiles = Tiles(source, feed.views, quiet=True)
    parts = inference.chunks(build(weights, AllPatches), feed, "Heat maps")
    views = (view for part in parts for view in zip(part.indices.tolist(), part.readable.tolist(), part.clips[:, 0]))
    for index, own in itertools.groupby(views, lambda view: view[0]):
        if (direction := explained[index]) is None:
            continue
        with torch.no_grad():
            maps = [method.evidence(levels, direction).view(known.grid) for _, is_read, levels in own if is_read]
        if len(maps) == tiles.counts[index]:
            maps = maps if task.heat_range else list(map(_smoothed, maps))
            item = source.open(index)
            zoom = min(max(_SMALLEST, item.height, item.width), most) / max(item.height, item.width)
            size = max(1, round(item.height * zoom)), max(1, round(item.width * zoom))
            heat = _joined([(tiles.view(index, nth), one) for nth, one in enumerate(maps)], size, zoom)
            low, high = task.heat_range or (_FAINT * float(heat.max()), float(heat.max()))
            pixels = as_rgb(EvaluationViews(Shape(*size, 0, 1), whole=True).choose(item).of(item))
            yield index, Image.fromarray(heated(pixels, (heat - low).numpy() / max(high - low, 1e-12)))


def _smoothed(values: Tensor) -> Tensor:
    """Which of some like patches holds an extreme is chance, so a classifier's evidence is speckled."""
    padded = F.pad(values[None], (1, 1, 1, 1), "replicate")
    return F.avg_pool2d(F.avg_pool2d(padded, 2, 1), 2, 1)[0]


def _joined(maps: Sequence[tuple[View, Tensor]], size: tuple[int, int], zoom: float) -> Tensor:
    """At that `size` of the whole image. Where tiles overlap, the higher value counts, as it does in a score."""
    heat = torch.zeros(size)
    for view, values in maps:
        top, left, height, width = view.box
        first = [min(int(at * zoom), side - 1) for at, side in zip((top, left), size)]
        part = heat[first[0] : int(np.ceil((top + height) * zoom)), first[1] : int(np.ceil((left + width) * zoom))]
        whole = [round(side * full / seen) for side, full, seen in zip(part.shape, view.padded or view.size, view.size)]
        values = F.adaptive_max_pool2d(values[None], list(map(min, whole, values.shape)))  # no peak is lost
        part.clamp_(min=F.interpolate(values[None], whole, mode="bicubic")[0, 0, : len(part), : part.shape[1]])
    return heat
