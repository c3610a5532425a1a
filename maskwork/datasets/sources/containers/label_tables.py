"""Tables that lie among the images and label them: Hugging Face's `metadata` files and Roboflow's `_classes.csv`."""

from __future__ import annotations

import io
import json
import posixpath
import unicodedata
from typing import Any, Callable, Iterable, Sequence

from maskwork.datasets.sources.containers.archives.parquet import parquet_records
from maskwork.datasets.sources.containers.lists.table import MAX_BYTES, find_table
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.targets.columns import PATH_HEADINGS, Column, cell_text, plain_heading
from maskwork.errors import UserError
from maskwork.files import decode_text
from maskwork.wording import pluralise


def read_label_tables(
    tables: Iterable[tuple[str, Callable[[int], bytes]]],
    samples: Sequence[str],
    notes: list[str],
    are_needed: bool,
) -> list[Column]:
    """Each table comes as its path, and a way to read at most so many bytes. What is amiss is added to `notes`.
    A table that cannot be used is an error if the labels `are_needed`.

    Where several rows name one file, its cell is the list of their different cells.
    """
    row_of = {unicodedata.normalize("NFC", name): row for row, name in enumerate(samples)}
    cells: dict[str, dict[int, list[str]]] = {}
    separators: dict[str, str] = {}
    for table, read in tables:
        folder = posixpath.dirname(table)
        try:
            records, separator = _records(table, read)
            if records and "pixelvalue" in map(plain_heading, records[0]):  # it names the classes of masks
                continue
            names = _file_names(table, records)
            paths = (posixpath.normpath(posixpath.join(folder, name)) for name in names)
            rows = [row_of.get(unicodedata.normalize("NFC", path)) for path in paths]
            if all(row is None for row in rows):
                raise UserError(
                    f"{table} names only files that are not there, such as {names[0]!r}. Correct its paths."
                )
        except UserError as error:
            if are_needed and any(name.startswith(posixpath.join(folder, "")) for name in samples):
                raise UserError(f"{error} To do without that table, give --label_column folder.") from None
            notes.append(f"{error} Until then, that table is not read.")
            continue
        for row, record in zip(rows, records):
            if row is None or (table.endswith("_classes.csv") and record.pop("Unlabeled", "") == "1"):
                continue
            for heading, value in record.items():
                cells.setdefault(heading, {}).setdefault(row, []).append(cell_text(value))
                separators[heading] = separator
        if strays := [name for name, row in zip(names, rows) if row is None]:
            notes.append(f"Leaving out {pluralise(len(strays), 'row')} of {table} with no such file, as {strays[0]!r}.")
    return [
        Column.of(
            heading, map(_one_cell, map(found.get, range(len(samples)))), number=number, separator=separators[heading]
        )
        for number, (heading, found) in enumerate(cells.items(), 2)
    ]


def _one_cell(cells: list[str] | None) -> str | None:
    return None if cells is None else cells[0] if len(set(cells)) == 1 else cell_text(list(dict.fromkeys(cells)))


def _path_key(headings: Iterable[str]) -> str | None:
    """Hugging Face also takes any that ends in `_file_name`, as `image_file_name` does beside `mask_file_name`."""
    by_plain = {plain_heading(heading): heading for heading in headings}
    others = [name for name, heading in by_plain.items() if name.endswith("filename") and not has_mask_word(heading)]
    usual = ("filename", *PATH_HEADINGS, "imagefilename", *others)
    return next((by_plain[name] for name in usual if name in by_plain), None)


def _file_names(table: str, records: list[dict[str, Any]]) -> list[str]:
    """Which are taken out of the `records`."""
    if not records or (key := _path_key(records[0])) is None:
        raise UserError(f"{table} is empty, or has no column `file_name`. Correct or remove it.")
    return [cell_text(record.pop(key, "")).replace("\\", "/") for record in records]


def _records(name: str, read: Callable[[int], bytes]) -> tuple[list[dict[str, Any]], str]:
    """Also gives what separates the cells of a CSV file."""
    try:
        data = read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    if name.endswith(".parquet"):
        return parquet_records(io.BytesIO(data), name, len(data)), ""
    text = decode_text(data, name)
    if name.endswith(".jsonl"):
        lines = enumerate(text.split("\n"), 1)
        return [_json_record(line, f"{name}, line {at}") for at, line in lines if line.strip()], ""
    if not (
        table := find_table(text, name, lambda cell: 2 * bool(_path_key([cell]) or plain_heading(cell) == "pixelvalue"))
    ):
        return [], ""
    header, rows = table.first.cells, list(table.rest())
    if wide := next((row for row in rows if any(row.cells[len(header) :])), None):
        raise UserError(f"{name}, line {wide.line}: there are more cells than headings. Put quotes around them.")
    return [dict(zip(header, row.cells + [""] * len(header))) for row in rows], table.separator


def _json_record(line: str, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"{where} is not a JSON object. Correct or remove it.") from None
