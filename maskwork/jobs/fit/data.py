"""The samples that `fit` learns from, and the other splits beside them."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from maskwork.config.schema.tasks import FitConfig
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.generated import generated_splits
from maskwork.datasets.sources.names import VIDEO, kind_of
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, VALIDATION
from maskwork.datasets.sources.splitting.division import Division, divide_labelled
from maskwork.errors import UserError
from maskwork.jobs.prepare.settings import reading_of
from maskwork.notices import notices_off
from maskwork.tasks import task_for


class FitData(NamedTuple):
    sources: dict[str, Source]  # by split, with "train" first
    division: Division | None  # None for generated data
    video: bool


def open_fit_data(config: FitConfig, video: bool) -> FitData:
    """`video` says whether the encoder reads nothing else."""
    if video and config.has_masks:
        raise UserError("--target mask takes images, and this encoder reads video. Give an image encoder.")
    could_be_video = isinstance(config.data_path, str) and not config.has_masks
    video = video or bool(config.frames) or (could_be_video and _has_video_files(config))
    if not config.data_path:
        train, held = generated_splits(config.generated_length, video, None, task_for(config).targets)
        assert held is not None
        return FitData({"train": train, "validation": held}, None, video)
    how = reading_of(config, video)
    catalog = read_catalog(config.data_path, how)
    division = divide_labelled(catalog, how, catalog.rows(VALIDATION), share=None)
    splits = {**division.splits()._asdict(), "test": catalog.source(catalog.rows(TEST))}
    return FitData({name: source for name, source in splits.items() if source}, division, video)


def _has_video_files(config: FitConfig) -> bool:
    """And no images. A folder of images could also be read as the frames of one video, but only with --frames."""
    for video in (False, True):
        with contextlib.suppress(UserError), notices_off():
            names = read_catalog(config.data_path, reading_of(config, video), labelled=False).listing.names
            return kind_of(names[len(names) // 2]) == VIDEO
    return False
