"""The unlabelled images that an encoder adapts to: as many as it will see, and none that a model is scored on."""

from __future__ import annotations

import contextlib
import logging
import re
from dataclasses import replace
from typing import Iterable, NamedTuple

import numpy as np

from maskwork.config.schema.tasks import FitConfig
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.draws import Draws
from maskwork.datasets.feature_store import key_of
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.links.memory import Memory, marks_of
from maskwork.datasets.sources.links.prints import thumbnails_of
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, VALIDATION
from maskwork.datasets.sources.splitting.division import Division
from maskwork.datasets.targets.classes import Classes
from maskwork.datasets.targets.columns import Column, group_name, plain_heading
from maskwork.errors import UserError
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.prepare.settings import reading_of
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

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


def choose_unlabelled(config: FitConfig, data: FitData, most: int, tile: int) -> Unlabelled:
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
    held, labelled = Memory(), data.division and data.division.catalog
    if labelled and labelled.links and len(scored := np.flatnonzero(np.isin(labelled.splits, (VALIDATION, TEST)))):
        if labelled.groups:
            groups, taken = _groups_of(catalog, labelled, config), {*labelled.groups.take(scored).values}
            if unknown := int(groups.per_row([not name for name in groups.values], True)[rows].sum()):
                warnings.append(
                    f"The group of {pluralise(unknown, 'unlabelled image')} is not known. If any are of a validation "
                    "or test group, scores on that split may be too high. Name their groups as the labelled ones are."
                )
                log.warning("%s", warnings[-1])
            in_a_group = groups.per_row([name in taken for name in groups.values], False)
        else:
            in_a_group = Memory(marks=marks_of(labelled, scored)).groups_in(catalog)
        rows, held = leave_out(IN_A_GROUP, in_a_group[rows]), Memory(thumbnails=thumbnails_of(labelled.source(scored)))
    rows = rows[: most + len(held.thumbnails)]
    thumbnails = thumbnails_of(catalog.source(rows))
    kept = np.flatnonzero(~(is_copy := held.copies_in(thumbnails, eagerly=True)))[:most]
    kept, rows = kept[rows[kept].argsort()], np.sort(leave_out(COPIES, is_copy)[:most])
    source, samples = catalog.source(rows), len(rows)
    if tile:
        samples = sum(max(1, round(_pixels(source, index) / tile**2)) for index in range(len(source)))
    if samples < _FEWEST:
        why = "".join(f", beside {count:,} {reason}" for reason, count in left_out.items())
        raise UserError(
            f"{catalog.listing.origin} has {pluralise(len(rows), 'image')} to adapt to{why}. At least {_FEWEST} are "
            "needed, and thousands are better. Give more, or leave out --unlabelled."
        )
    files = (source.identity(index) or "" for index in range(len(source)))
    identity = key_of(source.fingerprint, thumbnails[kept].tobytes(), *files)
    return Unlabelled(Division(catalog, rows, rows[:0], []), samples, len(catalog), left_out, warnings, identity)


def _pixels(source: Source, index: int) -> int:
    with contextlib.suppress(BadFile):
        item = source.by_region(index) or source.open(index)
        return item.height * item.width
    return 1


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
    return Column.of("", (group_name(name or "") for name in names))
