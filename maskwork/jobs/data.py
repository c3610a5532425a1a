"""Opening the data that a configuration names."""

from __future__ import annotations

import logging
import os
from typing import Any, NamedTuple

import numpy as np

from maskwork.config.schema.tasks import VALIDATION_SHARE, Config, FinetuneConfig
from maskwork.core.models.spec import Architecture
from maskwork.datasets.decode import native
from maskwork.datasets.sources import discover
from maskwork.datasets.sources.base import Splits, Subset
from maskwork.datasets.sources.finding import Reading
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.memory import MemoryCached
from maskwork.datasets.survey import Survey
from maskwork.errors import UserError
from maskwork.jobs.pixels import Pixels, for_generated, for_training

log = logging.getLogger(__name__)


def check_one_source(data_path: Any, generated: bool, flag: str = "generated_data") -> None:
    if (data_path not in (None, "")) == generated:
        raise UserError(f"Give {'only one' if generated else 'one'} of --data_path FOLDER and --{flag}.")


class Data(NamedTuple):
    splits: Splits  # seen through the profile
    pixels: Pixels
    decided: dict[str, Any]  # settings


def open_data(
    config: Config, video: bool, generated_length: int, least: int, start: Architecture | None, resumes: bool
) -> Data:
    """The data, repeated if it has fewer than `least` training samples. `start` is the starting or resumed encoder."""
    labelled, classes, share = False, None, VALIDATION_SHARE
    if isinstance(config, FinetuneConfig):
        labelled, classes, share = True, config.nb_classes, config.validation_share
    decided: dict[str, Any] = {"generated_length": generated_length, "hflip": config.hflip}
    made_up = config.generated_data or config.synthetic_data or (config.compile_only and not config.data_path)
    check_one_source(config.data_path, made_up, "synthetic_data" if config.synthetic_data else "generated_data")
    if config.multi_label and labelled and not config.data_path:
        raise UserError("Generated data has one label a sample. Give --data_path, or leave out --multi_label.")
    if config.data_path:
        is_path = isinstance(config.data_path, str)
        decided["data_path"] = os.path.abspath(os.path.expanduser(config.data_path)) if is_path else None
        data, how = decided["data_path"] or config.data_path, Reading.of(config, video)
        splits = discover.open_splits(data, how, labelled=labelled, validation_share=share)
        pixels = for_training(Survey.of(splits.train), config, start, resumes)
        splits = splits.through(pixels.profile)
        if not native.cut_jpeg:
            log.info("The loader's C kernels are not built, so loading is slower. %s", native.CURE)
        if config.memory_cache and not video:
            splits = splits._replace(train=MemoryCached(splits.train))
    else:
        pixels = for_training(Survey([]), config, start, resumes)
        splits = generated_splits(generated_length, video, classes).through(for_generated(pixels.profile))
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
    return Data(splits, pixels, {**decided, **pixels.as_settings()})
