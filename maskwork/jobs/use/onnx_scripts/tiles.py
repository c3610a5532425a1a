"""For predict.py: the tiles of a large image, and a mask from the model's outputs for them."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy as np

OVERLAP = 4  # neighbours share a tile's side divided by this, or more
VALUES_AT_ONCE = 2**20
ROWS_AT_ONCE = 256


class Tile(NamedTuple):
    box: tuple[int, int, int, int]  # its top, left, height and width in the image
    size: tuple[int, int]  # that it is resized to; less than the input if the image is smaller than a tile
    weights: tuple[np.ndarray, np.ndarray]  # for its rows and its columns. They fade out towards its edges


def tiles_of(image: tuple[int, int], facts: dict[str, Any], numbers: Iterable[int] | None = None) -> Iterator[Tile]:
    """All, or those with these `numbers`. Without a `tile` among the facts, the whole image is the only one."""
    axes = []
    for length, wanted in zip(image, facts["input_size"]):
        full = max(1, round(wanted * (facts["tile"] / facts["input_size"][0]))) if facts["tile"] else length
        side = min(length, full)
        count = max(1, -(-(length - side // OVERLAP) // (side - side // OVERLAP)))
        starts = [number * (length - side) // max(1, count - 1) for number in range(count)]
        ramp = np.minimum(np.arange(side) + 0.5, side - 0.5 - np.arange(side)).clip(max=max(1, side // OVERLAP))
        size = max(1, round(wanted * side / full))
        axes.append([(start, size, ramp.astype(np.float32)) for start in starts])
    for number in range(len(axes[0]) * len(axes[1])) if numbers is None else numbers:
        (top, height, down), (left, width, across) = axes[0][number // len(axes[1])], axes[1][number % len(axes[1])]
        yield Tile((top, left, len(down), len(across)), (height, width), (down, across))


def mask_of(
    image: tuple[int, int], outputs: Iterable[tuple[Tile, np.ndarray]], facts: dict, gaps: Callable | None = None
) -> dict[str, Any]:
    """The `mask` and its `areas`, from the logits `[classes, height, width]` for each tile.

    `gaps` tells which pixels of a box have no data. They have no area, and get a value that is no class.
    """
    values, classes = np.array(facts["mask_values"]), _classes(image, outputs, len(facts["mask_values"]))
    kind = np.int32 if values.min() < 0 or values.max() > 65535 else np.uint16 if values.max() > 255 else np.uint8
    areas = np.zeros(len(values), np.int64)
    for top in range(0, image[0], ROWS_AT_ONCE):
        rows = classes[top : top + ROWS_AT_ONCE]
        if gaps:
            rows[gaps((top, 0, *rows.shape))] = len(values)
        areas += np.bincount(rows.ravel(), minlength=len(values))[: len(values)]
    stored = np.array([*values, facts["mask_no_data"]]).astype(kind)
    return {"mask": stored[classes], "areas": dict(zip(facts["classes"], areas.tolist()))}


def _classes(image: tuple[int, int], outputs: Iterable[tuple[Tile, np.ndarray]], skipped: int) -> np.ndarray:
    """Logits are held for one row of tiles, or a few rows of a whole image. Where no tile lies, it has `skipped`."""
    classes, band, band_top = np.full(image, skipped, np.uint8), None, 0
    for tile, logits in outputs:
        top, left, height, width = tile.box
        seen = np.ascontiguousarray(logits[:, : tile.size[0], : tile.size[1]].transpose(1, 2, 0))
        if (height, width) == tuple(image):
            step = max(1, VALUES_AT_ONCE // (len(logits) * width))
            for first in range(0, height, step):
                classes[first : first + step] = _enlarged(seen, image, slice(first, first + step)).argmax(2)
            continue
        if band is None:
            band = np.zeros((height, image[1], len(logits)), np.float32)
        if done := top - band_top:
            for row in range(height):
                band[row] = band[row + done] if row + done < height else 0
            band_top = top
        band[:, left : left + width] += (
            _enlarged(seen, (height, width), slice(None)) * np.outer(*tile.weights)[..., None]
        )
        # A later tile corrects the pixels that it shares.
        classes[top : top + height, left : left + width] = band[:, left : left + width].argmax(2)
    return classes


def _enlarged(logits: np.ndarray, size: tuple[int, int], rows: slice) -> np.ndarray:
    """Those rows of what bilinear resizing makes of `[height, width, classes]`."""
    for axis, part in enumerate((rows, slice(None))):
        old, new = logits.shape[axis], size[axis]
        places = ((np.arange(new)[part] + 0.5) * old / new - 0.5).clip(0, old - 1)
        before, share = places.astype(int), (places % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        first, logits = logits.take(before, axis), logits.take(before + 1, axis, mode="clip")
        logits -= first
        logits *= share
        logits += first
    return logits
