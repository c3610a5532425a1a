"""MAE's data sets for a training loop of your own, with the parameters and items of Graphcore's."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from maskwork.datasets.arguments import Sides, sides, whole
from maskwork.datasets.decode.arrays import ArrayPicture
from maskwork.datasets.decode.images import load_image
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.mae import RandomMasker
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import GeneratedImages, class_names
from maskwork.datasets.sources.splitting.select_splits import open_class_folders
from maskwork.datasets.transforms.views import CROP_DRAWS, TrainingViews
from maskwork.errors import UserError
from maskwork.geometry import Shape, token_grid

Transform = Callable[[Any], Any]
_FIELDS = ("ids_shuffle", "ids_restore", "keep_mat", "restore_mat", "mask")


class _MaskedImages(Dataset):
    """An item's draws depend on the seed, its index and how often it has been read, which is usually the epoch.

    The counts are in shared memory, so every access gets a new mask, and the same one with any number of workers.
    """

    _target_transform: Transform | None = None

    def __init__(
        self,
        source: Source,
        input_size: Sides,
        patch_size: int,
        mask_ratio: float,
        use_half: bool,
        pretrain: bool,
        seed: int,
    ) -> None:
        self._source, self._pretrain, self._seed = source, pretrain, whole("seed", seed, least=0)
        height, width = sides("input_size", input_size)
        self._shape = Shape(height, width, 0, 1)
        if pretrain:
            if height % whole("patch_size", patch_size) or width % patch_size:
                raise UserError(f"input_size {height}x{width} is not a multiple of patch_size {patch_size}.")
            grid = token_grid((height, width), patch_size)
            self._masker = RandomMasker(grid, mask_ratio, np.float16 if use_half else np.float32)
        self._reads = torch.zeros(len(source), dtype=torch.int32).share_memory_()
        self.classes = source.targets.names

    def __len__(self) -> int:
        return len(self._source)

    def set_epoch(self, epoch: int) -> None:
        """Go to that epoch's draws, as when resuming. It reaches persistent workers too."""
        self._reads.fill_(epoch)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        index = range(len(self))[operator.index(index)]
        draws = Draws(self._seed, "item", int(self._reads[index]), index)
        self._reads[index] += 1
        image = self._image(index, draws)
        if not self._pretrain:
            label = int(self._source.targets.batch(np.array([index]))["label"][0])
            return image, self._target_transform(label) if self._target_transform else label
        if isinstance(image, torch.Tensor) and tuple(image.shape[-2:]) != self._shape[:2]:
            made = "x".join(map(str, image.shape[-2:]))
            raise UserError(f"The transform gives {made} images, but the masks are for input_size {self._shape}.")
        masks = self._masker(draws, draws.child("mask"))
        return (image, *(torch.from_numpy(masks[name][0]) for name in _FIELDS))

    def _image(self, index: int, draws: Draws) -> Any:
        return self._crop(self._source.open(index), draws)

    def _crop(self, picture: Any, draws: Draws) -> torch.Tensor:
        view = TrainingViews().choose(picture, self._shape, draws.child("crop").uniform(CROP_DRAWS)[0].tolist())
        return torch.from_numpy(view.of(picture)).permute(2, 0, 1)


class MaskedImageFolder(_MaskedImages):
    """A folder of images. An item is `(image, ids_shuffle, ids_restore, keep_mat, restore_mat, mask)`.

    Without `transform`, the image is a random crop by the fast decoding path: uint8 `[3, *input_size]`. With
    `pretrain=False` an item is `(image, label)`.
    """

    def __init__(
        self,
        root: str | Path,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: Callable[[str], Image.Image] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        use_half: bool = True,
        *,
        input_size: Sides = 224,
        patch_size: int = 16,
        mask_ratio: float = 0.75,
        pretrain: bool = True,
        seed: int = 0,
        cache_dir: str | Path | None = None,
    ) -> None:
        if target_transform and pretrain:
            raise UserError("target_transform needs items that have a label. Pass pretrain=False, or leave it out.")
        source = open_class_folders(root, is_valid_file=is_valid_file, cache_dir=cache_dir)
        if not pretrain and not source.targets.names:
            raise UserError(f"pretrain=False needs labels, and {root} has no class folders.")
        super().__init__(source, input_size, patch_size, mask_ratio, use_half, pretrain, seed)
        self._transform, self._target_transform, self._loader = transform, target_transform, loader

    def _image(self, index: int, draws: Draws) -> Any:
        if not (self._transform or self._loader):
            return super()._image(index, draws)
        image = (self._loader or load_image)(self._source.name(index))
        return self._transform(image) if self._transform else self._crop(ArrayPicture(np.array(image)), draws)


class GeneratedData(_MaskedImages):
    """Images that need no files: the six-field item with `pretrain`, and `(image, label)` without.

    `image_transform` gets a Pillow image of `input_size`.
    """

    def __init__(
        self,
        input_size: Sides = 224,
        use_half: bool = True,
        image_transform: Transform | None = None,
        pretrain: bool = False,
        *,
        length: int = 1_000_000,
        num_classes: int = 8,
        patch_size: int = 16,
        mask_ratio: float = 0.75,
        seed: int = 0,
    ) -> None:
        source = GeneratedImages(whole("length", length), class_names(whole("num_classes", num_classes)), "train", seed)
        super().__init__(source, input_size, patch_size, mask_ratio, use_half, pretrain, seed)
        self._transform = image_transform

    def _image(self, index: int, draws: Draws) -> Any:
        image = super()._image(index, draws)
        return self._transform(Image.fromarray(image.permute(1, 2, 0).numpy())) if self._transform else image
