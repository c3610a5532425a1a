"""`load_encoder`: trained weights as a plain module, for code of your own."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, Callable, Sequence, Union

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from maskwork.config.schema.training import BandSettings
from maskwork.core.models.spec import Architecture
from maskwork.core.models.vit import VisionTransformer, grid_of
from maskwork.datasets.decode.images import as_picture
from maskwork.datasets.decode.profiles import through
from maskwork.datasets.decode.video.files import FrameFiles
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.errors import Problems, UserError
from maskwork.jobs.models import build, encoder_of, open_model, views_of
from maskwork.jobs.prepare.pixels import for_inference
from maskwork.jobs.prepare.settings import load_settings

Input = Union[str, "os.PathLike[str]", Image.Image, np.ndarray, Tensor]


def _channels(values: tuple[float, ...], like: Tensor, axes_after: int) -> Tensor:
    return like.new_tensor(values).reshape(-1, *[1] * axes_after)


class Encoder(nn.Module):
    """Takes normalised floats `[B, C, (T,) H, W]` of any size that the patches divide, and gives `[B, width]`."""

    def __init__(self, vit: VisionTransformer, pool: str) -> None:
        super().__init__()
        self.vit, self.pool, self.width = vit, pool, vit.architecture.width

    def forward_features(self, x: Tensor) -> Tensor:
        """All the normed tokens, `[B, tokens, width]`, with any class token and registers first."""
        return self.vit(self._pixels(x))

    def feature_maps(self, x: Tensor, blocks: Sequence[int] | None = None, norm: bool = True) -> list[Tensor]:
        """The patch tokens after each of `blocks`, as `[B, width, (T,) rows, columns]`, for a segmentation head.

        Blocks count from 0, or back from -1. By default they are four, evenly spread and ending with the last.
        With `norm`, each passes through the encoder's last norm.
        """
        depth, pixels = len(self.vit.blocks), self._pixels(x)
        blocks = sorted({-(-depth * quarter // 4) - 1 for quarter in range(1, 5)}) if blocks is None else blocks
        if not blocks or not all(-depth <= block < depth for block in blocks):
            raise UserError(f"blocks cannot be {list(blocks)}: the encoder has the blocks 0 to {depth - 1}.")
        wanted, grid = [block % depth for block in blocks], grid_of(pixels, self.vit.architecture)
        outputs = zip(range(max(wanted) + 1), self.vit.block_outputs(pixels))
        tokens = {block: output[:, self.vit.prefix :] for block, output in outputs if block in wanted}
        return [(self.vit.norm(tokens[b]) if norm else tokens[b]).mT.unflatten(2, grid).contiguous() for b in wanted]

    def _pixels(self, x: Tensor) -> Tensor:
        known, axes = self.vit.architecture, x.ndim - 2
        patch = list(known.patch_shape)
        if not x.is_floating_point() or axes != len(patch) or any(n % p for n, p in zip(x.shape[2:], patch)):
            raise UserError(
                f"The encoder takes a batch of floats, in whole patches of {patch}; not {x.dtype} {list(x.shape)}."
            )
        return 255 * (x * _channels(known.std, x, axes) + _channels(known.mean, x, axes))

    def forward(self, x: Tensor) -> Tensor:
        return self.vit.pool(self.forward_features(x), self.pool)


def _transform(known: Architecture, item: Any) -> Tensor:
    """The evaluation crop and normalisation, of a path, a Pillow image or an array; for video, of its frames."""
    name = os.fspath(item) if isinstance(item, (str, os.PathLike)) else "the image"
    if isinstance(item, (str, os.PathLike)):
        opened = open_files([name], video=known.video).open(0)
    elif known.video:
        if not isinstance(item, (list, tuple)) and getattr(item, "ndim", 0) != 4:
            raise UserError("This encoder reads video. Give a video's path, a folder of frames, or an array of frames.")
        frames = {f"frame {number}": frame for number, frame in enumerate(item)}
        opened = FrameFiles(list(frames), lambda name: as_picture(frames[name], name))
    else:
        opened = as_picture(item, name)
    opened = through(known.profile, opened, name)
    if len(views_of(known).grid((opened.height, opened.width))) > 1:
        raise UserError(
            f"This encoder works on tiles of {known.tile} px, and {name} is larger. Cut it into such tiles, or use "
            "`embed`, which takes the mean over them."
        )
    x = torch.from_numpy(views_of(known).choose(opened).of(opened).astype(np.float32)).movedim(-1, 0) / 255
    return ((x - _channels(known.mean, x, x.ndim - 1)) / _channels(known.std, x, x.ndim - 1)).contiguous()


def load_encoder(
    model: str | Path,
    *,
    pool: str = "mean",
    bands: Sequence[int] | None = None,
    pixel_range: Sequence[float] | None = None,
    eval_view: str | None = None,
) -> tuple[nn.Module, Callable[[Input], Tensor]]:
    """The encoder of any MODEL, on the CPU and in evaluation mode, and the transform that makes its input.

    The transform applies the model's pixel profile and view, unless the arguments replace those parts of them.
    """
    given = load_settings(
        BandSettings, {"bands": bands, "pixel_range": pixel_range, "eval_view": eval_view}, problems := Problems()
    )
    if given.pixel_range == "auto":
        problems.add("pixel_range cannot be auto here, where there is no data set to measure. Give (low, high).")
    problems.raise_any()
    vit = build(for_inference(encoder_of(open_model(model), pool), None, given)).encoder
    return Encoder(vit, pool).eval(), functools.partial(_transform, vit.architecture)
