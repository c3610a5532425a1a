"""I-JEPA's and V-JEPA's masks as collate functions for a plain `DataLoader`."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from maskwork.datasets.arguments import Sides, sides, whole
from maskwork.datasets.draws import Draws
from maskwork.datasets.masks.multiblock import MultiBlockMasker
from maskwork.datasets.masks.multiblock3d import MultiBlock3DMasker
from maskwork.errors import UserError


class _MaskCollator:
    """Keys each batch's masks by the seed and the step, and never by the worker that happens to collate it."""

    def __init__(self, seed: int, start: int, static: bool) -> None:
        self.seed = whole("seed", seed, least=0)
        self.start = whole("start", start, least=0)  # the next batch's step; set it for each epoch, and to resume
        self.static = static

    def step(self) -> None:
        """Pass over one batch."""
        self.start += 1

    def _draws(self, batch: Sequence[Any]) -> tuple[Draws, Draws]:
        step = _field_of(batch[0], "step")
        if step is None:
            worker = get_worker_info()  # workers take turns, each with its own copy of this object
            step = self.start + (worker.id if worker else 0)
            self.start += worker.num_workers if worker else 1
        positions = [_field_of(sample, "position", row) for row, sample in enumerate(batch)]
        step_draws = Draws(self.seed, "masks", int(step))
        return step_draws, step_draws.child("samples", positions)

    def _result(self, batch: Sequence[Any], fields: Mapping[str, np.ndarray], configs: int) -> tuple[Any, ...]:
        """The collated batch, then for each kind of field a list of `[B, K]` tensors."""
        kinds = ["context", "target"] + (["context_valid", "target_valid"] if self.static else [])
        blocks = ([block for n in range(configs) for block in fields[f"{kind}_{n}"].swapaxes(0, 1)] for kind in kinds)
        return (default_collate(list(batch)), *([torch.from_numpy(one).contiguous() for one in own] for own in blocks))

    def _check_budgets(self, settings: Mapping[str, Any]) -> None:
        for name in ("context_budget", "target_budget"):
            if settings.get(name) is not None and not self.static:
                raise UserError(f"{name} applies only to the static form. Pass static=True, or leave it out.")


class MultiBlockMaskCollator(_MaskCollator):
    """Returns `(batch, contexts, targets)`: lists of `nenc` and of `npred` int64 tensors `[B, K]`.

    With `static`, K is the same for every batch, and two more lists mark the valid entries of contexts and targets.
    """

    def __init__(
        self,
        input_size: Sides = 224,
        patch_size: Sides = 16,
        enc_mask_scale: Sequence[float] = (0.85, 1.0),
        pred_mask_scale: Sequence[float] = (0.15, 0.2),
        aspect_ratio: Sequence[float] = (0.75, 1.5),
        nenc: int = 1,
        npred: int = 4,
        min_keep: int = 10,
        allow_overlap: bool = False,
        *,
        seed: int = 0,
        start: int = 0,
        static: bool = False,
        context_budget: int | None = None,
        target_budget: int | None = None,
    ) -> None:
        super().__init__(seed, start, static)
        budgets = {"context_budget": context_budget, "target_budget": target_budget}
        self._check_budgets(budgets)
        grid = _patch_grid("input_size", input_size, patch_size)
        self.masker = MultiBlockMasker(
            grid, enc_mask_scale, pred_mask_scale, aspect_ratio, nenc, npred, min_keep, allow_overlap, **budgets
        )

    def __call__(self, batch: Sequence[Any]) -> tuple[Any, ...]:
        return self._result(batch, self.masker(*self._draws(batch), static=self.static), configs=1)


class MultiBlock3DMaskCollator(_MaskCollator):
    """Groups samples `(clips, label, frame indices per clip)` by clip length, in the order of `dataset_fpcs`.

    Returns one `(batch, contexts, targets)` per length that occurs, with an int64 tensor `[B, K]` per mask config in
    each list. With `static`, K depends on the length alone, and two more lists mark the valid entries.
    """

    def __init__(
        self,
        cfgs_mask: Sequence[Mapping[str, Any]],
        dataset_fpcs: int | Sequence[int],
        crop_size: Sides = 224,
        patch_size: Sides = 16,
        tubelet_size: int = 2,
        *,
        seed: int = 0,
        start: int = 0,
        static: bool = False,
    ) -> None:
        super().__init__(seed, start, static)
        grid = _patch_grid("crop_size", crop_size, patch_size)
        whole("tubelet_size", tubelet_size)
        self.maskers: dict[int, MultiBlock3DMasker] = {}
        for frames in np.atleast_1d(dataset_fpcs).tolist():
            if whole("dataset_fpcs", frames) % tubelet_size:
                raise UserError(f"dataset_fpcs must be multiples of tubelet_size ({tubelet_size}); {frames} is not.")
            self.maskers[frames] = MultiBlock3DMasker((frames // tubelet_size, *grid), cfgs_mask)
        if not self.maskers:
            raise UserError("dataset_fpcs is empty. List the frame counts that clips may have.")
        for settings in cfgs_mask:
            self._check_budgets(settings)

    def __call__(self, batch: Sequence[Any]) -> list[tuple[Any, ...]]:
        lengths = np.array([len(sample[2][-1]) for sample in batch])
        unlisted = sorted(set(lengths.tolist()) - set(self.maskers))
        if unlisted:
            raise UserError(f"A clip has {unlisted[0]} frames. Add that to dataset_fpcs, now {list(self.maskers)}.")
        step_draws, sample_draws = self._draws(batch)
        groups = []
        for frames, masker in self.maskers.items():
            rows = np.flatnonzero(lengths == frames)
            if len(rows):
                fields = masker(step_draws.child(frames), sample_draws.rows(rows), static=self.static)
                groups.append(self._result([batch[row] for row in rows.tolist()], fields, len(masker.tubes)))
        return groups


def _field_of(sample: Any, name: str, default: int | None = None) -> Any:
    """A dictionary's entry or a named tuple's field."""
    return sample.get(name, default) if isinstance(sample, dict) else getattr(sample, name, default)


def _patch_grid(name: str, size: Sides, patch_size: Sides) -> tuple[int, ...]:
    pairs = list(zip(sides(name, size), sides("patch_size", patch_size)))
    if any(pixels % patch for pixels, patch in pairs):
        raise UserError(f"{name} ({size}) must be a multiple of patch_size ({patch_size}).")
    return tuple(pixels // patch for pixels, patch in pairs)
