"""A Parquet file of encoded images, as Hugging Face's `datasets` writes them.

One value cannot be read without its page, so the images are copied once into a flat file in the cache.
"""

from __future__ import annotations

import contextlib
import json
import logging
from pathlib import Path
from typing import IO, Any, Iterator

import numpy as np

from maskwork.datasets.sources.containers.archives.contents import Contents, Expansion, as_spans, check_members
from maskwork.datasets.sources.containers.listing import Books
from maskwork.datasets.sources.names import Names
from maskwork.datasets.targets.columns import PATH_HEADINGS, Column, cell_text, column_number, plain_heading
from maskwork.errors import UserError
from maskwork.files import atomic_path
from maskwork.lazy import is_installed
from maskwork.wording import abbreviate

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_BYTES = 64, 2**28  # in hand at once


@contextlib.contextmanager
def _opened(source: Path | IO[bytes], name: str) -> Iterator[Any]:
    if not is_installed("pyarrow"):
        raise UserError(f"{name} is Parquet, which needs pyarrow. Install it with `pip install 'maskwork[parquet]'`.")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source, buffer_size=2**20) as file:
            check_members(file.metadata.num_rows, name)
            yield file
    except pyarrow.ArrowException as error:
        raise UserError(f"Cannot read {name} ({str(error).rstrip('.')}). Copy or download it again.") from None


def _records(file: Any, columns: list[str], name: str, size: int, copy: Path | None) -> Iterator[dict[str, Any]]:
    """Any row may be as large as its whole group is when stored, since a value that repeats is stored once."""
    stored, unpacked = Expansion(name, size), Expansion(name, size, copy)
    for number in range(file.metadata.num_row_groups):
        group = file.metadata.row_group(number)
        chunks = [group.column(at) for at in range(group.num_columns)]
        weight = sum(chunk.total_uncompressed_size + max(0, chunk.num_values - group.num_rows) for chunk in chunks)
        stored.add(weight)
        rows = max(1, min(_MOST_ROWS, _MOST_BYTES // max(1, weight)))
        for batch in file.iter_batches(rows, [number], columns):
            unpacked.add(batch.nbytes)
            yield from batch.to_pylist()


def parquet_records(source: IO[bytes], name: str, size: int) -> list[dict[str, Any]]:
    with _opened(source, name) as file:
        return list(_records(file, file.schema_arrow.names, name, size, None))


def scan_parquet(path: Path, path_column: str | None, copy: Path) -> Contents:
    with _opened(path, str(path)) as file:
        schema = file.schema_arrow
        image = schema.names[_image_column(schema, path_column, path)]
        cells: dict[str, list[str]] = {f.name: [] for f in schema if "binary" not in str(f.type)}
        names: list[str] = []
        spans = []
        log.info("Copying the images of %s to %s, once, so that they can be read at random.", path.name, copy.parent)
        with atomic_path(copy) as partial, open(partial, "wb") as out:
            for record in _records(file, [image, *cells], str(path), path.stat().st_size, copy):
                value = record[image]
                data, name = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, None)
                if data is None and name and (path.parent / name).is_file():  # stored beside the table
                    data = (path.parent / name).read_bytes()
                names.append(f"{len(names)}/{Path(name).name}" if name else str(len(names)))
                spans.append((out.tell(), out.write(data or b"")))
                for heading, own in cells.items():
                    own.append(cell_text(record[heading]))
    columns = [
        Column.of(heading, cells[heading], number=number, class_names=_class_names(schema, heading))
        if heading in cells
        else Column(heading, [], np.full(len(names), -1, np.int32), number, "paths")
        for number, heading in enumerate(schema.names, 1)
        if heading != image
    ]
    books, folders = Books("row", len(names)), Column.of("", [""] * len(names))
    return Contents(
        Names.of(names), as_spans(spans), columns, books, np.zeros(len(names), bool), folders, [], "", str(copy)
    )


def _image_column(schema: Any, given: str | None, path: Path) -> int:
    def holds_bytes(kind: Any) -> bool:
        return "binary" in str(kind) and str(kind).startswith(("struct<bytes", "struct<path", "binary", "large_binary"))

    able = [column for column, kind in enumerate(schema.types) if holds_bytes(kind)]
    if given:
        chosen = [column_number("path_column", given, schema.names, len(schema), str(path))]
    else:
        chosen = [column for column in able if plain_heading(schema.names[column]) in PATH_HEADINGS] or able
    if len(chosen) > 1:
        listed = abbreviate([repr(schema.names[column]) for column in chosen])
        raise UserError(f"{path} has images in the columns {listed}. Name one with --path_column.")
    if not chosen or chosen[0] not in able:
        raise UserError(
            f"{path} has no encoded images{f' in {given!r}' if given else ''}. Save a table of paths as .csv."
        )
    return chosen[0]


def _class_names(schema: Any, heading: str) -> tuple[str, ...]:
    """Hugging Face's, of a column of numbers or of lists of them."""
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][heading]
        if schema.field(heading).type.num_fields:
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return tuple(map(str, feature["names"]))
    return ()
