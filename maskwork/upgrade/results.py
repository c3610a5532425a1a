"""A run's summary.json, whose version also stands for its .jsonl files, and its validation.json."""

from __future__ import annotations

import collections

from maskwork.upgrade.versions import Format, Record


def _with_confusion_cells(record: Record) -> None:
    rows = record.pop("confusion", [])
    record["confusion_cells"] = [[i, j, count] for i, row in enumerate(rows) for j, count in enumerate(row) if count]


def _with_a_target(record: Record) -> None:
    """Each sample was only marked right or wrong."""
    record["target"] = "labels" if "map" in record else "class"
    if outcomes := record.get("outcomes"):
        values, labels = [{"1": True, "0": False}.get(mark) for mark in outcomes["right"]], outcomes["labels"]
        metric = "exact_match" if labels is None else "top1"
        if labels and max(sizes := collections.Counter(labels).values()) >= 3 * min(sizes):
            metric = "balanced_accuracy"
        strata = labels if metric == "balanced_accuracy" else None
        outcomes.update(metric=metric, values=values, strata=strata, groups=None)


def _with_recall(record: Record) -> None:
    for own in record.get("per_class", {}).values():
        if "top1" in own:
            own["recall"] = own.pop("top1")


SUMMARY = Format(1)
VALIDATION = Format(4, {1: _with_confusion_cells, 2: _with_a_target, 3: _with_recall})
