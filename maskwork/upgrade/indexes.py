"""The .npz files: a pack's index, a run's manifest, and caches. A record holds both the header and the arrays."""

from __future__ import annotations

import numpy as np

from maskwork.datasets.targets.columns import group_name, in_class_order
from maskwork.upgrade.versions import Format, Record


def _pack_with_columns(pack: Record) -> None:
    """It kept only its classes, which were sorted by name. The receipts of an unfinished pack have none."""
    if "labels" in pack:
        classes = in_class_order(pack["classes"])
        number = {name: at for at, name in enumerate(classes)}
        cells = np.array([*(number.get(name, -1) for name in pack["classes"]), -1], np.int32)[pack["labels"]]
        values = list(map(str, range(len(classes))))
        column = {"heading": "folder", "values": values, "origin": "place", "class_names": classes}
        pack.update(columns=[column] if classes else [], cells=cells if classes else cells[:0], settings={})


def _manifest_without_contents(manifest: Record) -> None:
    """It had only the samples and their roles. The rest is `recovered` from the data."""
    manifest["listed"] = ""
    del manifest["reader"]
    marks, nothing = filter(None, map(group_name, manifest.pop("trained_groups"))), np.zeros(0, np.uint8)
    manifest.update(marks=sorted(marks), earlier_marks=[], thumbnails=nothing, earlier_thumbnails=nothing)
    manifest["sets"] = np.arange(len(manifest["roles"]))


PACK = Format(4, {2: _pack_with_columns}, "version")
MANIFEST = Format(3, {1: _manifest_without_contents, 2: lambda manifest: manifest.update(regions=None)}, "version")
CACHE = Format(2, key="version")  # one that cannot be read is made again
