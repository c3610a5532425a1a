"""Writing packs. Each finished shard leaves a receipt, so an interrupted run goes on from the last one."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import shutil
import tarfile
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from maskwork.datasets.draws import Draws
from maskwork.datasets.sources.base import fingerprint
from maskwork.datasets.sources.containers.archives.contents import column_arrays
from maskwork.datasets.sources.index_file import read_archive, write_archive
from maskwork.datasets.sources.packs.reader import INDEX_NAME, UNFINISHED_NAME, is_pack
from maskwork.datasets.sources.packs.samples import PackedSample, prepare_samples
from maskwork.datasets.sources.reading.catalog import Catalog
from maskwork.datasets.sources.split_names import TRAIN, UNUSED, VALIDATION
from maskwork.datasets.targets.classes import Classes
from maskwork.errors import UserError
from maskwork.files import atomic_path, clear_leftovers, locked
from maskwork.upgrade.indexes import PACK

log = logging.getLogger(__name__)

SHARD_SAMPLES = 5000
SHARD_BYTES = 2**29
_SHARD_PREFIXES = {TRAIN: "train", VALIDATION: "validation", UNUSED: "other"}


def write_pack(
    catalog: Catalog,
    settings: dict[str, Any],
    output: Path,
    short_side: int | None,
    num_workers: int,
    advance: Callable[[int], None],
) -> None:
    """Make or finish the pack in `output`. `settings` say how its columns are to be read.

    `advance` is told of each further count of samples done.
    """
    variant = catalog.listing.store.variant + (f"short side {short_side};" if short_side else "")
    groups = np.minimum(catalog.splits, UNUSED)  # test samples lie among the others
    labels = catalog.targets.numbers if isinstance(catalog.targets, Classes) else catalog.targets.identity()
    origin = fingerprint(catalog.listing.names.keys, labels, groups, catalog.targets.names, variant)
    with _claimed(output, origin) as work:
        if not (output / INDEX_NAME).exists():
            # Shards are shuffled for readers that stream them. The index restores the catalog's order.
            order, shards = np.lexsort((Draws("pack").bits(len(catalog))[0], groups)), {}
            for split, prefix in _SHARD_PREFIXES.items():
                rows, number = order[groups[order] == split], 0
                while len(rows):
                    path = output / f"{prefix}-{number:06d}.tar"
                    if receipt := _receipt_of(path, work, int(rows[0])):
                        advance(len(receipt["sizes"]))
                    else:
                        samples = prepare_samples(catalog, rows[:SHARD_SAMPLES], short_side, num_workers)
                        with contextlib.closing(samples):
                            receipt = _write_shard(path, catalog, samples, advance)
                        write_archive(work / f"{path.stem}.npz", PACK, receipt)
                    shards[path.name], rows, number = receipt, rows[len(receipt["sizes"]) :], number + 1
            _write_index(output, catalog, order, shards, {"variant": variant, "origin": origin, "settings": settings})


@contextlib.contextmanager
def _claimed(output: Path, origin: str) -> Iterator[Path]:
    """The folder for receipts, once `output` is known to be free or to hold this same pack. It goes on success."""
    if output.exists() and not is_pack(output) and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not a pack. Give a new or empty folder as --output.")
    work = output / UNFINISHED_NAME
    plan = work / "plan.npz"
    _check_origin(output / INDEX_NAME, origin, output)
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock", output):
        _check_origin(plan, origin, output)
        write_archive(plan, PACK, {"origin": origin})
        clear_leftovers(output)
        yield work
    shutil.rmtree(work)


def _check_origin(archive: Path, origin: str, output: Path) -> None:
    if archive.exists() and read_archive(archive, PACK, {})[0].get("origin") != origin:
        raise UserError(
            f"{output} holds a pack of other files or with another --short_side. Delete it, or give another --output."
        )


def _write_shard(
    path: Path, catalog: Catalog, samples: Iterator[PackedSample], advance: Callable[[int], None]
) -> dict[str, Any]:
    """Take samples until they end or the shard is full, and give its receipt."""
    rows, offsets, sizes, bad_files = [], [], [], {}
    labels = _classes(catalog).numbers
    with atomic_path(path) as partial, tarfile.open(partial, "w", format=tarfile.USTAR_FORMAT) as tar:
        for row, data, suffix, problem in samples:
            rows.append(row)
            offsets.append(tar.offset + tarfile.BLOCKSIZE)
            sizes.append(len(data))
            if problem:
                log.warning("%s", problem)
                bad_files[str(row)] = problem
            else:
                _add(tar, f"{row:09d}.{suffix}", data)
                _add(tar, f"{row:09d}.json", json.dumps({"path": catalog.listing.names[row]}).encode())
                if labels[row] >= 0:
                    _add(tar, f"{row:09d}.cls", str(labels[row]).encode())
            advance(1)
            if tar.offset >= SHARD_BYTES:
                break
    spans = {"offsets": np.array(offsets, np.int64), "sizes": np.array(sizes, np.int64)}
    return {"first_row": rows[0], "bytes": path.stat().st_size, "bad_files": bad_files, **spans}


def _classes(catalog: Catalog) -> Classes:
    """For other programs. maskwork reads the columns."""
    return catalog.targets if isinstance(catalog.targets, Classes) else Classes.none(len(catalog))


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def _receipt_of(shard: Path, work: Path, first_row: int) -> dict[str, Any] | None:
    """If the shard was finished, and is still as it was then."""
    with contextlib.suppress(UserError, OSError, KeyError):
        receipt = read_archive(work / f"{shard.stem}.npz", PACK, {})[0]
        if (receipt["first_row"], receipt["bytes"]) == (first_row, shard.stat().st_size):
            return receipt
    return None


def _write_index(
    output: Path, catalog: Catalog, order: np.ndarray, shards: dict[str, dict[str, Any]], about: dict[str, Any]
) -> None:
    bad_files = {row: problem for receipt in shards.values() for row, problem in receipt["bad_files"].items()}
    if len(bad_files) == len(catalog):
        for name in shards:  # so that the same command tries again
            (output / name).unlink()
        raise UserError(f"None of the {len(catalog)} files can be read. {next(iter(bad_files.values()))}")
    (columns, cells), classes, position = column_arrays(catalog.listing.columns), _classes(catalog), np.argsort(order)
    files = [{"name": name, "bytes": receipt["bytes"]} for name, receipt in shards.items()]
    header = {**about, "classes": classes.names, "columns": columns, "shards": files, "bad_files": bad_files}
    labels = {"labels": classes.numbers, "cells": cells, "splits": catalog.splits}
    spans = {key: np.concatenate([one[key] for one in shards.values()])[position] for key in ("offsets", "sizes")}
    counts = [len(receipt["sizes"]) for receipt in shards.values()]
    spans["shards"] = np.arange(len(shards), dtype=np.int32).repeat(counts)[position]
    write_archive(output / INDEX_NAME, PACK, header, catalog.listing.names.to_arrays(), labels, spans)
