"""Settings: those in a run's config.yaml and checkpoints, and those that people wrote into files of their own.

A run stores every setting. So when a setting is added, a step here gives earlier runs the value that does what they
did, and no later default can change them.
"""

from __future__ import annotations

from typing import Any, Mapping

from maskwork.config.loading import graphcore
from maskwork.upgrade.versions import Format, Record

# For the message that refuses them as flags.
REPLACED = {
    "multi_label": "--target labels",
    "fast_teacher": "--precision",
    "global_pool": "--pool mean",
    "cls_token": "--pool cls",
    "nb_classes": "--generated_classes",
    "eval": "`maskwork evaluate`",
}


_OF_TRAINING = ["gradient_accumulation_count", "masking", "device_masks", "loss_scale", "activation_checkpointing"]
_OF_TRAINING += ["use_als", "stochastic_rounding", "half_partials", "half_accumulation", "recompute", "rts"]
_OF_TRAINING += ["optimizer_offchip", "ema_every"]


def _add(settings: Record, **values: Any) -> None:
    settings.update({**values, **settings})


def _from_1(settings: Record) -> None:
    _add(settings, find_splits=True, vflip=0.0, rot90=0.0)


def _from_2(settings: Record) -> None:
    _add(settings, mask_files="auto", optimizer="adamw")
    if settings.get("task") == "finetune":
        _add(settings, fit_head=False, temperature=1.0, balance=False, best_by="auto")


def _from_4(settings: Record) -> None:
    _with_todays_names(settings)
    _add(settings, find_links=settings.get("task") == "pretrain")  # which has no use for it
    if settings.get("task") == "finetune":
        _add(settings, generated_classes=8, eval_view=None, shrink=0.0)
    if settings.get("target") == "number":
        _add(settings, decimal_mark="both", outliers="keep")
    if settings.get("target") == "labels":
        _add(settings, empty_labels="none")
    if settings.get("method", "mae") != "mae":  # it had no effect, and its default has changed
        settings.pop("norm_pix_loss", None)
    for name in _OF_TRAINING if settings.get("task") == "fit" else ():
        settings.pop(name, None)


def _from_5(settings: Record) -> None:
    _add(settings, fill_boxes=False)


def _with_todays_names(settings: Record) -> None:
    settings.pop("fast_teacher", None)  # a checkpoint keeps it with its teacher
    if graphcore.is_on("multi_label", settings.pop("multi_label", False)):
        settings["target"] = settings.get("target") or "labels"
    graphcore.translate(settings)


CONFIG = Format(6, {1: _from_1, 2: _from_2, 4: _from_4, 5: _from_5})


def opened_config(values: Mapping[str, Any], origin: object) -> Record:
    """A file that somebody wrote has no version. It follows the defaults, and only its names are brought up to date."""
    if CONFIG.is_stamped(values):
        return CONFIG.opened(values, origin)
    _with_todays_names(settings := dict(values))
    return settings
