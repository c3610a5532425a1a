"""Choosing the samples that a trained model is run on. It is never scored on its training samples unasked."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.tasks import SPLITS
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.containers.folders import list_folder
from maskwork.datasets.sources.containers.index import index_files
from maskwork.datasets.sources.containers.loose_files import existing, list_files
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.find import UNDO, linked
from maskwork.datasets.sources.names import IMAGE, LITTER, VIDEO
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.reading.folder_layout import read_layout
from maskwork.datasets.sources.split_names import SPLIT_NAMES, TRAIN, VALIDATION
from maskwork.datasets.sources.splitting.division import check_names, labelled_rows
from maskwork.datasets.sources.splitting.manifest import Manifest
from maskwork.datasets.sources.splitting.regions import Regions
from maskwork.datasets.targets.classes import Classes
from maskwork.errors import UserError
from maskwork.wording import abbreviate, pluralise

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """The splits of some data, as one model sees them."""

    catalog: Catalog
    splits: dict[str, np.ndarray]  # rows, by the names in SPLITS
    trained: np.ndarray | None  # for each row, whether the model was trained on it; None if that is not known
    how: Reading
    manifest: Manifest | None = None
    is_lost: bool = False  # whether this is the model's own data, but it has changed beyond telling what was trained on

    @classmethod
    def of(cls, catalog: Catalog, how: Reading, manifest: Manifest | None = None) -> Selection:
        """In a run's own data without a validation split, that split is what the run held out."""
        splits = {name: catalog.rows(number) for number, name in SPLIT_NAMES.items() if name in SPLITS}
        splits["all"] = np.arange(len(catalog))
        if manifest is None:
            return cls(catalog, splits, None, how)
        trained, held_out, are_known = manifest.roles_in(catalog, splits["all"])
        if not (are_known or len(manifest.thumbnails)):
            return cls(catalog, splits, None, how, manifest)
        own = splits["train"][catalog.targets.labelled()[splits["train"]]] if catalog.targets.names else splits["train"]
        if (
            not len(catalog.rows(VALIDATION))
            and held_out[own].any()
            and 2 * (trained | held_out)[own].sum() >= len(own)
        ):
            splits.update(train=own[trained[own]], validation=own[held_out[own]])
        return cls(catalog, splits, trained, how, manifest)

    def rows(self, split: str) -> np.ndarray:
        if split not in SPLITS:
            raise UserError(f"split cannot be {split!r}: it is one of {', '.join(SPLITS)}.")
        rows, origin = self.splits[split], self.catalog.listing.origin
        if not len(rows):
            has = " or ".join(name for name, own in self.splits.items() if len(own))
            raise UserError(f"{origin} has no {split} split. Give --split {has}.")
        if split == "validation" and self.catalog.splits[rows[0]] == TRAIN:
            log.info("%s has no validation split, so the %d samples that the run held out are used.", origin, len(rows))
            if new := len(self.catalog.rows(TRAIN)) - len(rows) - len(self.splits["train"]):
                log.info("Not used, since the run neither trained on nor held out: %s.", pluralise(new, "sample"))
        return rows

    def usual_split(self) -> str | None:
        """The validation split, or else the test split if it has labels."""
        if len(self.splits["validation"]):
            return "validation"
        if self.catalog.targets.labelled()[self.splits["test"]].any():
            log.info("%s has no validation split, so its test split is used.", self.catalog.listing.origin)
            return "test"
        return None

    def scored_rows(self, split: str | None) -> tuple[Catalog, np.ndarray, list[str]]:
        """The linked catalog, the labelled rows of a split, and warnings.

        Only `train` and `all` ask for the rows that are linked to what the model was trained on.
        """
        origin, chosen, manifest = self.catalog.listing.origin, split or self.usual_split(), self.manifest
        what = origin if chosen in (None, "all") else f"The {chosen} split of {origin}"
        rows, warnings = labelled_rows(self.catalog, self.rows(chosen or "all"), what), []
        if chosen is None and self.is_lost:
            raise UserError(
                f"{origin} has changed since the model was trained, and that release kept no list of what it "
                "held out. Put the files back as they were, give other data, or score all with --split all."
            )
        if chosen is None and self.trained is None:
            warnings.append(
                f"{origin} has no validation split, so all its samples are used, whether or not they were trained on."
            )
        if manifest is None:
            return linked(self.catalog, self.how, rows), rows, warnings
        catalog = linked(self.catalog, self.how, known=manifest.sets_for(self.catalog))
        seen = np.zeros(len(catalog), bool) if self.trained is None else self.trained
        is_itself, seen = (
            seen[rows].all(),
            (manifest.seen_in(catalog, seen) if self.how.layout.find_links else seen)[rows],
        )
        if split in ("train", "all"):
            count = f"{seen.sum():,} of these {len(rows):,} samples were trained on, or are linked to some that were."
            return catalog, rows, [count] * bool(seen.any())
        if seen.all():
            undo = "" if is_itself else f" {UNDO}"
            raise UserError(
                f"{what} has only samples that the model was trained on, or copies of them, or others of their groups. "
                f"Give other data or, to score a model with a head on them all the same, --split all.{undo}"
            )
        if seen.any():
            examples = abbreviate(list(catalog.listing.names.take(rows[seen])))
            warnings.append(
                f"Left out, since the model was trained on them or on samples linked to them: "
                f"{pluralise(seen.sum(), 'sample')}: {examples}."
            )
        return catalog, rows[~seen], warnings

    def held_regions(self) -> Regions | None:
        """In a run's own data, if that was one image of which it held out some regions."""
        if not self.manifest or len(self.splits["validation"]):
            return None
        regions = self.manifest.regions_of(self.catalog, self._labelled_train())
        return regions if regions and regions.is_held.any() else None

    def _labelled_train(self) -> np.ndarray:
        return self.splits["train"][self.catalog.targets.labelled()[self.splits["train"]]]

    def scored(self, split: str | None, names: Sequence[str], unnamed: bool = False) -> tuple[Source, list[str]]:
        """Labelled by a model's `names`. Those that are `unnamed` are numbers, and stand for the data's own order."""
        if split in (None, "validation") and (regions := self.held_regions()):
            check_names(self.catalog, rows := self._labelled_train(), names, "the model")
            image = self.catalog.source(rows, names)
            log.info("Of %s, only the regions that the run held out are used.", image.name(0))
            return regions.source(image, held=True), []
        catalog, rows, warnings = self.scored_rows(split)
        found = catalog.targets.take(rows).names_in_use()
        if unnamed and not set(found) <= set(names):
            count = len(names)
            names = catalog.targets.names if len(catalog.targets.names) == count else found
            if all(column.origin == "place" for column in catalog.label_columns):
                names = sorted(names)  # as torchvision orders folders, with 10 before 2
            if len(names) != count:
                raise UserError(
                    f"The model's {count} classes have no names, and {catalog.listing.origin} has {len(names)}, "
                    "so they cannot be paired in order. Name them in a file beside the weights: FILE.json with "
                    '{"classes": [...]}.'
                )
            log.info("The model's classes have no names, so they are taken in the data's order: %s.", abbreviate(names))
        check_names(catalog, rows, names, "the model")
        return catalog.source(rows, names), warnings


