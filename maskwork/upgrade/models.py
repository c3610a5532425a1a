"""The record in a model file. A checkpoint's also has the run's `progress`, with its settings."""

from __future__ import annotations

import functools

from maskwork.upgrade.configs import CONFIG
from maskwork.upgrade.versions import Format, Record

_OTHER_JPEGS = (
    "The release that began this run decoded JPEG files a little less exactly, by about 1 level in 255. The samples, "
    "crops and masks stay the same, but with JPEG files the result will not be the unbroken run's bit for bit."
)


def _from_1(record: Record) -> None:
    record["spec"]["encoder"]["pixel_depth"] = "high_byte"
    if (progress := record.get("progress")) and progress["settings"]["data_path"]:
        progress["notice"] = _OTHER_JPEGS


def _from_2(record: Record) -> None:
    spec = record["spec"]
    spec["outputs"], several = spec.pop("classes", ()), spec.pop("multi_label", False)
    spec["target"] = ("labels" if several else "class") if spec["outputs"] else None
    if "progress" in record:
        record["progress"]["reader"] = 2


def _from_4(record: Record) -> None:
    spec, progress = record["spec"], record.get("progress", {})
    if progress.pop("reader", None) == 2 and spec["encoder"].get("pixel_depth", "8_bit") == "8_bit":
        spec["encoder"]["pixel_depth"] = "by_type"
    if progress and spec.get("teacher"):
        spec["teacher"]["is_fast"] = bool(progress["settings"].get("fast_teacher"))


def _step(version: int, record: Record) -> None:
    if version in _OWN_STEPS:
        _OWN_STEPS[version](record)
    if version in CONFIG.steps and "progress" in record:
        CONFIG.steps[version](record["progress"]["settings"])


_OWN_STEPS = {1: _from_1, 2: _from_2, 4: _from_4}

# Its version is that of the settings, which checkpoints hold.
MODEL_FILE = Format(CONFIG.version, {version: functools.partial(_step, version) for version in range(CONFIG.version)})
