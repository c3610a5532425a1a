"""A tar file: a WebDataset shard, whose members with one key make a sample, or else plain folders."""

from __future__ import annotations

import collections
import json
import re
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import IO, Dict, Tuple

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.columns import LABEL_HEADINGS, PATH_HEADINGS, class_name
from maskwork.datasets.sources.containers.contents import Contents, by_folders, check_members, contents_of
from maskwork.datasets.sources.names import pictures_among
from maskwork.datasets.sources.splits import UNUSED, named_split
from maskwork.errors import UserError, some
from maskwork.files import atomic_path

_MOST_FIELDS = 8  # more endings than this are not fields of samples, but parts of file names
_MOST_TEXT = 2**20
Spans = Dict[str, Tuple[int, int]]  # offset and size, by name


def scan_tar(path: Path, layout: LayoutSettings, copy: Path | None) -> Contents:
    """A compressed one needs a `copy`."""
    with open(path, "rb") as file:
        is_compressed = file.read(6).startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
    if is_compressed and copy is None:
        raise UserError(
            f"{path} is compressed, so it cannot be read at random. `maskwork pack {path} --output PACK` makes a copy "
            "to train on."
        )
    try:
        members = _copied(path, copy) if is_compressed and copy else _listed(path)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    names, note = pictures_among(list(members))
    names, choice = _one_picture_a_sample(names, layout.path_column, path)
    classes, splits, how = by_folders(names, layout.find_splits)
    with open(copy if is_compressed and copy else path, "rb") as file:
        fields = _Fields(file, members)
        stated, source = fields.of(names, [layout.label_column] if layout.label_column else LABEL_HEADINGS)
        parts, _ = fields.of(names if layout.find_splits else [], [layout.split_column or "split"])
    if layout.label_column and names and not source:
        raise UserError(f"--label_column is {layout.label_column!r}, but the samples of {path} have no such field.")
    if any(parts):
        splits = [found.split if (found := named_split(part)) else UNUSED for part in parts]
    notes = [note, choice, how, source and f"Labels: each sample's {source}."]
    found_here = contents_of(names, [members[name] for name in names], stated if source else classes, splits, notes)
    return found_here._replace(copy=str(copy) if is_compressed else "")


def _clean(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _listed(path: Path) -> Spans:
    members: Spans = {}
    with tarfile.open(path, "r:") as tar:
        for count, member in enumerate(iter(tar.next, None), 1):
            check_members(count, path)
            tar.members.clear()  # type: ignore[attr-defined]
            if member.isfile():
                members[_clean(member.name)] = member.offset_data, member.size
            elif member.islnk() and _clean(member.linkname) in members:
                members[_clean(member.name)] = members[_clean(member.linkname)]
        assert tar.fileobj
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops quietly at a bad header
            raise EOFError("its end marker is missing")
    return members


def _copied(path: Path, copy: Path) -> Spans:
    members: Spans = {}
    with tarfile.open(path, "r|*") as tar, atomic_path(copy) as partial, open(partial, "wb") as out:
        for count, member in enumerate(tar, 1):
            check_members(count, path)
            if member.isfile() and (file := tar.extractfile(member)):
                members[_clean(member.name)] = out.tell(), member.size
                shutil.copyfileobj(file, out)
            elif member.islnk() and _clean(member.linkname) in members:
                members[_clean(member.name)] = members[_clean(member.linkname)]
    return members


def _key_and_field(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, _, field = file.partition(".")
    return folder + slash + stem, field


def _one_picture_a_sample(names: list[str], wanted: str | None, path: Path) -> tuple[list[str], str]:
    """A sample may also have a mask or a depth map."""
    parts = [_key_and_field(name) for name in names]
    fields, samples = collections.Counter(field for _, field in parts), len({key for key, _ in parts})
    are_numbered = any(field.partition(".")[0].isdecimal() for field in fields)  # as in cat.1.jpg
    if wanted:
        chosen = [wanted.lstrip(".")]
    elif samples in (1, len(names)) or are_numbered or len(fields) > _MOST_FIELDS or 2 * min(fields.values()) < samples:
        return names, ""
    else:
        headed = [field for field in fields if field.partition(".")[0] in PATH_HEADINGS]
        chosen = (
            headed or [field for field in fields if re.fullmatch("jpe?g", field)] or [f for f in fields if "." not in f]
        )
    if len(chosen) != 1 or (names and chosen[0] not in fields):
        raise UserError(f"The samples of {path} have the pictures {some(list(fields))}. Name one with --path_column.")
    note = (
        ""
        if wanted
        else f"Of each sample's pictures, {chosen[0]} is used, which is a guess; --path_column names another."
    )
    return [name for name, (_, field) in zip(names, parts) if field == chosen[0]], note


class _Fields:
    """What lies beside each picture: a member with that ending, or a key in its JSON."""

    def __init__(self, file: IO[bytes], members: Spans) -> None:
        self._file, self._members = file, members

    def of(self, pictures: list[str], names: tuple[str, ...] | list[str]) -> tuple[list[str], str]:
        """The values of the first of `names` that is there, and what it is called."""
        keys = [_key_and_field(picture)[0] for picture in pictures]
        for name in names:
            if any(f"{key}.{name}" in self._members for key in keys):
                return [class_name(self._text(f"{key}.{name}").strip()) for key in keys], f".{name}"
        first = [self._record(key) for key in keys[:16]]
        for name in names:
            if any(name in record for record in first):
                values = (self._record(key).get(name) for key in keys)
                return [class_name("" if value is None else str(value)) for value in values], f"{name!r} in its .json"
        return [], ""

    def _text(self, name: str) -> str:
        offset, size = self._members.get(name, (0, 0))
        self._file.seek(offset)
        return self._file.read(min(size, _MOST_TEXT)).decode(errors="replace")

    def _record(self, key: str) -> dict[str, object]:
        try:
            record = json.loads(self._text(f"{key}.json"))
        except (ValueError, RecursionError):
            return {}
        return record if isinstance(record, dict) else {}
