"""For predict.py: the tiles of a large image, and a mask from the model's outputs for them."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, NamedTuple

import numpy as np

OVERLAP = 4  # neighbours share a tile's side divided by this, or more


class Tile(NamedTuple):
    box: tuple[int, int, int, int]  # its top, left, height and width in the image
    size: tuple[int, int]  # that it is resized to; less than the input if the image is smaller than a tile
    weights: np.ndarray  # for each of its pixels. They fade out towards its edges


def tiles_of(image: tuple[int, int], facts: dict[str, Any]) -> Iterator[Tile]:
    """Without a `tile` among the facts, the whole image is the only one."""
    axes = []
    for length, wanted in zip(image, facts["input_size"]):
        full = max(1, round(wanted * (facts["tile"] / facts["input_size"][0]))) if facts["tile"] else length
        side = min(length, full)
        count = max(1, -(-(length - side // OVERLAP) // (side - side // OVERLAP)))
        starts = [number * (length - side) // max(1, count - 1) for number in range(count)]
        ramp = np.minimum(np.arange(side) + 0.5, side - 0.5 - np.arange(side)).clip(max=max(1, side // OVERLAP))
        size = max(1, round(wanted * side / full))
        axes.append([(start, size, ramp.astype(np.float32)) for start in starts])
    for top, height, down in axes[0]:
        for left, width, across in axes[1]:
            yield Tile((top, left, len(down), len(across)), (height, width), np.outer(down, across))


def mask_of(image: tuple[int, int], outputs: Iterable[tuple[Tile, np.ndarray]], facts: dict) -> dict[str, Any]:
    """The `mask` and its `areas`, from the logits `[classes, height, width]` for each tile."""
    values = np.array(facts["mask_values"])
    sums = np.zeros((len(values), *image), np.float32)
    for tile, logits in outputs:
        (top, left, height, width), seen = tile.box, logits[:, : tile.size[0], : tile.size[1]]
        sums[:, top : top + height, left : left + width] += _enlarged(seen, tile) * tile.weights
    classes = sums.argmax(0)
    kind = np.int32 if values.min() < 0 or values.max() > 65535 else np.uint16 if values.max() > 255 else np.uint8
    areas = np.bincount(classes.ravel(), minlength=len(values)).tolist()
    return {"mask": values.astype(kind)[classes], "areas": dict(zip(facts["classes"], areas))}


def _enlarged(logits: np.ndarray, tile: Tile) -> np.ndarray:
    """Bilinearly."""
    for new in tile.weights.shape:
        old = logits.shape[1]
        places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        before, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
        logits = (logits[:, before] * (1 - share) + logits[:, np.minimum(before + 1, old - 1)] * share).swapaxes(1, 2)
    return logits
