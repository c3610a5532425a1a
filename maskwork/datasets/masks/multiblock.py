"""I-JEPA's masks: target rectangles to predict, from a context square that has the targets cut out."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from maskwork.datasets.arguments import Sides, interval, sides, whole
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.blocks import BlockShape, Layout, Regions, rectangles
from maskwork.datasets.masks.budgets import TokenRanks, batch_fields, choose_budget
from maskwork.errors import UserError


class MultiBlockMasker(Layout):
    """Masks for one `(H, W)` token grid. All samples of a step share the block sizes."""

    def __init__(
        self,
        grid: Sides,
        enc_mask_scale: Sequence[float],
        pred_mask_scale: Sequence[float],
        aspect_ratio: Sequence[float],
        nenc: int,
        npred: int,
        min_keep: int,
        allow_overlap: bool,
        context_budget: int | None,
        target_budget: int | None,
    ) -> None:
        self.grid = sides("grid", grid)
        self.context_shape = BlockShape(self.grid, interval("enc_mask_scale", enc_mask_scale, most=1))
        self.target_shape = BlockShape(
            self.grid, interval("pred_mask_scale", pred_mask_scale, most=1), interval("aspect_ratio", aspect_ratio)
        )
        self.nenc, self.npred = whole("nenc", nenc), whole("npred", npred)
        self.places_shape = (self.nenc + self.npred, 2)
        self.min_keep = whole("min_keep", min_keep, least=0)
        self.allow_overlap = allow_overlap
        self._check_sizes()
        trial = self.trial("Lower pred_mask_scale, npred or min_keep, or raise enc_mask_scale.")
        self.context_budget = choose_budget("context_budget", context_budget, trial.context)
        self.target_budget = choose_budget("target_budget", target_budget, trial.target)

    def __call__(self, step_draws: Draws, sample_draws: Draws, static: bool = True) -> dict[str, np.ndarray]:
        """The batch's mask fields. Without `static`, rows are cut to the batch's shortest instead of to the budgets."""
        regions, ranks = self.draw(step_draws, sample_draws), TokenRanks(sample_draws, math.prod(self.grid))
        budgets = (self.context_budget, self.target_budget) if static else (None, None)
        return batch_fields(0, *map(ranks.select, regions, budgets))

    def sizes(self, draws: Draws) -> np.ndarray:
        return np.hstack([self.context_shape.draw(draws.child("context")), self.target_shape.draw(draws)])

    def paint(self, sizes: np.ndarray, places: np.ndarray) -> Regions:
        context = rectangles(self.grid, sizes[:, :2], places[:, : self.nenc])
        target = rectangles(self.grid, sizes[:, 2:], places[:, self.nenc :])
        if not self.allow_overlap:
            context &= ~target.any(axis=1, keepdims=True)
        return Regions(context, target)

    def stacked(self, corner: np.ndarray) -> np.ndarray:
        return np.hstack([(1 - corner).repeat(self.nenc, axis=1), corner.repeat(self.npred, axis=1)])

    def _check_sizes(self) -> None:
        contexts, targets = self.context_shape.possible()[:, None], self.target_shape.possible()
        self._require("a target can have", targets.prod(axis=-1), "raise pred_mask_scale")
        self._require("a context can have", contexts.prod(axis=-1), "raise enc_mask_scale")
        if not self.allow_overlap:
            least_overlap = np.maximum(contexts + targets - self.grid, 0).prod(axis=-1)
            left = contexts.prod(axis=-1) - least_overlap
            self._require("the targets can leave a context", left, "lower pred_mask_scale")

    def _require(self, what: str, tokens: np.ndarray, cure: str) -> None:
        fewest = int(tokens.min())
        if fewest <= self.min_keep:
            lower = f"set min_keep to {fewest - 1} or less, " if fewest else ""
            raise UserError(
                f"On a grid of {self.grid[0]}x{self.grid[1]} patches {what} as few as {fewest} tokens, and min_keep "
                f"asks for more than {self.min_keep}. To fix it, {lower}{cure}, or use more patches."
            )
