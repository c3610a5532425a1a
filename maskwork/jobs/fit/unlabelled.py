"""The unlabelled images that an encoder adapts to: as many as it will see, and none that a model is scored on."""

from __future__ import annotations

import contextlib
import logging
import re
from dataclasses import replace
from typing import Iterable, NamedTuple, cast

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
from maskwork.datasets.targets.columns import Column, class_name, plain_heading
from maskwork.errors import UserError
from maskwork.jobs.drawing import as_rgb
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.jobs.prepare.settings import reading_of
from maskwork.jobs.use.progress import with_progress
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_SIDE = 16  # of the thumbnails that are compared
_FEWEST = 8
IN_OWN_SPLIT, IN_A_GROUP = "in a validation or test split of their own", "in a group of the validation or test split"
COPIES = "that are validation or test images, or copies of them"


class Unlabelled(NamedTuple):
    division: Division  # whose training rows are the chosen ones
    samples: int  # in an epoch: those images, or their tiles
    found: int
    left_out: dict[str, int]  # by reason
    warnings: list[str]
    identity: str  # changes with the chosen images


def choose_unlabelled(config: FitConfig, data: FitData, known: Architecture, most: int, tile: int) -> Unlabelled:
    """Only about the `most` that training has time for are read, so a large collection costs little but its listing."""
    catalog = _read(config)
    rows, left_out = Draws(config.seed, "unlabelled").permutation(len(catalog))[0], {}

    def leave_out(reason: str, chosen: np.ndarray) -> np.ndarray:
        if chosen.any():
            left_out[reason] = int(chosen.sum())
            example = catalog.path(rows[chosen].min())
            log.info("Leaving out %s %s, such as %s.", pluralise(left_out[reason], "unlabelled image"), reason, example)
        return rows[~chosen]

    rows, warnings = leave_out(IN_OWN_SPLIT, np.isin(catalog.splits[rows], (VALIDATION, TEST))), []
    held = torch.zeros(0, 3, _SIDE, _SIDE)
    labelled = data.division and data.division.catalog
    if labelled and len(scored := np.flatnonzero(np.isin(labelled.splits, (VALIDATION, TEST)))):
        if labelled.groups:
            groups, taken = _groups_of(catalog, labelled, config), {*labelled.groups.take(scored).values}
            if unknown := int(groups.per_row([not name for name in groups.values], True)[rows].sum()):
                warnings.append(
                    f"The group of {pluralise(unknown, 'unlabelled image')} is not known. If any are of a validation "
                    "or test group, scores on that split may be too high. Name their groups as the labelled ones are."
                )
                log.warning("%s", warnings[-1])
            rows = leave_out(IN_A_GROUP, groups.per_row([name in taken for name in groups.values], False)[rows])
        held = _thumbnails(seen_by(known, labelled.source(scored)), "Reading the held-out images")[0]
    rows = rows[: most + len(held)]
    thumbnails, areas = _thumbnails(seen_by(known, catalog.source(rows)), "Reading the unlabelled images")
    kept = np.flatnonzero(~(is_copy := copies_of(held, thumbnails)))[:most]
    kept, rows = kept[rows[kept].argsort()], np.sort(leave_out(COPIES, is_copy)[:most])
    samples = int(np.maximum(1, (areas[kept] / tile**2).round()).sum()) if tile else len(rows)
    if samples < _FEWEST:
        why = "".join(f", beside {count:,} {reason}" for reason, count in left_out.items())
        raise UserError(
            f"{catalog.listing.origin} has {pluralise(len(rows), 'image')} to adapt to{why}. At least {_FEWEST} are "
            "needed, and thousands are better. Give more, or leave out --unlabelled."
        )
    source = catalog.source(rows)
    files = (source.identity(index) or "" for index in range(len(source)))
    identity = key_of(source.fingerprint, thumbnails.numpy()[kept].tobytes(), *files)
    return Unlabelled(Division(catalog, rows, rows[:0], []), samples, len(catalog), left_out, warnings, identity)


def _read(config: FitConfig) -> Catalog:
    """Other data than the labelled takes the flags that say where a list's files are only if it needs them."""

    def read(layout: LayoutSettings) -> Catalog:
        how = reading_of(layout, video=False)._replace(cache_dir=config.cache_dir)
        catalog = read_catalog(config.unlabelled, how, labelled=False)
        return replace(catalog, targets=Classes.none(len(catalog)))

    if config.unlabelled == config.data_path:
        return read(config)
    plain = LayoutSettings(find_splits=config.find_splits, mask_files=config.mask_files)
    with contextlib.suppress(UserError):
        return read(plain)
    return read(plain.replace(image_root=config.image_root, path_column=config.path_column))


def _groups_of(catalog: Catalog, labelled: Catalog, config: FitConfig) -> Column:
    """Named as those of the `labelled` data are, and empty where they are not known."""
    assert labelled.groups
    listing, heading = catalog.listing, plain_heading(labelled.groups.heading)
    own = labelled.listing.settings if not (config.group_pattern or config.group_column) else dict(config)
    names: Iterable[str | None] = [None] * len(catalog)
    if own.get("group_pattern"):
        search = re.compile(own["group_pattern"]).search
        found = (search(name) or search(listing.path(row)) for row, name in enumerate(listing.names))
        names = (match and match[1] for match in found)
    for column in listing.columns if own.get("group_column") else ():
        if plain_heading(column.heading) == heading and (heading or str(column.number) == own["group_column"]):
            names = (column.stands_for(column.values[code]) if code >= 0 else None for code in column.codes.tolist())
            break
    return Column.of("", (class_name(name or "").casefold() for name in names))


def _thumbnails(source: Source, title: str) -> tuple[Tensor, np.ndarray]:
    """`[samples, 3, side, side]`, and each image's pixels. An unreadable file is NaN, and is reported when used."""
    found, areas = torch.full((len(source), 3, _SIDE, _SIDE), torch.nan), np.zeros(len(source))
    for batch in with_progress(({"index": part} for part in torch.arange(len(source)).split(16)), len(source), title):
        for index in batch["index"].tolist():
            with contextlib.suppress(BadFile):
                item = cast(Picture, source.open(index))
                pixels = as_rgb(item.crop(Box(0, 0, item.height, item.width), (4 * _SIDE, 4 * _SIDE)))
                found[index] = F.avg_pool2d(torch.from_numpy(pixels).movedim(2, 0).float(), 4)
                areas[index] = item.height * item.width
    return found, areas
