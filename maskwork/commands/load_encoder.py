"""`load_encoder`: trained weights as a plain module, for code of your own."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Callable, Sequence, Union

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from maskwork.config.schema.training import BandSettings
from maskwork.core.models.spec import Architecture
from maskwork.core.models.vit import VisionTransformer
from maskwork.datasets.decode.images import as_picture
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.sources import discover
from maskwork.datasets.transforms.crops import evaluation_crop
from maskwork.errors import Problems, UserError
from maskwork.jobs.inference import input_of
from maskwork.jobs.models import build, encoder_of, open_model
from maskwork.jobs.pixels import for_inference
from maskwork.jobs.settings import load_settings

Input = Union[str, "os.PathLike[str]", Image.Image, np.ndarray, Tensor]


def _channels(values: tuple[float, ...], like: Tensor, axes_after: int) -> Tensor:
    return like.new_tensor(values).reshape(-1, *[1] * axes_after)


class Encoder(nn.Module):
    """Takes normalised floats `[B, C, (T,) H, W]` of any size that the patches divide, and gives `[B, width]`."""

    def __init__(self, vit: VisionTransformer, pool: str) -> None:
        super().__init__()
        self.vit, self.pool, self.width = vit, pool, vit.architecture.width

    def forward_features(self, x: Tensor) -> Tensor:
        """All the normed tokens, `[B, tokens, width]`, with the class token first if there is one."""
        known, axes = self.vit.architecture, x.ndim - 2
        patch = list(known.patch_shape)
        if not x.is_floating_point() or axes != len(patch) or any(n % p for n, p in zip(x.shape[2:], patch)):
            raise UserError(
                f"The encoder takes a batch of floats, in whole patches of {patch}; not {x.dtype} {list(x.shape)}."
            )
        return self.vit(255 * (x * _channels(known.std, x, axes) + _channels(known.mean, x, axes)))

    def forward(self, x: Tensor) -> Tensor:
        return self.vit.pool(self.forward_features(x), self.pool)


def _transform(known: Architecture, item: Input) -> Tensor:
    """The evaluation crop and normalisation, of a path, a Pillow image or an array. A video encoder's takes a path."""
    name = os.fspath(item) if isinstance(item, (str, os.PathLike)) else "the picture"
    if isinstance(item, (str, os.PathLike)):
        opened = discover.open_files([name], video=known.video).open(0)
    elif known.video:
        raise UserError("This encoder reads video. Give the path of a video, or of a folder of frames.")
    else:
        opened = as_picture(item, name)
    opened = through(known.profile, opened, name)
    x = torch.from_numpy(evaluation_crop(opened, *input_of(known)).astype(np.float32)).movedim(-1, 0) / 255
    return ((x - _channels(known.mean, x, x.ndim - 1)) / _channels(known.std, x, x.ndim - 1)).contiguous()


def load_encoder(
    model: str | Path,
    *,
    pool: str = "mean",
    bands: Sequence[int] | None = None,
    pixel_range: Sequence[float] | None = None,
) -> tuple[nn.Module, Callable[[Input], Tensor]]:
    """The encoder of any MODEL, on the CPU and in evaluation mode, and the transform that makes its input.

    The transform applies the model's pixel profile, unless `bands` or `pixel_range` replace those parts of it.
    """
    given = load_settings(BandSettings, {"bands": bands, "pixel_range": pixel_range}, problems := Problems())
    if given.pixel_range == "auto":
        problems.add("pixel_range cannot be auto here, where there is no data set to measure. Give (low, high).")
    problems.raise_any()
    vit = build(for_inference(encoder_of(open_model(model), pool), None, given)).encoder
    return Encoder(vit, pool).eval(), functools.partial(_transform, vit.architecture)
