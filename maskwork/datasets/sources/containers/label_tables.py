"""Tables that lie among the images and label them: Hugging Face's `metadata` files and Roboflow's `_classes.csv`."""

from __future__ import annotations

import io
import json
import posixpath
import unicodedata
from typing import Any, Callable, Iterable, Sequence

from maskwork.datasets.sources.containers.archives.parquet import parquet_records
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES, find_table
from maskwork.datasets.targets.columns import PATH_HEADINGS, Column, cell_text, plain_heading
from maskwork.errors import UserError
from maskwork.files import decode_text
from maskwork.wording import pluralise


def read_label_tables(
    tables: Iterable[tuple[str, Callable[[int], bytes]]], samples: Sequence[str], notes: list[str]
) -> list[Column]:
    """Each table comes as its path, and a way to read at most so many bytes. What is amiss is added to `notes`.

    Where several rows name one file, its cell is the list of their different cells.
    """
    row_of = {unicodedata.normalize("NFC", name): row for row, name in enumerate(samples)}
    cells: dict[str, dict[int, list[str]]] = {}
    for table, read in tables:
        try:
            records = _records(table, read(MAX_BYTES + 1))
        except UserError as error:  # the images may not need it
            notes.append(f"{error} Until then, that table is not read.")
            continue
        if not records or (key := _path_key(records[0])) is None:
            notes.append(f"{table} has no column `file_name`, so it is not read.")
            continue
        strays = []
        for record in records:
            name = cell_text(record.pop(key, "")).replace("\\", "/")
            path = posixpath.normpath(posixpath.join(posixpath.dirname(table), name))
            if (row := row_of.get(unicodedata.normalize("NFC", path))) is None:
                strays.append(name)
                continue
            if table.endswith("_classes.csv") and record.pop("Unlabeled", "") == "1":
                continue
            for heading, value in record.items():
                cells.setdefault(heading, {}).setdefault(row, []).append(cell_text(value))
        if strays:
            notes.append(f"Leaving out {pluralise(len(strays), 'row')} of {table} with no such file, as {strays[0]!r}.")
    return [
        Column.of(heading, (_one_cell(found.get(row)) for row in range(len(samples))), number=number)
        for number, (heading, found) in enumerate(cells.items(), 2)
    ]


def _one_cell(cells: list[str] | None) -> str | None:
    return None if cells is None else cells[0] if len(set(cells)) == 1 else cell_text(list(dict.fromkeys(cells)))


def _path_key(headings: Iterable[str]) -> str | None:
    by_plain = {plain_heading(heading): heading for heading in headings}
    return next((by_plain[name] for name in ("filename", *PATH_HEADINGS) if name in by_plain), None)


def _records(name: str, data: bytes) -> list[dict[str, Any]]:
    if len(data) > MAX_BYTES:
        raise UserError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    if name.endswith(".parquet"):
        return parquet_records(io.BytesIO(data), name, len(data))
    text = decode_text(data, name)
    if name.endswith(".jsonl"):
        return [_json_record(line, f"{name}, line {at}") for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not (table := find_table(text, name, lambda cell: 2 if _path_key([cell]) else 0)):
        return []
    header, rows = table.first.cells, list(table.rest())
    if wide := next((row for row in rows if any(row.cells[len(header) :])), None):
        raise UserError(f"{name}, line {wide.line}: there are more cells than headings. Put quotes around them.")
    return [dict(zip(header, row.cells + [""] * len(header))) for row in rows]


def _json_record(line: str, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"{where} is not a JSON object. Correct or remove it.") from None