def open_files(paths: Sequence[str], *, video: bool = False) -> Source:
    """Those files in that order, without labels. With `video`, a folder of frames counts as a file."""
    listing = list_files([os.fspath(path) for path in paths], video)
    return Catalog(listing, Classes.none(len(listing)), np.zeros(len(listing), np.uint8)).source()


def open_class_folders(
    root: str | Path, *, is_valid_file: Callable[[str], bool] | None = None, cache_dir: str | Path | None = None
) -> Source:
    """As torchvision reads it: every top-level folder is a class, whatever its name, and they are sorted."""
    index = index_files(root := existing(root), cache_dir)
    kinds = np.where(np.isin(index.kinds, (IMAGE, VIDEO)), index.kinds, LITTER)  # which is passed over
    if is_valid_file:
        kinds[:] = [IMAGE if is_valid_file(os.path.join(root, name)) else LITTER for name in index.names]
        if IMAGE not in kinds:
            raise UserError(f"is_valid_file accepts none of the {len(kinds):,} files in {root}. Check the filter.")
    listing = list_folder(root, index._replace(kinds=kinds), Reading(), labelled=False)
    classes = Classes.sorted_by_name(read_layout(listing.places, find_splits=False).classes, listing.place_of)
    return Catalog(listing, classes, np.zeros(len(listing), np.uint8)).source()
