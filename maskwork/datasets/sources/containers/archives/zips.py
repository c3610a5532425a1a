"""The members of a zip file."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path

from maskwork.datasets.sources.containers.archives.contents import IN_ZIP, Expansion, Members, as_spans, check_members
from maskwork.datasets.sources.containers.listing import Books
from maskwork.datasets.sources.names import LITTER, OTHER, kinds_of_paths
from maskwork.errors import UserError

_ENCRYPTED, _UTF_8 = 0x1, 0x800
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_FORMS = {method: form for form, method in enumerate(_METHODS, IN_ZIP)}


def zip_members(path: Path) -> Members:
    """In the order of a folder."""
    check_members(_stated_members(path), path)
    try:
        with zipfile.ZipFile(path) as file:
            files = [(_name(member), member) for member in file.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy it again, or unpack it with another program.") from None
    files.sort(key=lambda item: (item[0].split("/")[:-1], item[0]))
    names, members = [name for name, _ in files], [member for _, member in files]
    wanted = [member for member, kind in zip(members, kinds_of_paths(names).tolist()) if kind not in (OTHER, LITTER)]
    if any(member.flag_bits & _ENCRYPTED for member in wanted):
        raise UserError(f"{path} has a password. Unpack it first.")
    if any(member.compress_type not in _FORMS for member in wanted):
        raise UserError(f"{path} is compressed in an unusual way. Unpack it with another program.")
    # Deflate cannot pass the limit by much, and the other two can.
    unbounded = (member for member in members if member.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA))
    Expansion(path, path.stat().st_size).add(sum(member.file_size for member in unbounded))
    spans = [
        (m.header_offset, m.compress_size, _FORMS.get(m.compress_type, IN_ZIP), m.file_size, m.CRC) for m in members
    ]
    return Members(names, as_spans(spans), Books("file", 0))


def _stated_members(path: Path) -> int:
    """Only the 64-bit record at the end can count past the limit, and zipfile would list every member first."""
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - 98))
        record = file.read()
    return int.from_bytes(record[32:40], "little") if record.startswith(b"PK\6\6") else 0


def _name(member: zipfile.ZipInfo) -> str:
    """zipfile takes a name that is not marked as UTF-8 for Windows's code page, but macOS leaves the mark out."""
    name = member.filename
    if not (name.isascii() or member.flag_bits & _UTF_8) and name == member.orig_filename:
        from bs4.dammit import UnicodeDammit

        name = UnicodeDammit(name.encode("cp437"), ["utf-8", "cp437"]).unicode_markup or name
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
