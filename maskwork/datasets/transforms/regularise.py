"""Mixup, cutmix and drop path. The host makes them as batch fields, and the device applies them."""

from __future__ import annotations

import math

import numpy as np

from maskwork.config.schema.tasks import AugmentSettings
from maskwork.datasets.draws import Draws
from maskwork.geometry import Shape


def mix_fields(settings: AugmentSettings, shape: Shape, step: Draws, offsets: np.ndarray) -> dict[str, np.ndarray]:
    """For the samples at `offsets` in the step's global batch.

    `mix_weight` is a sample's own share of its label. `mix_box` (top, left, bottom, right) shows its partner's
    pixels, and `mix_blend` is its own share of the pixels outside that box.
    """
    keys = {"batch": offsets * 0, "pair": offsets // 2, "elem": offsets}[settings.mixup_mode]
    distinct, which = np.unique(keys, return_inverse=True)
    draws = step.child("mix", distinct)
    rows = np.array([_draw_mix(settings, shape, draws.generator(row)) for row in range(len(distinct))])[which]
    blend, box = rows[:, 0], rows[:, 1:]
    outside = 1 - (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) / (shape.height * shape.width)
    return {
        "mix_weight": (blend * outside).astype(np.float32),
        "mix_blend": blend.astype(np.float32),
        "mix_box": box.astype(np.int32),
    }


def _draw_mix(settings: AugmentSettings, shape: Shape, generator: np.random.Generator) -> tuple[float, ...]:
    """The blend, then the box."""
    if generator.random() >= settings.mixup_prob:
        return 1, 0, 0, 0, 0
    can_cut = settings.cutmix or settings.cutmix_minmax
    if settings.mixup and not (can_cut and generator.random() < settings.mixup_switch_prob):
        return generator.beta(settings.mixup, settings.mixup), 0, 0, 0, 0
    picture = np.array([shape.height, shape.width])
    if settings.cutmix_minmax:
        sides = (picture * generator.uniform(*settings.cutmix_minmax, size=2)).astype(int)
        corner = generator.integers(picture - sides + 1)
        return 1, *corner, *(corner + sides)
    half = (picture * math.sqrt(1 - generator.beta(settings.cutmix, settings.cutmix))).astype(int) // 2
    centre = generator.integers(picture)
    return 1, *np.maximum(centre - half, 0), *np.minimum(centre + half, picture)


def drop_path_field(rate: float, depth: int, samples: Draws) -> np.ndarray:
    """`[B, depth, 2]`: the factor on each branch. The chance of a drop rises linearly to `rate` in the last block."""
    keep = 1 - np.linspace(0, rate, depth)[:, None]
    return ((samples.child("drop_path").uniform(depth, 2) < keep) / keep).astype(np.float32)
