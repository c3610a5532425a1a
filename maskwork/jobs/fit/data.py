"""The samples that `fit` learns from, and the other splits beside them."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from maskwork.config.schema.tasks import FitConfig
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.containers.any_container import list_data
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.names import VIDEO, kind_of
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.reading.together import parts_of
from maskwork.datasets.sources.split_names import TEST, VALIDATION
from maskwork.datasets.sources.splitting.division import Division, Start, divide_labelled
from maskwork.errors import UserError
from maskwork.geometry import Tiling
from maskwork.jobs.prepare.settings import reading_of
from maskwork.notices import notices_off
from maskwork.tasks import task_for
from maskwork.tasks.classes.classification import Classification
from maskwork.tasks.classes.thresholds import positives_in


class FitData(NamedTuple):
    sources: dict[str, Source]  # by split, with "train" first
    division: Division | None  # None for generated data
    video: bool
    rows: np.ndarray = np.zeros(0, np.int64)  # of the catalog, for the samples of all the sources


def open_fit_data(config: FitConfig, video: bool, start: Start, tiling: Tiling) -> FitData:
    """`video` says whether the encoder reads nothing else."""
    if video and not task_for(config).takes_video:
        raise UserError(f"--target {config.target} takes images, and this encoder reads video. Give an image encoder.")
    video = video or bool(config.frames)
    if not config.data_path:
        train, held = generated_splits(config.generated_length, video, None, task_for(config).targets)
        assert held is not None
        return FitData({"train": train, "validation": held}, None, video)
    how, catalog = read_samples(config, video)
    division = divide_labelled(catalog, how._replace(tiling=tiling), catalog.rows(VALIDATION), None, start)
    if config.min_recall and isinstance(task_for(config), Classification):  # a mistake shows before the encoder runs
        positives_in(division.splits().train.targets, config)
    splits = {**division.splits()._asdict(), "test": catalog.source(catalog.rows(TEST))}
    rows = np.r_[division.train, division.held[: len(splits["validation"] or ())], catalog.rows(TEST)]
    return FitData({name: source for name, source in splits.items() if source}, division, how.video, rows)


def read_samples(config: FitConfig, video: bool, labelled: bool = True) -> tuple[Reading, Catalog]:
    """Data that has video files and no images is video. A folder of frames is, only with --frames."""
    how = reading_of(config, video)
    try:
        return how, read_catalog(config.data_path, how, labelled)
    except UserError:
        with contextlib.suppress(UserError), notices_off():
            names = list_data(parts_of(config.data_path)[0], how._replace(video=True), labelled=False).names
            video = video or (kind_of(names[len(names) // 2]) == VIDEO and task_for(config).takes_video)
        if video == how.video:
            raise
    return read_samples(config, True, labelled)
