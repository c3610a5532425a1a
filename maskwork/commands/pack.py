"""`maskwork pack`: copy a data set of images into tar shards."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from maskwork.config.resolving.execution import usable_cores
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.catalog import Catalog
from maskwork.datasets.sources.finding import Reading, read_catalog
from maskwork.datasets.sources.packs.reader import PackedFiles, read_pack
from maskwork.datasets.sources.packs.writer import write_pack
from maskwork.datasets.sources.splits import TRAIN, VALIDATION
from maskwork.errors import Problems, RunFailed
from maskwork.jobs.settings import load_settings


def pack(
    data_path: str,
    output: str,
    short_side: int | None = None,
    num_workers: int | None = None,
    cache_dir: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Pack any data set of image files into `output`, or finish doing so, and return a summary.

    With `short_side`, larger images are scaled down to it and stored as JPEG or, if they are deep or have other
    bands, as TIFF. Other files keep their bytes. `settings` name columns.
    """
    problems = Problems()
    if short_side is not None and short_side < 1:
        problems.add(f"--short_side is {short_side}. Give a size in pixels, such as 256, or leave it out.")
    if num_workers is not None and num_workers < 0:
        problems.add(f"--num_workers is {num_workers}. Give a count, or leave it out to use every core.")
    layout, folder = load_settings(LayoutSettings, settings, problems), Path(output).expanduser().absolute()
    beside = next(parent for parent in folder.parents if parent.is_dir())
    scratch = beside / f".{folder.name}.unpacked"  # made only for what cannot be read in place
    try:
        with problems.collect():
            catalog = read_catalog(data_path, Reading(False, cache_dir, layout, scratch))
        problems.raise_any()
        return _pack(catalog, folder, short_side, num_workers)
    finally:
        for copy in scratch.glob("members-*.bin"):
            copy.unlink()
        with contextlib.suppress(OSError):
            scratch.rmdir()


def _pack(catalog: Catalog, folder: Path, short_side: int | None, num_workers: int | None) -> dict[str, Any]:
    workers = usable_cores() if num_workers is None else max(num_workers, 1)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
            task = progress.add_task("Packing", total=len(catalog))
            write_pack(catalog, folder, short_side, workers, lambda count: progress.advance(task, count))
    except OSError as error:
        raise RunFailed(
            f"Cannot write {folder}: {error.strerror}. Once that is put right, the same command goes on from here."
        ) from None

    store = read_pack(folder).store
    assert isinstance(store, PackedFiles)
    bad_rows = sorted(map(int, store.header["bad_files"]))
    return {
        "output": str(folder),
        "samples": len(catalog),
        "train": len(catalog.rows(TRAIN)),
        "validation": len(catalog.rows(VALIDATION)),
        "classes": len(catalog.classes_in(np.arange(len(catalog)))),
        "short_side": short_side,
        "shards": len(store.header["shards"]),
        "bytes": sum(shard["bytes"] for shard in store.header["shards"]),
        "bad_count": len(bad_rows),
        "bad_files": [catalog.path(row) for row in bad_rows],
    }
