"""`reconstruct`: what an MAE makes of pictures with most of their patches hidden."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from PIL import Image

from maskwork.core.interchange import open_weights
from maskwork.core.methods.mae import MAE
from maskwork.core.models.vit import to_patches
from maskwork.datasets.draws import Draws
from maskwork.datasets.feeds import EvaluationFeed
from maskwork.datasets.masks.mae import RandomMasker
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Source
from maskwork.errors import UserError
from maskwork.files import output_file
from maskwork.jobs.drawing import patch_map, save_picture, sheet, showing_only
from maskwork.jobs.specs import input_of

BORROWED = (
    "Each predicted patch borrows the original patch's mean and spread,\nsince the model predicts normalised pixels."
)
_MAX_FILES = 256


@torch.no_grad()
def fill_in(method: MAE, pixels: torch.Tensor, ids_shuffle: torch.Tensor) -> np.ndarray:
    """One picture `[3, H, W]`, as `[H, W, 3]` with the model's predictions in place of the hidden patches."""
    encoder = method.spec.encoder
    patches = to_patches(pixels[None], encoder)[0].float()
    predicted = method.predict({"pixels": pixels[None], "ids_shuffle": ids_shuffle[None]})[0]
    hidden = ids_shuffle[-len(predicted) :]
    mean, std = (255 * torch.tensor(values).repeat(encoder.patch_size**2) for values in (encoder.mean, encoder.std))
    if method.spec.norm_pix_loss:
        original = (patches[hidden] - mean) / std
        predicted = predicted * (original.var(-1, keepdim=True) + 1e-6).sqrt() + original.mean(-1, keepdim=True)
    patches[hidden] = predicted * std + mean
    tiles = patches.reshape(*encoder.grid, encoder.patch_size, encoder.patch_size, 3)
    return tiles.transpose(1, 2).reshape(*encoder.input_size, 3).round().clamp(0, 255).byte().numpy()


def draw_reconstructions(
    method: MAE, source: Source, seed: int = 0, columns: int = 1, quiet: bool = False
) -> Image.Image:
    spec = method.spec
    feed = EvaluationFeed(source, *input_of(spec.encoder), max_bad_share=1.0, quiet=quiet)
    masks = RandomMasker(spec.encoder.grid, spec.mask_ratio)(Draws(), Draws(seed, "reconstruct", range(len(source))))
    rows = []
    for index in range(len(source)):
        batch = feed.collate([index])
        if not batch["valid"]:
            feed.bad_files.add([index])
            continue
        pixels = batch["pixels"][0]
        visible = patch_map(1 - masks["mask"][index].reshape(spec.encoder.grid), spec.encoder.patch_size)
        original = pixels.permute(1, 2, 0).numpy()
        rows.append(
            [
                original,
                showing_only(original, visible),
                fill_in(method, pixels, torch.from_numpy(masks["ids_shuffle"][index])),
            ]
        )
    return sheet(rows, ["original", "masked", "reconstructed"], columns, BORROWED if spec.norm_pix_loss else "")


def reconstruct(
    model: str | Path,
    files: Sequence[str | Path],
    output: str | Path,
    *,
    mask_ratio: float | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Draw each file's original, masked and reconstructed forms side by side."""
    target, weights = output_file(output, ".png", ".jpg", ".jpeg", inputs=files), open_weights(model)
    if weights.spec.method != "mae":
        raise UserError(
            f"{model} has no MAE decoder, so it cannot reconstruct. Use a pre-trained MAE with its decoder."
        )
    if mask_ratio is not None:
        if not 0 < mask_ratio < 1:
            raise UserError("mask_ratio must lie between 0 and 1.")
        weights = weights._replace(spec=weights.spec.replace(mask_ratio=mask_ratio))
    source = discover.open_files([str(file) for file in files])
    if len(source) > _MAX_FILES:
        raise UserError(f"One picture holds at most {_MAX_FILES} reconstructions, not {len(source)}. Name fewer files.")
    method = weights.build()
    assert isinstance(method, MAE)
    save_picture(draw_reconstructions(method, source, seed), target)
    return {"output": str(target), "note": BORROWED.replace("\n", " ") if weights.spec.norm_pix_loss else None}
