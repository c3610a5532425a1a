"""Knowing an image again by a small grey copy: after it was saved again, resized, brightened, mirrored or turned."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.links.neighbours import by_first, close_pairs, nearest
from maskwork.datasets.sources.links.sets import pairs_of
from maskwork.pixels import Profile

SIDE = 16
_FINER = 4  # an image is first resized to so many times the side, which a JPEG can be decoded to quickly
_MOST_PIXELS, _MOST_AT_ONCE = 2**26, 2**22
_COPY = 0.3  # the largest share of the usual distance between neighbours
_ENOUGH, _SURELY_A_COPY = 5, 0.1  # images, to tell that usual distance; and the largest distance among fewer
_AT_ONCE = 512


def thumbnail(source: Source, index: int) -> np.ndarray:
    """From its darkest level to its brightest. Zeros for a video, a flat or huge image, or an unreadable file."""
    with contextlib.suppress(BadFile):
        is_large = (regions := source.by_region(index)) and regions.height * regions.width > _MOST_AT_ONCE
        item: Any = regions if is_large else source.open(index)
        if not hasattr(item, "frame_count") and item.height * item.width <= _MOST_PIXELS:
            grey = _grey(item).reshape(SIDE, _FINER, SIDE, _FINER).mean((1, 3)).ravel()
            if grey.max() - grey.min() > 1e-5 * abs(grey).max():
                return ((grey - grey.min()) * (255 / (grey.max() - grey.min()))).round().astype(np.uint8)
    return np.zeros(SIDE**2, np.uint8)


def _grey(item: Any) -> np.ndarray:
    """JPEG keeps brightness far more exactly than colour. Other bands than colour count equally."""
    import torch  # on first use, as the decoders are

    from maskwork.datasets.decode.profiles import chosen_values
    from maskwork.datasets.decode.resize_floats import resize_floats

    whole, size = Box(0, 0, item.height, item.width), (_FINER * SIDE, _FINER * SIDE)
    if hasattr(item, "region"):
        item = item.region(whole, math.isqrt(4 * item.height * item.width // _MOST_AT_ONCE) or 1)
    if hasattr(item, "values"):
        values = np.nan_to_num(chosen_values(item.values, Profile(), item.missing), posinf=0, neginf=0)
        pixels = resize_floats(torch.from_numpy(values), size).numpy()
        pixels = pixels[..., :3] if item.alpha and pixels.shape[2] == 4 else pixels
    else:
        pixels = item.crop(whole, size)
    return pixels @ np.array([0.299, 0.587, 0.114], "f4") if pixels.shape[2] == 3 else pixels.mean(2)


def copies_among(thumbnails: np.ndarray, eagerly: bool = False) -> np.ndarray:
    """`[2, pairs]` of those that show one image. Images of a kind may all look alike, so a copy must be far closer.

    `eagerly` finds an image that has dozens of copies too, but may take a class whose images all look alike for one.
    """
    _, first, codes = np.unique(thumbnails.view(f"V{SIDE**2}").ravel(), return_index=True, return_inverse=True)
    same, rows = pairs_of(np.where(thumbnails.any(1), codes, -1)), first[thumbnails[first].any(1)]
    if len(rows) < 2:
        return same
    spectra = _spectra(thumbnails[rows])
    # Mirroring changes only the signs of a spectrum, and a quarter turn also swaps its axes.
    which = nearest((abs(spectra) + abs(spectra).swapaxes(1, 2))[(..., *np.triu_indices(SIDE))])[0]
    parts = np.array_split(np.arange(len(rows)), -(-len(rows) // _AT_ONCE))
    distances, which = by_first(np.vstack([_in_any_pose(spectra[part], spectra[which[part]]) for part in parts]), which)
    if len(rows) < _ENOUGH:
        own, at = np.nonzero(distances < _SURELY_A_COPY)
        return np.hstack([same, rows[np.array([own, which[own, at]])]])
    least = float(np.median(distances)) if eagerly else 0.0
    return np.hstack([same, rows[close_pairs(which, distances, _COPY, (least, 1))]])


def _spectra(thumbnails: np.ndarray) -> np.ndarray:
    """Cosine transforms of length 1. Detail counts for more, since unrelated images share their coarse shading."""
    steps = np.arange(SIDE, dtype=np.float32)
    waves = np.cos(np.pi * steps[:, None] * (steps + 0.5) / SIDE, dtype=np.float32)
    spectra = waves @ thumbnails.reshape(-1, SIDE, SIDE).astype(np.float32) @ waves.T
    spectra *= np.hypot(steps[:, None], steps) ** 0.5
    return spectra / np.linalg.norm(spectra, axis=(1, 2), keepdims=True)


def _in_any_pose(spectra: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The distance from each to each of its own `others`."""
    signs = np.array([1, -1], "f4") ** np.arange(SIDE, dtype=np.float32)[:, None]  # as it is, and mirrored
    agreements = [signs.T @ (others * own[:, None]) @ signs for own in (spectra, spectra.swapaxes(1, 2))]
    return np.sqrt((2 - 2 * np.maximum(*agreements).max((2, 3))).clip(min=0))
