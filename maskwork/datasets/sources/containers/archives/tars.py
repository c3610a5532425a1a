"""The members of a tar file."""

from __future__ import annotations

import bisect
import io
import lzma
import posixpath
import tarfile
import zlib
from pathlib import Path
from typing import Any

from maskwork.datasets.sources.containers.archives.contents import Expansion, Members, as_spans, check_members
from maskwork.datasets.sources.containers.listing import Books
from maskwork.errors import UserError
from maskwork.files import atomic_path

_MOST_LINKS = 8  # in a chain
_MOST_HEADER_BYTES = 2**24
_BLOCK = 2**20


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, *arguments: Any) -> _Header:
        """tarfile reads the text of a long name at once, whatever its size."""
        member = super().frombuf(*arguments)
        if not member.isreg() and member.size > _MOST_HEADER_BYTES:
            raise OverflowError(f"a header is larger than the limit of {_MOST_HEADER_BYTES >> 20} MiB")
        return member


def tar_members(path: Path, copy: Path | None, follow_links: bool = True) -> Members:
    """A compressed one is unpacked to a plain one at `copy`."""
    try:
        with tarfile.open(path, tarinfo=_Header) as tar:
            plain = path if isinstance(tar.fileobj, io.BufferedReader) else _unpacked(tar.fileobj, path, copy)
        with open(plain, "rb") as file, tarfile.open(fileobj=file, mode="r:", tarinfo=_Header) as tar:
            members = _members(tar, path, follow_links)
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops quietly at a bad header
                raise EOFError("its end marker is missing")
        return members._replace(copy="" if plain == path else str(plain))
    except (tarfile.TarError, EOFError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} is damaged or cut short ({str(error).partition(':')[0]}). Copy it again.") from None


def _unpacked(stream: Any, path: Path, copy: Path | None) -> Path:
    if copy is None:
        raise UserError(
            f"{path} is compressed, so it cannot be read at random. `maskwork pack {path} --output PACK` makes a copy "
            "to train on. If it has masks or annotations, unpack it instead."
        )
    expansion = Expansion(path, path.stat().st_size, copy)
    stream.seek(0)
    with atomic_path(copy) as partial, open(partial, "wb") as out:
        while block := stream.read(_BLOCK):
            expansion.add(len(block))
            out.write(block)
    return copy


def _clean(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _members(tar: tarfile.TarFile, path: Path, follow: bool) -> Members:
    entries: list[tuple[str, tuple[int, int] | str]] = []  # a name, and its span or where it leads
    spans: dict[str, tuple[int, int]] = {}
    unread = []
    for count, member in enumerate(iter(tar.next, None), 1):
        check_members(count, path)
        tar.members.clear()  # type: ignore[attr-defined]
        name = _clean(member.name)
        if member.isfile() and not member.issparse():
            spans[name] = member.offset_data, member.size
            entries.append((name, spans[name]))
        elif member.islnk() and _clean(member.linkname) in spans:
            spans[name] = spans[_clean(member.linkname)]
            entries.append((name, spans[name]))
        elif member.issym() and follow:
            entries.append((name, posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))))
        elif not member.isdir():
            unread.append(name)
    links = {name: target for name, target in entries if isinstance(target, str)}
    names, files = sorted(spans) if links else [], []
    for name, target in entries:
        found = [(name, target)] if isinstance(target, tuple) else _followed(name, links, spans, names)
        files += found
        unread += [] if found else [name]
        check_members(len(files), path)
    others = Books("file", len(unread)).with_others(
        "links that lead nowhere, or special files", len(unread), *unread[:1]
    )
    return Members([name for name, _ in files], as_spans([span for _, span in files]), others)


def _followed(
    link: str, links: dict[str, str], spans: dict[str, tuple[int, int]], names: list[str]
) -> list[tuple[str, tuple[int, int]]]:
    """The file that a symbolic link leads to, or the files of its folder, unless that folder holds the link."""
    target = link
    for _ in range(_MOST_LINKS):
        target = links.get(target, target)
    if target in spans:
        return [(link, spans[target])]
    inside = names[bisect.bisect(names, f"{target}/") : bisect.bisect(names, f"{target}0")]  # "0" follows "/"
    return [] if link.startswith(f"{target}/") else [(link + name[len(target) :], spans[name]) for name in inside]
