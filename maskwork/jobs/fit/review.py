"""What a person should look at: labels that may be wrong, and near-duplicates that matter."""

from __future__ import annotations

import bisect
import itertools
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from maskwork.core.measure.near_duplicates import Pairs
from maskwork.datasets.sources.base import Source
from maskwork.spreadsheets import write_csv

ACROSS_SPLITS, ACROSS_GROUPS = "near-duplicate in another split", "near-duplicate in another group"
OTHER_LABEL, WRONG_LABEL = "near-duplicate with another label", "label may be wrong"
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


def duplicates_that_matter(sources: Mapping[str, Source], pairs: Pairs) -> Iterator[Duplicate]:
    """`pairs` number the samples of all `sources`, of which the first is the training split."""
    splits, starts = list(sources), [0, *itertools.accumulate(map(len, sources.values()))]

    def sample(row: int) -> Sample:
        which = bisect.bisect_right(starts, row) - 1
        return Sample(splits[which], sources[splits[which]], row - starts[which])

    for first, second in zip(map(sample, pairs.first.tolist()), map(sample, pairs.second.tolist())):
        labels, groups = [one.source.targets.text(one.at) for one in (first, second)], first.source.groups
        if first.split != second.split:
            yield Duplicate(ACROSS_SPLITS, first, second)
        elif all(labels) and labels[0] != labels[1]:
            yield Duplicate(OTHER_LABEL, first, second)
        elif groups is not None and first.split == splits[0] and groups[first.at] != groups[second.at]:
            yield Duplicate(ACROSS_GROUPS, first, second)


def write_review(path: Path, mistakes: Sequence[Mapping[str, Any]], duplicates: Sequence[Duplicate]) -> None:
    rows = [{**mistake, "reason": WRONG_LABEL, "split": "train"} for mistake in mistakes]
    rows += [
        {**first.as_record(), "reason": reason, **{f"other_{key}": text for key, text in second.as_record().items()}}
        for reason, first, second in duplicates
    ]
    cells = [[round(c, 4) if isinstance(c := row.get(key, ""), float) else c for key in _HEADER] for row in rows]
    write_csv(path, _HEADER, cells, all(str(cell).isascii() for row in cells for cell in row))
