"""From one container, or a folder of them, to a catalog."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.catalog import Catalog, number_classes
from maskwork.datasets.sources.containers.contents import Contents, cached
from maskwork.datasets.sources.containers.members import Members
from maskwork.datasets.sources.containers.parquet import scan_parquet
from maskwork.datasets.sources.containers.tars import scan_tar
from maskwork.datasets.sources.containers.zips import scan_zip
from maskwork.datasets.sources.names import PARQUET, TAR, ZIP, Names, kind_of
from maskwork.datasets.sources.splits import TRAIN, UNUSED, named_split, read_layout
from maskwork.errors import UserError
from maskwork.files import cache_folder

log = logging.getLogger(__name__)

_SCANNERS = {PARQUET: scan_parquet, TAR: scan_tar, ZIP: scan_zip}


def read_containers(
    root: Path, names: Sequence[str], layout: LayoutSettings, cache_dir: str | Path | None, scratch: Path | None
) -> Catalog:
    """`names` are relative to `root`, which is itself the container if the one name is empty.

    What cannot be read where it lies is copied into `scratch`, or refused if there is none.
    """
    parts = [_contents(root / name, layout, cache_dir, scratch) for name in names]
    counts = [len(part.names) for part in parts]
    if not sum(counts):
        raise UserError(f"{root / names[0]} holds no images. Give other data.")
    for note in dict.fromkeys(note for part in parts for note in part.notes):
        log.info("%s", note)
    rows = np.concatenate([part.rows for part in parts])
    splits = np.maximum(rows[:, -1], np.repeat(_splits_by_name(names, layout.find_splits), counts)).astype(np.uint8)
    classes, labels = _labels(names, parts, layout.find_splits)
    files = [part.copy or str(root / name) for name, part in zip(names, parts)]
    store = Members(str(root), files, np.arange(len(parts), dtype=np.int32).repeat(counts), rows)
    members = Names.of(
        os.path.join(name, part.names[row]) for name, part in zip(names, parts) for row in range(len(part.names))
    )
    return Catalog(store, members, classes, labels, splits, parts[0].unlabelled)


def _contents(path: Path, layout: LayoutSettings, cache_dir: str | Path | None, scratch: Path | None) -> Contents:
    kind, key = kind_of(path.name), repr((os.path.realpath(path), dict(layout)))
    name = f"members-{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}"
    folder = cache_folder(cache_dir) if kind == PARQUET else scratch
    scan = functools.partial(_SCANNERS[kind], path, layout, folder and folder / f"{name}.bin")
    try:
        return cached(path, cache_folder(cache_dir) / f"{name}.npz", scan)
    except OSError as error:
        cure = f" If {folder} has no room for a copy, choose another place with --cache_dir." if kind == PARQUET else ""
        raise UserError(f"Cannot read {path}: {error.strerror or error}.{cure}") from None


def _splits_by_name(names: Sequence[str], find_splits: bool) -> list[int]:
    """As in `train-00001.tar` or `test/0.parquet`. Beside a training split, files that name none are not used."""
    found = [
        next((named.split for part in reversed(name.split("/")) if find_splits and (named := named_split(part))), None)
        for name in names
    ]
    return [(UNUSED if TRAIN in found else TRAIN) if split is None else split for split in found]


def _labels(names: Sequence[str], parts: Sequence[Contents], find_splits: bool) -> tuple[list[str], np.ndarray]:
    """Where no container has classes of its own, its folder is its class, or else its name, as in cat.zip."""
    if not any(part.classes for part in parts):
        stems = [name.rpartition("/")[2].partition(".")[0] for name in names]
        are_shards = len({re.sub(r"\d", "", stem) for stem in stems}) == 1 or any(map(named_split, stems))
        by_stem = not are_shards or all(re.fullmatch(r"n\d{8}", stem) for stem in stems)  # ImageNet's
        places = [(*name.split("/")[:-1], *([stem] if by_stem else [])) for name, stem in zip(names, stems)]
        classes, numbers = number_classes(read_layout(places, find_splits).classes)
        if len(classes) > 1:
            log.info("Labels: the files hold none, so their own names or folders are taken, which is a guess.")
            return classes, numbers.repeat([len(part.names) for part in parts])
    classes, numbers = number_classes([name for part in parts for name in (*part.classes, "")])
    ends = np.cumsum([len(part.classes) + 1 for part in parts])
    own = [numbers[end - len(part.classes) - 1 : end][part.column("label")] for part, end in zip(parts, ends)]
    return classes, np.concatenate(own)
