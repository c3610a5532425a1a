"""`--target mask`: each pixel has a class."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from maskwork.config.schema.values import Settings
from maskwork.core.methods.segmenter import Segmenter
from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.masks.codes import name_of, stored_values
from maskwork.datasets.targets.masks.targets import Masks
from maskwork.errors import UserError
from maskwork.geometry import Shape
from maskwork.tasks.base import Result, Task
from maskwork.tasks.display import Table, percent
from maskwork.tasks.mask_scores import MEAN_DICE, MEAN_IOU, PIXEL_ACCURACY, MaskScores

_MOVE_PIXELS = ("aa", "mixup", "cutmix", "cutmix_minmax")


class MaskTask(Task):
    """For `predict`, a sample's output is the number of pixels of each class."""

    name = "mask"
    noun = "segmenter"
    targets = Masks
    method = Segmenter
    scorer = MaskScores
    metrics = (MEAN_IOU, MEAN_DICE, PIXEL_ACCURACY)
    compared_by = (MEAN_IOU.key, MEAN_DICE.key)
    loss_title = "cross-entropy and Dice"
    output = "logits"
    agreement_meaning = "the share of the pixels with the same class"
    defaults = {  # noqa: RUF012 - a Mapping in the base class
        "eval_view": "whole",
        "crop_scale": (0.5, 1),
        "aa": None,
        "reprob": 0,
        "mixup": 0,
        "cutmix": 0,
        "mixup_prob": 1,
    }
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

    def facts(self, train: Targets) -> dict[str, Any]:
        assert isinstance(train, Masks)
        if not (train.palette and train.palette.keys() >= set(train.names)):
            return {}
        return {"palette": [name_of(train.palette[name]) for name in train.names]}

    def example_fields(self, spec: ModelSpec, shape: Shape) -> dict[str, np.ndarray]:
        return {"label": np.zeros((1, *shape.axes), np.uint8)}

    def summary(self, result: Result) -> dict[str, Any]:
        return {**super().summary(result), "per_class": result["per_class"]}

    def tables(self, result: Result) -> list[Table]:
        def cells(own: Result, key: str) -> list[str]:
            return [percent(own[key]), MEAN_IOU.show_span(own[f"{key}_interval"] or ())]

        rows = [
            [name, f"{own['count']:,}", percent(own["share"]), *cells(own, "iou"), *cells(own, "dice")]
            for name, own in result["per_class"].items()
        ]
        return [Table("Classes", ["class", "images", "pixels", "IoU", "95% interval", "Dice", "95% interval"], rows)]

    def caption(self, mistake: Result) -> str:
        return str(mistake["predicted"])

    def csv_header(self, spec: ModelSpec, all_classes: bool) -> list[str]:
        return [f"{what} of {name}" for what in ("pixels", "share") for name in spec.outputs]

    def csv_cells(self, spec: ModelSpec, output: Tensor, all_classes: bool) -> list[str | float]:
        return [*output.tolist(), *(float(f"{share:.5g}") for share in (output / output.sum()).tolist())]

    def record(self, spec: ModelSpec, output: Tensor, top: int) -> dict[str, Any]:
        return {"areas": dict(zip(spec.outputs, output.tolist()))}

    def line(self, record: Result) -> str:
        total = sum(record["areas"].values())
        return ", ".join(f"{name} {area / total:.1%}" for name, area in record["areas"].items())

    def onnx_facts(self, spec: ModelSpec) -> dict[str, Any]:
        return {"classes": spec.outputs, "mask_values": stored_values(spec.outputs).tolist()}

    def agreement(self, outputs: Tensor, others: Tensor) -> float:
        return float((outputs.max(1).indices == others.max(1).indices).float().mean())
