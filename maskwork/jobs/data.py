"""Opening the data that a configuration names."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from maskwork.config.schema.tasks import Config, FinetuneConfig
from maskwork.datasets.decode import native
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Splits
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.memory import MemoryCached
from maskwork.errors import UserError

log = logging.getLogger(__name__)


def cache_path(cache_dir: str | Path | None) -> Path | None:
    return Path(cache_dir).expanduser() if cache_dir else None


def check_one_source(data_path: str | Path | None, generated: bool, flag: str = "generated_data") -> None:
    if bool(data_path) == generated:
        raise UserError(f"Give {'only ' * generated}one of --data_path FOLDER and --{flag}.")


def open_data(config: Config) -> tuple[Config, Splits]:
    """The data, and the configuration with what the data decides filled in."""
    finetuning, video = isinstance(config, FinetuneConfig), bool(config.frames)
    classes = config.nb_classes if isinstance(config, FinetuneConfig) else None
    update: dict[str, Any] = {}
    made_up = config.generated_data or config.synthetic_data or (config.compile_only and not config.data_path)
    check_one_source(config.data_path, made_up, "synthetic_data" if config.synthetic_data else "generated_data")
    if config.data_path:
        update["data_path"] = os.path.abspath(os.path.expanduser(config.data_path))
        share: dict[str, Any] = (
            {"validation_share": config.validation_share} if isinstance(config, FinetuneConfig) else {}
        )
        splits = discover.open_splits(
            update["data_path"], video=video, labelled=finetuning, cache_dir=cache_path(config.cache_dir), **share
        )
        if not native.cut_jpeg:
            log.info("The loader's C kernels are not built, so loading is slower. %s", native.CURE)
        if config.memory_cache and not video:
            splits = splits._replace(train=MemoryCached(splits.train))
    else:
        splits = generated_splits(config.generated_length, video, classes)
        if video and finetuning and config.hflip:
            log.info("hflip is off, since a flip would change a generated video's label.")
            update["hflip"] = 0.0
    if finetuning:
        found = update["nb_classes"] = len(splits.train.classes)
        if found < 2:
            raise UserError(f"Fine-tuning needs two or more classes, and {config.data_path} has {found}.")
        if classes not in (None, found):
            raise UserError(
                f"nb_classes is {classes}, but the data has {found} classes. Leave it out, or give {found}."
            )
    return config.model_copy(update=update), splits
