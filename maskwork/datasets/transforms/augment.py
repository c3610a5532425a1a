"""Fine-tuning's changes to each sample's pixels: RandAugment, colour jitter and erasing."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import random
import statistics
from typing import Any, Callable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageEnhance

from maskwork.config.schema.tasks import AugmentSettings
from maskwork.datasets.draws import Draws
from maskwork.datasets.transforms.warps import array_operation, fast_operations
from maskwork.errors import UserError
from maskwork.pixels import Profile

log = logging.getLogger(__name__)

_RGB = Profile()
_ERASED_AREA = (0.02, 1 / 3)
_ERASED_ASPECT = 0.3


@contextlib.contextmanager
def _borrowed_generators() -> Iterator[None]:
    """timm draws from Python's and NumPy's global generators, so they are seeded for it and then put back."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _without_colours(settings: AugmentSettings) -> AugmentSettings:
    is_rand = (settings.aa or "").startswith("rand")
    left_out = ["color_jitter"] if settings.color_jitter else []
    if settings.aa:
        left_out.append("RandAugment's changes of colour and tone" if is_rand else f"aa {settings.aa}")
    if left_out:
        log.info("Left out, since the pixels are not 8-bit colour or grey: %s.", " and ".join(left_out))
    return settings.model_copy(update={"color_jitter": None, "aa": settings.aa if is_rand else None})


@functools.lru_cache(maxsize=None)
def _policy(name: str, side: int, fill: tuple[int, ...], colours: bool = True) -> Callable[[Any], Any]:
    """It works on Pillow images or, without `colours`, on arrays."""
    from timm.data import auto_augment

    options = {"translate_const": int(side * 0.45), "img_mean": fill, "interpolation": Image.Resampling.BICUBIC}
    try:
        if name.startswith("rand"):
            policy, faster = auto_augment.rand_augment_transform(name, options), fast_operations()
            for operation in policy.ops:
                usual = faster.get(operation.name, operation.aug_fn)
                operation.aug_fn = usual if colours else array_operation(operation.name, fill)
            return policy
        if name.startswith("augmix"):
            return auto_augment.augment_and_mix_transform(name, {**options, "translate_pct": 0.3})
        return auto_augment.auto_augment_transform(name, options)
    except (AssertionError, ValueError):
        raise UserError(f"aa cannot be {name!r}: give a policy such as rand-m9-mstd0.5-inc1, or none.") from None


def check_policy(name: str | None) -> None:
    if name:
        _policy(name, 224, (0, 0, 0))


class Augment:
    """The frames of a clip all get the same changes. Only 8-bit colour and grey have their colours changed."""

    def __init__(
        self, settings: AugmentSettings, mean: Sequence[float], std: Sequence[float], profile: Profile = _RGB
    ) -> None:
        self._colours = profile.is_photographic
        self.settings = settings if self._colours else _without_colours(settings)
        normal = [statistics.NormalDist().inv_cdf((n + 0.5) / 256) for n in range(256)]
        levels = 255 * (np.array(mean)[:, None] + np.outer(std, normal))
        self._noise_levels = levels.round().clip(0, 255).astype(np.uint8)
        self._fill = tuple(min(max(round(255 * value), 0), 255) for value in mean)

    def __call__(self, samples: Sequence[np.ndarray], draws: Draws) -> list[np.ndarray]:
        """`[(T,) H, W, C]` arrays, with a row of `draws` for each."""
        with _borrowed_generators():
            return [self._change(pixels, draws.generator(row)) for row, pixels in enumerate(samples)]

    def _change(self, pixels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        settings = self.settings
        if settings.aa or settings.color_jitter:
            seed = int(generator.integers(2**63))
            frames = [self._distort(frame, seed) for frame in pixels.reshape(-1, *pixels.shape[-3:])]
            pixels = np.stack(frames) if pixels.ndim == 4 else frames[0]
        if generator.random() < settings.reprob:
            pixels = pixels.copy()
            for _ in range(settings.recount):
                self._erase(pixels, generator)
        return pixels

    def _distort(self, frame: np.ndarray, seed: int) -> np.ndarray:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if not self._colours:
            return _policy(self.settings.aa, min(frame.shape[:2]), self._fill, False)(frame)
        copies, jitter = 3 // frame.shape[2], self.settings.color_jitter
        image = Image.fromarray(frame.repeat(copies, 2) if copies > 1 else frame)
        if self.settings.aa:
            image = _policy(self.settings.aa, min(image.size), self._fill * copies)(image)
        if jitter:
            for enhancer in random.sample([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color], 3):
                image = enhancer(image).enhance(random.uniform(1 - jitter, 1 + jitter))
        return np.asarray(image)[:, :, : frame.shape[2]]

    def _erase(self, pixels: np.ndarray, generator: np.random.Generator) -> None:
        height, width = pixels.shape[-3:-1]
        for _ in range(10):
            area = generator.uniform(*_ERASED_AREA) * height * width / self.settings.recount
            aspect = _ERASED_ASPECT ** generator.uniform(-1, 1)
            h, w = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if h < height and w < width:
                top, left = generator.integers(height - h + 1), generator.integers(width - w + 1)
                region = pixels[..., top : top + h, left : left + w, :]
                region[...] = self._filling(region.shape, generator)
                return

    def _filling(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """Standard normal values in the encoder's units, as bytes: one for each pixel, one for all, or just zero."""
        if self.settings.remode == "const":
            return np.array(self._fill, np.uint8)
        quantiles = generator.integers(
            256, size=shape if self.settings.remode == "pixel" else shape[-1], dtype=np.uint8
        )
        return np.stack([levels.take(quantiles[..., c]) for c, levels in enumerate(self._noise_levels)], axis=-1)
