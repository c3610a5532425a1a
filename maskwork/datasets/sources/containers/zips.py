"""A zip file of folders."""

from __future__ import annotations

import contextlib
import os
import zipfile
from pathlib import Path

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.contents import (
    DEFLATED_IN_ZIP,
    IN_ZIP,
    Contents,
    by_folders,
    check_members,
    contents_of,
)
from maskwork.datasets.sources.names import pictures_among
from maskwork.errors import UserError
from maskwork.files import atomic_path

_FORMS = {zipfile.ZIP_STORED: IN_ZIP, zipfile.ZIP_DEFLATED: DEFLATED_IN_ZIP}
_ENCRYPTED, _UTF_8 = 0x1, 0x800


def scan_zip(path: Path, layout: LayoutSettings, copy: Path | None) -> Contents:
    """What is compressed in another way than usual needs a `copy`."""
    check_members(_stated_members(path), path)
    try:
        with zipfile.ZipFile(path) as file:
            members = {_name(member): member for member in file.infolist() if not member.is_dir()}
            names, note = pictures_among(list(members))
            names.sort(key=lambda name: (name.split("/")[:-1], name))  # as a folder is read
            if any(members[name].flag_bits & _ENCRYPTED for name in names):
                raise UserError(f"{path} has a password. Unpack it first.")
            in_place = all(members[name].compress_type in _FORMS for name in names)
            chosen = [members[name] for name in names]
            spans = [_span(member) for member in chosen] if in_place else _copied(file, chosen, copy)
    except (zipfile.BadZipFile, NotImplementedError, EOFError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy it again, or unpack it with another program.") from None
    classes, splits, how = by_folders(names, layout.find_splits)
    return contents_of(names, spans, classes, splits, [note, how])._replace(copy="" if in_place else str(copy))


def _stated_members(path: Path) -> int:
    """Only the 64-bit record at the end can count past the limit, and zipfile would list every member first."""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - 98))
        record = file.read()
    return int.from_bytes(record[32:40], "little") if record.startswith(b"PK\6\6") else 0


def _name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF_8:  # which macOS leaves out
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def _span(member: zipfile.ZipInfo) -> tuple[int, ...]:
    return member.header_offset, member.compress_size, _FORMS[member.compress_type], member.file_size, member.CRC


def _copied(file: zipfile.ZipFile, members: list[zipfile.ZipInfo], copy: Path | None) -> list[tuple[int, ...]]:
    if copy is None:
        raise UserError(f"{file.filename} is compressed in an unusual way. `maskwork pack` makes a copy to train on.")
    with atomic_path(copy) as partial, open(partial, "wb") as out:
        return [(out.tell(), out.write(file.read(member))) for member in members]
