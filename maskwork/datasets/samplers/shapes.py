"""The shapes that a run's steps choose from, under each `--sampler`."""

from __future__ import annotations

from maskwork.config.resolving.sizes import Sizes
from maskwork.config.schema.training import SamplerSettings
from maskwork.datasets.draws import Draws
from maskwork.datasets.samplers.multiscale import GrowingScales
from maskwork.datasets.samplers.views import draw_ratios, ratio_probabilities
from maskwork.geometry import Shape, Size

_MIN_RISING_PATCHES = 3  # on a side: a smaller grid leaves a mask nothing to keep


class ShapeMenu:
    """`tables` has one list of shapes, and another for each time that the range of `scales` grows."""

    scales: GrowingScales | None = None  # only where the batch changes with the size

    def __init__(self, settings: SamplerSettings, sizes: Sizes, batch: int) -> None:
        self.settings, self.batch, self._lengths = settings, batch, sizes.frames or [0]
        if settings.sampler == "multiscale":
            self.scales = GrowingScales(
                settings.min_crop_size,
                settings.max_crop_size,
                settings.ep_intervals if settings.scale_inc else [],
                settings.min_scale_inc_factor,
                settings.max_scale_inc_factor,
                base=sizes.input_size,
                batch_size=batch,
                max_n_scales=settings.max_n_scales,
                check_scale=settings.check_scale,
            )
            unit = settings.batch_multiple
            tables = [[(h, w, max(1, n // unit) * unit) for h, w, n in table] for table in self.scales.tables]
        else:
            tables = [[(*size, batch) for size in _resolutions(settings, sizes)]]
        self.tables = [[Shape(h, w, frames, n) for h, w, n in table for frames in self._lengths] for table in tables]
        self.shapes = sorted({shape for table in self.tables for shape in table})
        self.largest_batch = max(shape.batch for shape in self.shapes)

    def choose(self, seed: int, step: int, steps: int) -> Shape:
        """Where there are no `scales`, the shape of one of a run's steps."""
        settings, table, lengths = self.settings, self.tables[0], len(self._lengths)
        if len(table) == 1:
            return table[0]
        hold, holds = step // settings.shape_steps, -(-steps // settings.shape_steps)
        for_size, for_length = Draws(seed, "shape", hold).uniform(2)[0]
        size, sizes = 0, len(table) // lengths
        if settings.sampler == "rising":  # counted back from the end, so that even the shortest run ends at full size
            size = sizes - 1 - (holds - 1 - hold) * sizes // holds
        elif settings.sampler == "views":
            size = int(draw_ratios(ratio_probabilities(sizes, settings.ratio_weights), for_size))
        return table[size * lengths + int(for_length * lengths)]


def _resolutions(settings: SamplerSettings, sizes: Sizes) -> list[Size]:
    if settings.sampler == "views":
        return settings.resolutions
    patch, (height, width) = sizes.patch_size, sizes.input_size

    def scaled(side: int, scale: float) -> int:
        return min(side, max(_MIN_RISING_PATCHES, round(side * scale / patch)) * patch)

    scales = settings.rising_scales if settings.sampler == "rising" else []
    return [*((scaled(height, scale), scaled(width, scale)) for scale in scales), (height, width)]
