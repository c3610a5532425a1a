"""The settings of Graphcore's and Meta's MAE tools, for `configs.yml` and for the scripts that replace those tools."""

from __future__ import annotations

import logging
from typing import Any

from pydantic import TypeAdapter, ValidationError

from maskwork.errors import UserError

log = logging.getLogger(__name__)

# The values that an entry of configs.yml has there when it does not say.
_BOTH = {"device": "ipu", "precision": "float32", "half_accumulation": True}
DEFAULTS: dict[str, dict[str, Any]] = {
    "pretrain": {
        **_BOTH,
        "epochs": 1,
        "warmup_epochs": 40,
        "batch_size": 1,
        "gradient_accumulation_count": 128,
        "norm_pix_loss": False,
    },
    "finetune": {
        **_BOTH,
        "model": "vit_large_patch16",
        "eval_view": None,  # that of the starting weights, or else the centre
        "crop_scale": (0.08, 1.0),
        "crop_ratio": (3 / 4, 4 / 3),
        "hflip": 0.5,
        "shrink": 0.0,
        "epochs": 50,
        "batch_size": 2,
        "gradient_accumulation_count": 256,
        "replica": 4,
        "memory_proportion": 0.12,
        "half_accumulation": False,
        "rts": True,
    },
}

SWITCHES = ("global_pool", "cls_token", "eval")
_POOLS = {"cls_token": ("mean", "cls"), "global_pool": ("cls", "mean")}  # when the switch is off, and when it is on
_OBSOLETE = {
    "checkpoint": "checkpoints are in the run folder, and --resume finds the newest",
    "dist_eval": "validation always uses every replica",
    "optimizer_step": "the learning rate is set before every step",
    "remap_so": "no custom operator is needed",
    "resplit": "batches are not split by augmentation",
    "sequence_length": "it follows from input_size and the patch size",
    "start_epoch": "--resume continues where the run stopped",
}


def is_on(name: str, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UserError(f"{name} must be true or false.") from None


def translate(values: dict[str, Any]) -> None:
    """Put maskwork's own settings in the place of theirs."""
    for name in sorted(values.keys() & _OBSOLETE.keys()):
        del values[name]
        log.info("%s is not used: %s.", name, _OBSOLETE[name])
    pools = [pool[is_on(name, values.pop(name))] for name, pool in _POOLS.items() if name in values]
    if pools and not values.get("pool") and values.get("target") != "mask":
        values["pool"] = pools[0]
    if classes := values.pop("nb_classes", None):
        values["generated_classes"] = classes
    if is_on("eval", values.pop("eval", False)):
        raise UserError("A configuration cannot have eval. Use `maskwork evaluate`, or `train_finetune.py --eval`.")
