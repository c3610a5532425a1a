"""Antialiased bicubic resizing that never leaves uint8."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image

from maskwork.datasets.source import Size

_TORCH_HAS_KERNEL = torch.__version__ >= "2.1"  # torch's version string compares as a version


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """uint8 `[..., H, W, 3]` to a new array `[..., *size, 3]`."""
    if pixels.shape[-3:-1] == tuple(size):
        return pixels.copy()
    frames = np.ascontiguousarray(pixels).reshape(-1, *pixels.shape[-3:])  # both resizers are slow on strided views
    resized = _with_torch(frames, size) if _TORCH_HAS_KERNEL else _with_pillow(frames, size)
    return resized.reshape(*pixels.shape[:-3], *size, 3)


def _with_torch(frames: np.ndarray, size: Size) -> np.ndarray:
    # The fast kernel is chosen by strides, and NumPy's are arbitrary on axes of length 1: so view a flat array.
    flat = torch.from_numpy(np.require(frames.ravel(), requirements="W"))
    channels_last = flat.view(frames.shape).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(channels_last, tuple(size), mode="bicubic", antialias=True)
    return resized.permute(0, 2, 3, 1).contiguous().numpy()


def _with_pillow(frames: np.ndarray, size: Size) -> np.ndarray:
    images = (Image.fromarray(frame).resize((size[1], size[0]), Image.Resampling.BICUBIC) for frame in frames)
    return np.stack([np.asarray(image) for image in images])
