"""Draw masks.png, the image in library.md: `python docs/images/draw_masks.py`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from maskwork.datasets.masks.collators import MultiBlock3DMaskCollator, MultiBlockMaskCollator

GRID, PATCH, COLUMNS, GAP, CAPTION = 14, 10, 4, 10, 28
SIDE = GRID * PATCH


def landscape() -> np.ndarray:
    y, x = np.mgrid[0 : 1 : SIDE * 1j, 0 : 1 : SIDE * 1j]
    pixels = (1 - y[..., None]) * (70, 140, 230) + y[..., None] * (220, 240, 255)
    pixels[np.hypot(x - 0.7, y - 0.27) < 0.14] = (255, 230, 120)
    pixels[y > 0.55 + 0.1 * np.sin(7 * x)] = (110, 180, 110)
    pixels[y > 0.78 + 0.08 * np.cos(5 * x)] = (60, 140, 90)
    return pixels


def tile(context: torch.Tensor, target: torch.Tensor, time: int = 0) -> Image.Image:
    """Context tokens stay clear, targets are tinted, and tokens in neither are dark."""

    def covered(tokens: torch.Tensor) -> np.ndarray:
        member = np.isin(np.arange(GRID * GRID) + time * GRID * GRID, tokens.numpy())
        return member.reshape(GRID, GRID, 1).repeat(PATCH, axis=0).repeat(PATCH, axis=1)

    scene = landscape()
    hidden = np.where(covered(target), 0.25 * scene + (185, 70, 20), 0.2 * scene)
    return Image.fromarray(np.where(covered(context), scene, hidden).astype(np.uint8))


def main() -> None:
    _, contexts, targets, *_ = MultiBlockMaskCollator(static=True, seed=1)(range(COLUMNS))
    rows = {"I-JEPA: four images": [tile(*pair) for pair in zip(contexts[0], torch.cat(targets, dim=1))]}
    configs = [{"num_blocks": n, "spatial_scale": s, "aspect_ratio": (0.75, 1.5)} for n, s in [(8, 0.15), (2, 0.7)]]
    clip = (0, 0, [np.arange(2 * COLUMNS)])
    [(_, contexts, targets, *_)] = MultiBlock3DMaskCollator(configs, [2 * COLUMNS], static=True, seed=1)([clip])
    for name, context, target in zip(("short", "long"), contexts, targets):
        rows[f"V-JEPA, {name}-range: four slices of one clip"] = [tile(context, target, t) for t in range(COLUMNS)]

    page = Image.new("RGB", (GAP + COLUMNS * (SIDE + GAP), GAP + len(rows) * (SIDE + CAPTION)), "white")
    for row, (caption, tiles) in enumerate(rows.items()):
        top = row * (SIDE + CAPTION)
        ImageDraw.Draw(page).text((GAP, top + 8), caption, "black", ImageFont.load_default(14))
        for column, image in enumerate(tiles):
            page.paste(image, (GAP + column * (SIDE + GAP), top + CAPTION))
    page.save(Path(__file__).with_name("masks.png"), optimize=True)


if __name__ == "__main__":
    main()
