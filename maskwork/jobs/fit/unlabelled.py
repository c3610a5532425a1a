"""The unlabelled images that an encoder adapts to: as many as it will see, and none that a model is scored on."""

from __future__ import annotations

import contextlib
import logging
import re
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.config.schema.tasks import FitConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.core.measure.near_duplicates import copies_of
from maskwork.core.models.spec import Architecture
from maskwork.datasets.decode.base import BadFile, Box, Picture
from maskwork.datasets.draws import Draws
from maskwork.datasets.feature_store import key_of
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, VALIDATION
from maskwork.datasets.sources.splitting.division import Division
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import class_name, plain_heading
from maskwork.errors import UserError
from maskwork.jobs.drawing import as_rgb
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.jobs.prepare.settings import reading_of
from maskwork.jobs.use.inference import with_progress
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_SIDE = 16  # of the thumbnails that are compared
_FEWEST = 8
IN_OWN_SPLIT, IN_A_GROUP = "in a validation or test split of their own", "in a group of the validation or test split"
COPIES = "that are validation or test images, or copies of them"


class Unlabelled(NamedTuple):
    division: Division  # whose training rows are the chosen ones
    found: int
    left_out: dict[str, int]  # by reason
    identity: str  # changes with the chosen images


def choose_unlabelled(config: FitConfig, data: FitData, known: Architecture, most: int) -> Unlabelled:
    """Only the `most` that training has time for are read, so a large collection costs no more than its listing."""
    layout = config if config.unlabelled == config.data_path else LayoutSettings()
    how = reading_of(layout, video=False)._replace(cache_dir=config.cache_dir)
    catalog = read_catalog(config.unlabelled, how, labelled=False)
    catalog = replace(catalog, targets=Classes.none(len(catalog)))
    rows, left_out = Draws(config.seed, "unlabelled").permutation(len(catalog))[0], {}

    def leave_out(reason: str, chosen: np.ndarray) -> np.ndarray:
        if chosen.any():
            left_out[reason] = int(chosen.sum())
            example = catalog.path(rows[chosen].min())
            log.info("Leaving out %s %s, such as %s.", pluralise(left_out[reason], "unlabelled image"), reason, example)
        return rows[~chosen]

    rows = leave_out(IN_OWN_SPLIT, np.isin(catalog.splits[rows], (VALIDATION, TEST)))
    held = torch.zeros(0, 3, _SIDE, _SIDE)
    if labelled := data.division and data.division.catalog:
        scored = np.flatnonzero(np.isin(labelled.splits, (VALIDATION, TEST)))
        rows = leave_out(IN_A_GROUP, _in_groups(catalog, labelled, scored, config.group_pattern)[rows])
        held = _thumbnails(seen_by(known, labelled.source(scored)), "Reading the held-out images")
    rows = np.sort(rows[: most + len(held)])
    thumbnails = _thumbnails(seen_by(known, catalog.source(rows)), "Reading the unlabelled images")
    rows = leave_out(COPIES, is_copy := copies_of(held, thumbnails))
    if len(rows) < _FEWEST:
        why = "".join(f", beside {count:,} {reason}" for reason, count in left_out.items())
        raise UserError(
            f"{catalog.listing.origin} has {pluralise(len(rows), 'image')} to adapt to{why}. At least {_FEWEST} are "
            "needed, and thousands are better. Give more, or leave out --unlabelled."
        )
    source = catalog.source(rows)
    files = (source.identity(index) or "" for index in range(len(source)))
    identity = key_of(source.fingerprint, thumbnails.numpy()[~is_copy].tobytes(), *files)
    return Unlabelled(Division(catalog, rows, rows[:0], [], how.reader), len(catalog), left_out, identity)


def _in_groups(catalog: Catalog, labelled: Catalog, rows: np.ndarray, pattern: str | None) -> np.ndarray:
    """For each sample of `catalog`, whether it names the group of one of those `labelled` rows."""
    if not (labelled.groups and len(rows)):
        return np.zeros(len(catalog), bool)
    groups = set(labelled.groups.take(rows).values)
    if pattern:
        found = map(re.compile(pattern).search, catalog.listing.names)
        return np.array([class_name((match and match[1]) or "").casefold() in groups for match in found])
    for column in catalog.listing.columns:
        if plain_heading(column.heading) == plain_heading(labelled.groups.heading):
            return column.per_row([class_name(column.stands_for(c)).casefold() in groups for c in column.values], False)
    log.warning(
        "The unlabelled images have no column %r, so those of a validation or test group cannot be left out. If there "
        "are any, list the images with that column.",
        labelled.groups.heading,
    )
    return np.zeros(len(catalog), bool)


def _thumbnails(source: Source, title: str) -> Tensor:
    """`[samples, 3, side, side]`. An unreadable file is NaN, and is reported when it is used."""
    found = torch.full((len(source), 3, _SIDE, _SIDE), torch.nan)
    for batch in with_progress(({"index": part} for part in torch.arange(len(source)).split(16)), len(source), title):
        for index in batch["index"].tolist():
            with contextlib.suppress(BadFile):
                item = cast(Picture, source.open(index))
                pixels = as_rgb(item.crop(Box(0, 0, item.height, item.width), (4 * _SIDE, 4 * _SIDE)))
                found[index] = F.avg_pool2d(torch.from_numpy(pixels).movedim(2, 0).float(), 4)
    return found
