"""A Parquet file of encoded images, as Hugging Face's `datasets` writes them.

One value cannot be read without its page, so the images are copied once into a flat file in the cache.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import re
from pathlib import Path
from typing import IO, Any

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.columns import (
    MOST_VALUES,
    PATH_HEADINGS,
    find_columns,
    heading,
    named_column,
)
from maskwork.datasets.sources.containers.contents import Contents, check_members, contents_of
from maskwork.datasets.sources.tags import joined
from maskwork.errors import UserError, some
from maskwork.files import atomic_path
from maskwork.lazy import is_installed

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 64


def scan_parquet(path: Path, layout: LayoutSettings, copy: Path | None) -> Contents:
    if not is_installed("pyarrow"):
        raise UserError(f"{path} is Parquet, which needs pyarrow. Install it with `pip install 'maskwork[parquet]'`.")
    import pyarrow
    import pyarrow.parquet

    assert copy
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20) as file:
            return _scan(file, path, layout, copy)
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {path} ({str(error).rstrip('.')}). Copy or download it again.") from None


def _scan(file: Any, path: Path, layout: LayoutSettings, copy: Path) -> Contents:
    check_members(file.metadata.num_rows, path)
    header, image = file.schema_arrow.names, _image_column(file.schema_arrow, layout.path_column, path)
    cells = _plain_columns(file, image, layout.multi_label)
    values = {column: list(dict.fromkeys(texts))[:MOST_VALUES] for column, texts in cells.items()}
    columns = find_columns(str(path), header, values, layout)
    if columns.label is not None and columns.label not in cells:
        raise UserError(
            f"The column {header[columns.label]!r} of {path} holds no labels. "
            "Give another --label_column or, for lists, --multi_label."
        )
    rows = range(file.metadata.num_rows)
    try:
        splits = [columns.split_of(functools.partial(_cell, cells, row)) for row in rows]
    except KeyError as error:
        raise UserError(f"{path} has the split {error}. Use train, validation or test, or --no_find_splits.") from None
    log.info("Copying the images of %s to %s, once, so that they can be read at random.", path.name, copy.parent)
    with atomic_path(copy) as partial, open(partial, "wb") as out:
        names, spans = _copy_images(file, header[image], path, out)
    classes = [columns.label_of(functools.partial(_cell, cells, row)) for row in rows]
    found = contents_of(names, spans, classes, splits, columns.notes)
    return found._replace(unlabelled=columns.unlabelled, copy=str(copy))


def _cell(cells: dict[int, list[str]], row: int, column: int) -> str:
    return cells[column][row]


def _image_column(schema: Any, given: str | None, path: Path) -> int:
    def holds_bytes(kind: Any) -> bool:
        return "binary" in str(kind) and str(kind).startswith(("struct<bytes", "struct<path", "binary", "large_binary"))

    able = [column for column, kind in enumerate(schema.types) if holds_bytes(kind)]
    if given:
        chosen = [named_column("path_column", given, schema.names, len(schema), str(path))]
    else:
        chosen = [column for column in able if heading(schema.names[column]) in PATH_HEADINGS] or able
    if len(chosen) > 1:
        listed = some([repr(schema.names[column]) for column in chosen])
        raise UserError(f"{path} has images in the columns {listed}. Name one with --path_column.")
    if not chosen or chosen[0] not in able:
        raise UserError(
            f"{path} has no encoded images{f' in {given!r}' if given else ''}. Save a table of paths as .csv."
        )
    return chosen[0]


def _plain_columns(file: Any, image: int, with_lists: bool) -> dict[int, list[str]]:
    """The columns of numbers and text, as text. Hugging Face's class numbers become their names."""
    schema, features = file.schema_arrow, {}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    cells = {}
    for column, (name, kind) in enumerate(zip(schema.names, schema.types)):
        if column != image and not kind.num_fields and "binary" not in str(kind):
            found = file.read([name]).column(0).to_pylist()
            if isinstance(features.get(name), dict) and (classes := features[name].get("names")):
                found = list(map(dict(enumerate(classes)).get, found))  # -1 marks a sample without a label
            cells[column] = ["" if value is None else str(value) for value in found]
        elif with_lists and re.fullmatch(r"(large_)?list<\w+: (u?int\d+|(large_)?string)>", str(kind)):
            inner = features.get(name) or {}
            inner = inner[0] if isinstance(inner, list) else inner.get("feature", {})
            named = dict(enumerate(inner.get("names", ())))
            lists = file.read([name]).column(0).to_pylist()
            cells[column] = ["" if one is None else joined(named.get(label, label) for label in one) for one in lists]
    return cells


def _copy_images(file: Any, column: str, path: Path, out: IO[bytes]) -> tuple[list[str], list[tuple[int, int]]]:
    names: list[str] = []
    spans = []
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column]):
        for value in batch.column(0).to_pylist():
            data, name = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, None)
            if data is None and name and (path.parent / name).is_file():  # stored beside the table
                data = (path.parent / name).read_bytes()
            names.append(f"{len(names)}/{Path(name).name}" if name else str(len(names)))
            spans.append((out.tell(), out.write(data or b"")))
    return names, spans
