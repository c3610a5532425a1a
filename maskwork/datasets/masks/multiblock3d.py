"""V-JEPA's masks: the target is a union of boxes in space and time, and the context is the rest."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np
import pydantic

from maskwork.config.schema.values import MaskConfig
from maskwork.datasets.arguments import Sides, sides
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.blocks import BlockShape, Layout, Regions, between, rectangles, spans
from maskwork.datasets.masks.budgets import Selection, TokenRanks, batch_fields, choose_budget
from maskwork.errors import UserError


class MultiBlock3DMasker:
    """Masks for one `(T, H, W)` token grid: a context and a target per config."""

    def __init__(self, grid: Sides, cfgs_mask: Sequence[Mapping[str, Any]]) -> None:
        if not isinstance(cfgs_mask, (list, tuple)) or not cfgs_mask:
            raise UserError(f"cfgs_mask must be a list of one or more mask configs, not {cfgs_mask!r}.")
        self.grid = sides("grid", grid, axes=3)
        self.tubes = []
        for number, settings in enumerate(cfgs_mask):
            try:
                self.tubes.append(Tubes(self.grid, _parse(settings)))
            except UserError as error:
                raise UserError(f"cfgs_mask[{number}]: {error}") from None

    def __call__(self, step_draws: Draws, sample_draws: Draws, static: bool = True) -> dict[str, np.ndarray]:
        """The batch's mask fields. Without `static`, rows are cut to the batch's shortest instead of to the budgets."""
        fields = {}
        for number, tubes in enumerate(self.tubes):
            fields.update(batch_fields(number, *tubes(step_draws.child(number), sample_draws.child(number), static)))
        return fields


def _parse(settings: Mapping[str, Any]) -> MaskConfig:
    try:
        return MaskConfig.model_validate(dict(settings) if isinstance(settings, Mapping) else settings)
    except pydantic.ValidationError as failure:
        error, keys = failure.errors()[0], ", ".join(MaskConfig.model_fields)
        if error["type"] == "extra_forbidden":
            raise UserError(f"Unknown key {error['loc'][0]!r}. The keys are {keys}.") from None
        what = error["loc"][0] if error["loc"] else "A mask config"
        raise UserError(f"{what} cannot be {error['input']!r}. {error['msg']}.") from None


def _refuse_beside(config: MaskConfig, option: str, *others: str) -> None:
    for other in others:
        if getattr(config, option) and getattr(config, other) != MaskConfig.model_fields[other].default:
            raise UserError(f"{option} puts every token in one mask or the other, against {other}. Remove one.")


class Tubes(Layout):
    """The masks of one config. Until the final swap, the target is what the boxes cover."""

    min_keep = 0

    def __init__(self, grid: tuple[int, ...], config: MaskConfig) -> None:
        self.grid, self.config, self.tokens = grid, config, math.prod(grid)
        # The settings that limit the tokens outside the boxes, and those inside.
        budgets = ("target_budget", "context_budget") if config.inv_block else ("context_budget", "target_budget")
        _refuse_beside(config, "full_complement", budgets[1])
        _refuse_beside(config, "pred_full_complement", "full_complement", "max_keep", "max_temporal_keep", *budgets)
        self.shape = BlockShape(grid[1:], config.spatial_scale, config.aspect_ratio)
        self.places_shape = (config.num_blocks, 3)
        self.context_slices = int(self._slices(config.max_temporal_keep))
        if self._slices(config.temporal_scale[1]) == grid[0] and (self.shape.possible() == grid[1:]).all(axis=1).any():
            raise UserError(
                f"One block can fill the whole grid of {'x'.join(map(str, grid))} tokens and leave no context. "
                "Lower spatial_scale or temporal_scale, or use more patches."
            )
        trial = self.trial("Lower spatial_scale, temporal_scale or num_blocks, or use more patches.")
        self.budgets = [choose_budget(name, getattr(config, name), region) for name, region in zip(budgets, trial)]
        # A complement must have room for every token, and a target that was cut would leak into its complement.
        if config.full_complement:
            self.budgets[1] = self.tokens - 1
        if config.pred_full_complement:
            self.budgets = [self.tokens - 1] * 2

    def __call__(self, step_draws: Draws, sample_draws: Draws, static: bool) -> tuple[Selection, Selection]:
        regions, ranks = self.draw(step_draws, sample_draws), TokenRanks(sample_draws, self.tokens)
        context_budget, target_budget = self.budgets if static else (None, None)
        context = ranks.select(regions.context, context_budget, self.config.max_keep)
        hidden = context.complement(self.tokens) if self.config.full_complement else regions.target
        target = ranks.select(hidden, target_budget)
        if self.config.pred_full_complement:
            context = ranks.select(target.complement(self.tokens), context_budget)
        return (target, context) if self.config.inv_block else (context, target)

    def sizes(self, draws: Draws) -> np.ndarray:
        slices = self._slices(between(self.config.temporal_scale, draws.child("time")))
        return np.column_stack([slices, self.shape.draw(draws)])

    def paint(self, sizes: np.ndarray, places: np.ndarray) -> Regions:
        when = spans(self.grid[0], sizes[:, 0], places[..., 0])
        where = rectangles(self.grid[1:], sizes[:, 1:], places[..., 1:])
        covered = np.zeros((len(places), self.grid[0], where.shape[-1]), bool)
        if when.all():  # tubes through the whole clip, which is usual: one pattern serves every slice
            covered |= where.any(axis=1, keepdims=True)
        else:
            for block in range(self.config.num_blocks):
                covered |= when[:, block, :, None] & where[:, block, None, :]
        covered[:, self.context_slices :] = True
        target = covered.reshape(len(places), 1, self.tokens)
        return Regions(~target, target)

    def stacked(self, corner: np.ndarray) -> np.ndarray:
        places = corner.repeat(self.config.num_blocks, axis=1)
        places[..., 0] = 1  # as late as they go, since the context may be confined to the first slices
        return places

    def _slices(self, share: float | np.ndarray) -> np.ndarray:
        return np.maximum(1, np.floor(self.grid[0] * share)).astype(np.int64)
