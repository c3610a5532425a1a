"""What the recipe for adapting an encoder leaves to the weights, the data and the hardware."""

from __future__ import annotations

import math
from typing import Any

from maskwork.config.schema.tasks import Config
from maskwork.core.models.spec import Architecture
from maskwork.geometry import Size
from maskwork.jobs.methods import Contrast

RECIPE = "contrast_continue"
_PATCHES, _PATCHES_ON_ACCELERATORS = 36, 64
_LARGER_BATCH, _MORE_STEPS = 8, 4  # on an accelerator, as multiples of the recipe's
_MOST_EPOCHS = 30


def input_size_for(encoder: Architecture, device: str, square: bool = False) -> Size:
    """The shape of the encoder's input with few patches, since a step's time follows them. A small input stays."""
    grid, patches = encoder.grid, _PATCHES if device == "cpu" else _PATCHES_ON_ACCELERATORS
    if math.prod(grid) <= _PATCHES_ON_ACCELERATORS:
        patches = math.prod(grid)
    stretch = 1 if square else math.sqrt(grid[1] / grid[0])
    rows, columns = (max(2, round(math.sqrt(patches) * factor)) for factor in (1 / stretch, stretch))
    return rows * encoder.patch_size, columns * encoder.patch_size


def length_for(recipe: Config, device: str, samples: int | None, parts: int = 1) -> dict[str, Any]:
    """The batch and the steps, for so many `samples` if that is known. The batch splits into so many `parts`."""
    assert recipe.global_batch_size and recipe.max_steps
    batch, steps, sets = recipe.global_batch_size, recipe.max_steps, recipe.part(Contrast).set_size
    if device != "cpu":
        batch, steps = batch * _LARGER_BATCH, steps * _MORE_STEPS
    unit, most = sets * parts, samples or math.inf
    batch = int(min(max(unit, min(batch, most) // unit * unit), most))
    steps = math.ceil(min(steps, _MOST_EPOCHS * most / batch) / recipe.device_iterations)
    micro = {"batch_size": min(sets, batch)} if device.startswith("ipu") else {}
    return {"global_batch_size": batch, "max_steps": steps * recipe.device_iterations, **micro}
