"""`maskwork pack`: copy a data set of images into tar shards."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from maskwork.config.resolving.limits import usable_cores
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.packs.reader import PackedFiles, list_pack
from maskwork.datasets.sources.packs.writer import write_pack
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TRAIN, VALIDATION
from maskwork.errors import Problems, RunFailed, UserError
from maskwork.files import cache_folder, scratch_folder
from maskwork.jobs.prepare.settings import load_settings, reading_of

_KEPT: tuple[str, ...] = ("label_column", "group_column", "group_pattern", "uncertain", "missing_values")
_KEPT += ("empty_labels", "spellings", "decimal_mark", "outliers")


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
    if layout.has_masks:
        raise UserError("A pack cannot hold masks. Train on the files, or on a zip file or tar shards that have both.")
    beside = next(parent for parent in folder.parents if parent.is_dir())
    # For what cannot be read in place. The output may be a mounted drive in a folder that is read-only.
    with scratch_folder(beside if os.access(beside, os.W_OK) else cache_folder(cache_dir)) as scratch:
        with problems.collect():
            catalog = read_catalog(
                data_path, reading_of(layout, video=False)._replace(cache_dir=cache_dir, scratch=scratch)
            )
        problems.raise_any()
        layout = catalog.listing.with_own_settings(layout)
        kept = {name: value for name, value in layout if name in _KEPT and value is not None}
        workers = usable_cores() if num_workers is None else num_workers
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        try:
            with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
                advance = functools.partial(progress.advance, progress.add_task("Packing", total=len(catalog)))
                write_pack(catalog, kept, folder, short_side, max(workers, 1), advance)
        except OSError as error:
            raise RunFailed(
                f"Cannot write {folder}: {error.strerror}. Once that is put right, the same command goes on from here."
            ) from None
    header = cast(PackedFiles, list_pack(folder).store).header
    bad_rows = sorted(map(int, header["bad_files"]))
    return {
        "output": str(folder),
        "samples": len(catalog),
        "train": len(catalog.rows(TRAIN)),
        "validation": len(catalog.rows(VALIDATION)),
        "classes": len(catalog.targets.names_in_use()),
        "short_side": short_side,
        "shards": len(header["shards"]),
        "bytes": sum(shard["bytes"] for shard in header["shards"]),
        "bad_count": len(bad_rows),
        "bad_files": [catalog.path(row) for row in bad_rows],
    }
