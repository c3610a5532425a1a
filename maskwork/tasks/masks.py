"""`--target mask`: each pixel has a class."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from maskwork.config.schema.values import Settings
from maskwork.core.methods.segmenter import Segmenter
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.targets.masks.codes import name_of, stored_values
from maskwork.datasets.targets.masks.targets import Masks
from maskwork.errors import UserError
from maskwork.geometry import Shape
from maskwork.tasks.base import WHOLE_AND_UNMIXED, Result, Task
from maskwork.tasks.display import Metric, Table, breakdown, percent
from maskwork.tasks.mask_scores import MEAN_DICE, MEAN_IOU, PIXEL_ACCURACY, MaskScores
from maskwork.tasks.outputs import AREAS

_CLASS_METRICS = (Metric("share", "pixels"), Metric("iou", "IoU"), Metric("dice", "Dice"))
_MOVE_PIXELS = ("aa", "mixup", "cutmix", "cutmix_minmax")


def mask_values(spec: ModelSpec) -> np.ndarray:
    """What a mask file holds for each of a model's classes, as `stored_values` gives it."""
    return stored_values(spec.target_facts.get("values", spec.outputs))


class MaskTask(Task[Masks]):
    name = "mask"
    noun = "segmenter"
    targets = Masks
    method = Segmenter
    scorer = MaskScores
    metrics = (MEAN_IOU, MEAN_DICE, PIXEL_ACCURACY)
    compared_by = (MEAN_IOU.key, MEAN_DICE.key)
    loss_title = "cross-entropy and Dice"
    summarised = ("per_class", "baseline")
    takes_video = False
    raw_output = "logits"
    defaults = dict(WHOLE_AND_UNMIXED, crop_scale=(0.5, 1), crop_ratio=(3 / 4, 4 / 3))  # noqa: RUF012
    unused_settings = (
        "smoothing",
        "temperature",
        "uncertain",
        "generated_classes",
        "pool",
        "label_column",
        "mask_files",
    )

    def check_settings(self, settings: Settings) -> None:
        if given := [name for name in _MOVE_PIXELS if getattr(settings, name, None)]:
            raise UserError(f"A mask cannot follow its image through {' or '.join(given)}. Leave that out.")
        if getattr(settings, "eval_view", None) == "centre":
            raise UserError("A mask covers the whole image. Leave out --eval_view centre.")
        if getattr(settings, "frames", None):
            raise UserError("--target mask takes images, and not video. Save the frames that have masks as images.")

    def facts(self, train: Masks) -> dict[str, Any]:
        facts = {} if (values := train.values()) == train.names else {"values": values}
        if train.palette and train.palette.keys() >= set(train.names):
            facts["palette"] = [name_of(train.palette[name]) for name in train.names]
        return facts

    def example_fields(self, spec: ModelSpec, shape: Shape) -> dict[str, np.ndarray]:
        return {"label": np.zeros((1, *shape.axes), np.uint8)}

    def headline(self, result: Result) -> str:
        """The background's high IoU lifts the mean, so that alone would hide a class that is hardly found."""
        classes = result.get("per_class", {})
        each = ", ".join(f"{name!r} {percent(own['iou'])}" for name, own in classes.items() if own["iou"] is not None)
        lines = [super().headline(result), f"IoU of each class: {each}."]
        if plain := result.get("baseline"):
            scores = " and ".join(f"a {one.title} of {one.show(plain[one.key])}" for one in (MEAN_IOU, PIXEL_ACCURACY))
            lines.append(f"Predicting only {plain['class']!r} has {scores}.")
        return "\n".join(lines)

    def tables(self, result: Result) -> list[Table]:
        return [breakdown("Classes", ["class", "images"], result["per_class"], _CLASS_METRICS)]

    def named_outputs(self, raw: Tensor) -> dict[str, Tensor]:
        """Here `raw` is the number of pixels of each class, once the views of an image are joined."""
        return {AREAS: raw}
