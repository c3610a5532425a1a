"""What a person should look at: labels that may be wrong, near-duplicates, families, and the folds' predictions."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from maskwork.core.models.spec import Architecture
from maskwork.datasets.sources.base import Source
from maskwork.datasets.sources.links.sets import NO_PAIRS, sets_of
from maskwork.datasets.sources.reading.spelled import group_names
from maskwork.datasets.sources.split_names import SPLIT_NAMES
from maskwork.jobs.fit.data import FitData
from maskwork.jobs.fit.families import Alike
from maskwork.jobs.fit.head import Fitted
from maskwork.jobs.prepare.pixels import seen_by
from maskwork.spreadsheets import write_csv

ACROSS_SPLITS = "near-duplicate in another split"
OTHER_LABEL, WRONG_LABEL = "near-duplicate with another label", "label may be wrong"
_SHOWN = 8  # families, and samples of each
_HEADER = ("path", "label", "reason", "predicted", "probability", "split", "other_path", "other_label", "other_split")


class Sample(NamedTuple):
    split: str
    source: Source
    at: int

    def as_record(self) -> dict[str, Any]:
        return {"path": self.source.name(self.at), "label": self.source.targets.text(self.at), "split": self.split}


class Duplicate(NamedTuple):
    reason: str
    first: Sample
    second: Sample


def duplicates_that_matter(data: FitData, alike: Alike | None, known: Architecture) -> list[Duplicate]:
    if not (data.division and (links := data.division.catalog.links)):
        return []
    catalog, found = data.division.catalog, []
    source = seen_by(known, catalog.source())
    pairs = np.hstack([links.copies, np.sort(data.rows[alike.copies], axis=0) if alike else NO_PAIRS])
    for pair in np.unique(pairs, axis=1).T.tolist():
        first, second = (
            Sample(SPLIT_NAMES[catalog.splits[row]], source, row) for row in sorted(pair, key=catalog.splits.item)
        )
        if first.split != second.split:
            found.append(Duplicate(ACROSS_SPLITS, first, second))
        elif len(labels := set(map(source.targets.text, pair))) > 1 and all(labels):
            found.append(Duplicate(OTHER_LABEL, first, second))
    return found


def families_in(alike: Alike | None, train: Source) -> list[list[Sample]]:
    """Some to show, from the largest to the smallest."""
    if not (alike and alike.plain):
        return []
    firsts, sizes = np.unique(sets := alike.sets[: len(train)], return_counts=True)
    firsts = firsts[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]]
    members = (np.flatnonzero(sets == first)[:_SHOWN] for first in firsts[:: -(-len(firsts) // _SHOWN)])
    return [[Sample("train", train, at) for at in own.tolist()] for own in members]


def write_review(path: Path, mistakes: Sequence[Mapping[str, Any]], duplicates: Sequence[Duplicate]) -> None:
    rows = [{**mistake, "reason": WRONG_LABEL, "split": "train"} for mistake in mistakes]
    rows += [
        {**first.as_record(), "reason": reason, **{f"other_{key}": text for key, text in second.as_record().items()}}
        for reason, first, second in duplicates
    ]
    cells = [[round(c, 4) if isinstance(c := row.get(key, ""), float) else c for key in _HEADER] for row in rows]
    write_csv(path, _HEADER, cells, all(str(cell).isascii() for row in cells for cell in row))


def write_folds(path: Path, fitted: Fitted, data: FitData) -> None:
    """A row for each sample that was scored. Linked samples have the group of the first, or else one number."""
    scorer, source, is_scored = fitted.scorer, fitted.scorer.source, fitted.folds >= 0
    sets, catalog = sets_of(source.groups, len(source)), data.division and data.division.catalog
    groups = (np.unique(sets, return_inverse=True)[1] + 1).tolist()
    if catalog and catalog.groups and not catalog.regions:
        groups = list(map(group_names(catalog).__getitem__, data.rows[sets].tolist()))
    indices, folds = fitted.rows[is_scored].tolist(), fitted.folds[is_scored].tolist()
    starts = [[source.name(at), source.targets.text(at), fold + 1, groups[at]] for at, fold in zip(indices, folds)]
    header = ["path", "label", "fold", "group", *scorer.cells(indices[0])]
    rows = ([*start, *scorer.cells(at).values()] for at, start in zip(indices, starts))
    write_csv(path, header, rows, all(str(cell).isascii() for row in (header, *starts) for cell in row))
