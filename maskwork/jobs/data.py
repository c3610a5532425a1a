"""Opening the data that a configuration names."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.config.schema.tasks import VALIDATION_SHARE, Config, FinetuneConfig
from maskwork.datasets.decode import native
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Splits, Subset
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.memory import MemoryCached
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def check_one_source(data_path: str | Path | None, generated: bool, flag: str = "generated_data") -> None:
    if bool(data_path) == generated:
        raise UserError(f"Give {'only one' if generated else 'one'} of --data_path FOLDER and --{flag}.")


def open_data(config: Config, video: bool, generated_length: int, least: int) -> tuple[Splits, dict[str, Any]]:
    """The data, repeated if it has fewer than `least` training samples, and the settings that it decides."""
    labelled, classes, share = False, None, VALIDATION_SHARE
    if isinstance(config, FinetuneConfig):
        labelled, classes, share = True, config.nb_classes, config.validation_share
    decided: dict[str, Any] = {"generated_length": generated_length, "hflip": config.hflip}
    made_up = config.generated_data or config.synthetic_data or (config.compile_only and not config.data_path)
    check_one_source(config.data_path, made_up, "synthetic_data" if config.synthetic_data else "generated_data")
    if config.data_path:
        path = decided["data_path"] = os.path.abspath(os.path.expanduser(config.data_path))
        splits = discover.open_splits(
            path, video=video, labelled=labelled, cache_dir=config.cache_dir, validation_share=share
        )
        if not native.cut_jpeg:
            log.info("The loader's C kernels are not built, so loading is slower. %s", native.CURE)
        if config.memory_cache and not video:
            splits = splits._replace(train=MemoryCached(splits.train))
    else:
        splits = generated_splits(generated_length, video, classes)
        if video and labelled and config.hflip:
            log.info("hflip is off, since a flip would change a generated video's label.")
            decided["hflip"] = 0.0
    if labelled:
        found = decided["nb_classes"] = len(splits.train.classes)
        if classes not in (None, found):
            raise UserError(
                f"nb_classes is {classes}, but the data has {found} classes. Leave it out, or give {found}."
            )
    if len(splits.train) < least:
        splits = splits._replace(train=Subset(splits.train, np.arange(least) % len(splits.train)))
    return splits, decided
