"""Antialiased bicubic resizing, which never leaves uint8, and mirroring."""

from __future__ import annotations

from typing import Callable

import numpy as np
import torch
from PIL import Image

from maskwork.datasets.decode import native
from maskwork.geometry import Size

_TORCH_HAS_KERNEL = torch.__version__ >= "2.1"  # torch's version string compares as a version


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """uint8 `[..., H, W, 3]` to a new array `[..., *size, 3]`."""
    if pixels.shape[-3:-1] == tuple(size):
        return pixels.copy()
    if native.resize:
        return _with_kernel(native.resize, pixels, size)
    frames = np.ascontiguousarray(pixels).reshape(-1, *pixels.shape[-3:])  # both resizers are slow on strided views
    resized = _with_torch(frames, size) if _TORCH_HAS_KERNEL else _with_pillow(frames, size)
    return resized.reshape(*pixels.shape[:-3], *size, 3)


def mirror(pixels: np.ndarray) -> np.ndarray:
    """Left to right. torch has a vectorised kernel for it, while NumPy moves a byte at a time."""
    if pixels.dtype != np.uint8 or pixels.shape[-1] != 3:
        return torch.from_numpy(pixels).flip(-2).numpy()
    if native.mirror:
        return _with_kernel(native.mirror, pixels, pixels.shape[-3:-1])
    rows = np.ascontiguousarray(pixels).reshape(1, -1, *pixels.shape[-2:])
    return _channels_last(rows).flip(3).numpy().transpose(0, 2, 3, 1).reshape(pixels.shape)


def _with_kernel(kernel: Callable[[np.ndarray, np.ndarray], None], pixels: np.ndarray, size: Size) -> np.ndarray:
    result = np.empty((*pixels.shape[:-3], *size, 3), np.uint8)
    if pixels.strides[-2:] != (3, 1):
        pixels = np.ascontiguousarray(pixels)
    if pixels.ndim == 3:
        kernel(pixels, result)
    else:
        for frame in np.ndindex(pixels.shape[:-3]):
            kernel(pixels[frame], result[frame])
    return result


def _channels_last(frames: np.ndarray) -> torch.Tensor:
    """Contiguous `[N, H, W, 3]` as torch's fast kernels want it. They go by strides, even on axes of length 1."""
    count, height, width, _ = frames.shape
    memory = frames if frames.flags.writeable else frames.copy()
    strides = (3 * height * width, 1, 3 * width, 3)
    return torch.from_numpy(np.ndarray((count, 3, height, width), np.uint8, memory, strides=strides))


def _with_torch(frames: np.ndarray, size: Size) -> np.ndarray:
    resized = torch.nn.functional.interpolate(_channels_last(frames), tuple(size), mode="bicubic", antialias=True)
    return np.ascontiguousarray(resized.numpy().transpose(0, 2, 3, 1))


def _with_pillow(frames: np.ndarray, size: Size) -> np.ndarray:
    images = (Image.fromarray(frame).resize((size[1], size[0]), Image.Resampling.BICUBIC) for frame in frames)
    return np.stack([np.asarray(image) for image in images])
