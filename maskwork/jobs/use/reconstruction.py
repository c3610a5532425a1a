"""What an MAE makes of pictures with most of their patches hidden."""

from __future__ import annotations

from typing import cast

import numpy as np
import torch
from PIL import Image

from maskwork.core.methods.base import Tensors
from maskwork.core.methods.mae import MAE
from maskwork.core.models.spec import ModelSpec
from maskwork.core.models.vit import to_patches
from maskwork.core.weights.model_file import Weights
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.masks.mae import RandomMasker
from maskwork.datasets.sources.base import Source
from maskwork.jobs.drawing import BANDS_AS_COLOURS, as_rgb, patch_map, sheet, showing_only
from maskwork.jobs.models import build, views_of

BORROWED = (
    "Each predicted patch borrows the original patch's mean and variance,\nsince the model predicts normalised pixels."
)


@torch.no_grad()
def fill_in(method: MAE, pixels: torch.Tensor, ids_shuffle: torch.Tensor) -> np.ndarray:
    """One picture `[C, H, W]`, as 8-bit RGB with the model's predictions in place of the hidden patches."""
    encoder = method.spec.encoder
    patches = to_patches(pixels[None], encoder)[0].float()
    predicted = method.predict({"pixels": pixels[None], "ids_shuffle": ids_shuffle[None]})[0]
    hidden = ids_shuffle[-len(predicted) :]
    mean, std = (255 * torch.tensor(values).repeat(encoder.patch_size**2) for values in (encoder.mean, encoder.std))
    if method.spec.norm_pix_loss:
        original = (patches[hidden] - mean) / std
        predicted = predicted * (original.var(-1, keepdim=True) + 1e-6).sqrt() + original.mean(-1, keepdim=True)
    patches[hidden] = predicted * std + mean
    tiles = patches.reshape(*encoder.grid, encoder.patch_size, encoder.patch_size, -1)
    return as_rgb(tiles.transpose(1, 2).reshape(*encoder.input_size, -1).numpy())


def draw_reconstructions(
    weights: Weights, source: Source, seed: int = 0, columns: int = 1, quiet: bool = False
) -> Image.Image:
    spec, method = weights.spec, cast(MAE, build(weights))
    feed = EvaluationFeed(source, views_of(spec.encoder), max_bad_share=1.0, quiet=quiet)
    masks = RandomMasker(spec.encoder.grid, spec.mask_ratio)(Draws(), Draws(seed, "reconstruct", range(len(source))))
    rows = []
    for index in range(len(source)):
        batch = feed.collate([int(feed.starts[index] + feed.counts[index] // 2)])  # of tiles, one in the middle
        if not batch["valid"]:
            feed.bad_files.add([index])
            continue
        pixels = batch["pixels"][0]
        visible = patch_map(1 - masks["mask"][index].reshape(spec.encoder.grid), spec.encoder.patch_size)
        original = as_rgb(pixels.permute(1, 2, 0).numpy())
        filled = fill_in(method, pixels, torch.from_numpy(masks["ids_shuffle"][index]))
        rows.append([original, showing_only(original, visible), filled])
    notes = [*([BORROWED] if spec.norm_pix_loss else []), *([BANDS_AS_COLOURS] if spec.encoder.channels > 3 else [])]
    return sheet(rows, ["original", "masked", "reconstructed"], columns, "\n".join(notes))


def mean_predictor_loss(spec: ModelSpec, batch: Tensors) -> float:
    """The loss of always answering the mean target: what learning nothing would score."""
    with torch.device("meta"):
        plain = MAE(spec)
    targets = plain.targets({name: batch[name] for name in ("pixels", "ids_shuffle")})
    return float((targets - targets.mean((0, 1))).square().mean())
