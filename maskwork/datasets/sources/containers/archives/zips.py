"""The members of a zip file."""

from __future__ import annotations

import bz2
import contextlib
import io
import lzma
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO

from maskwork.datasets.sources.containers.archives.contents import (
    DEFLATED_IN_ZIP,
    IN_ZIP,
    Expansion,
    Members,
    as_spans,
    check_members,
)
from maskwork.datasets.sources.containers.archives.members import read_span
from maskwork.datasets.sources.containers.listing import Books
from maskwork.datasets.sources.names import LITTER, OTHER, kinds_of_paths
from maskwork.errors import UserError
from maskwork.files import atomic_path

_FORMS = {zipfile.ZIP_STORED: IN_ZIP, zipfile.ZIP_DEFLATED: DEFLATED_IN_ZIP}
_ENCRYPTED, _UTF_8 = 0x1, 0x800
_BLOCK = 4096  # zipfile unpacks all of what it has read, so it is given little at a time


def zip_members(path: Path, copy: Path | None) -> Members:
    """In the order of a folder. What is compressed in another way than usual needs a `copy`."""
    check_members(_stated_members(path), path)
    try:
        with zipfile.ZipFile(path) as file:
            files = [(_name(member), member) for member in file.infolist() if not member.is_dir()]
            files.sort(key=lambda item: (item[0].split("/")[:-1], item[0]))
            names, members = [name for name, _ in files], [member for _, member in files]
            wanted = [kind not in (OTHER, LITTER) for kind in kinds_of_paths(names).tolist()]
            if any(member.flag_bits & _ENCRYPTED for member, is_wanted in zip(members, wanted) if is_wanted):
                raise UserError(f"{path} has a password. Unpack it first.")
            in_place = all(member.compress_type in _FORMS for member, is_wanted in zip(members, wanted) if is_wanted)
            spans = list(map(_span, members)) if in_place else _copied(file, members, path, copy)
    except (zipfile.BadZipFile, NotImplementedError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy it again, or unpack it with another program.") from None
    return Members(names, as_spans(spans), Books("file", 0), not in_place)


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
    form = _FORMS.get(member.compress_type, IN_ZIP)
    return member.header_offset, member.compress_size, form, member.file_size, member.CRC


def _copied(
    file: zipfile.ZipFile, members: list[zipfile.ZipInfo], path: Path, copy: Path | None
) -> list[tuple[int, ...]]:
    if copy is None:
        raise UserError(f"{path} is compressed in an unusual way. `maskwork pack` makes a copy to train on.")
    expansion = Expansion(path, path.stat().st_size, copy)
    for member in members:
        expansion.add_file(member.filename, member.file_size)
    with atomic_path(copy) as partial, open(partial, "wb") as out:
        return [(out.tell(), _copy_member(file, member, path, out)) for member in members]


def _copy_member(file: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path, out: IO[bytes]) -> int:
    """No more is unpacked than the member says that it holds. A few bytes of bzip2 can hold gigabytes."""
    if member.flag_bits & _ENCRYPTED:
        return 0
    if member.compress_type == zipfile.ZIP_BZIP2:
        packed = read_span(str(path), member.header_offset, member.compress_size, member.filename, True)
        source: IO[bytes] = bz2.BZ2File(io.BytesIO(packed))
    else:
        source = file.open(member)
    left, checksum = member.file_size, 0
    with source:
        while left and (block := source.read(min(left, _BLOCK))):
            left, checksum = left - out.write(block), zlib.crc32(block, checksum)
    if left or checksum != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} does not match its checksum")
    return member.file_size
