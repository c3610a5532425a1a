"""What lets the flags and `configs.yml` of Graphcore's MAE application work unchanged."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter, ValidationError

from maskwork.errors import Problems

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
        "epochs": 50,
        "batch_size": 2,
        "gradient_accumulation_count": 256,
        "replica": 4,
        "memory_proportion": 0.12,
        "half_accumulation": False,
        "rts": True,
    },
}

# Switches that set another setting: its name, then its value when the switch is on and when it is off.
ALIASES = {"half": ("precision", "float16", "float32"), "cls_token": ("global_pool", False, True)}

OBSOLETE = {
    "checkpoint": "checkpoints are in the run folder, and --resume finds the newest",
    "dist_eval": "validation always uses every replica",
    "optimizer_step": "the learning rate is set before every step",
    "remap_so": "no custom operator is needed",
    "resplit": "batches are not split by augmentation",
    "sequence_length": "it follows from input_size and the patch size",
    "start_epoch": "--resume continues where the run stopped",
}


def translate(values: dict[str, Any], problems: Problems) -> dict[str, Any]:
    """Replace aliases by the settings that they stand for."""
    values = dict(values)
    for alias, (name, on, off) in ALIASES.items():
        if alias in values:
            given = values.pop(alias)
            try:
                meant = on if TypeAdapter(bool).validate_python(given) else off
            except ValidationError:
                problems.add(f"{alias} must be true or false.")
                continue
            if meant == on and name == "precision" and values.get(name, on) not in (on, "auto"):
                problems.add(f"half means precision float16, but precision is {values[name]}. Give only one of them.")
            if meant == on or name not in values:
                values[name] = meant
    return values
