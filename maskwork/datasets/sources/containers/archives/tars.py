"""The members of a tar file."""

from __future__ import annotations

import bisect
import contextlib
import lzma
import posixpath
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import Callable, Iterator

from maskwork.datasets.sources.containers.archives.contents import Expansion, Members, as_spans, check_members
from maskwork.datasets.sources.containers.listing import Books
from maskwork.errors import UserError
from maskwork.files import atomic_path

_MOST_LINKS = 8  # in a chain


def tar_members(path: Path, copy: Path | None, follow_links: bool = True) -> Members:
    """A compressed one needs a `copy`."""
    with open(path, "rb") as file:
        is_compressed = file.read(6).startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
    if is_compressed and copy is None:
        raise UserError(
            f"{path} is compressed, so it cannot be read at random. `maskwork pack {path} --output PACK` makes a copy "
            "to train on."
        )
    try:
        with _copying(path, copy) if is_compressed and copy else _in_place(path) as (tar, offset_of):
            return _members(tar, offset_of, path, follow_links)._replace(is_copied=is_compressed)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


@contextlib.contextmanager
def _in_place(path: Path) -> Iterator[tuple[tarfile.TarFile, Callable[[tarfile.TarInfo], int]]]:
    with tarfile.open(path, "r:") as tar:
        yield tar, lambda member: member.offset_data
        assert tar.fileobj
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops quietly at a bad header
            raise EOFError("its end marker is missing")


@contextlib.contextmanager
def _copying(path: Path, copy: Path) -> Iterator[tuple[tarfile.TarFile, Callable[[tarfile.TarInfo], int]]]:
    expansion = Expansion(path, path.stat().st_size, copy)

    class Bounded(tarfile.TarInfo):
        @classmethod
        def frombuf(cls, *arguments: object) -> Bounded:
            """Every header passes here, also those of long names, whose text tarfile reads at once."""
            member = super().frombuf(*arguments)  # type: ignore[arg-type]
            expansion.add_file(member.name, tarfile.BLOCKSIZE + member.size)
            return member

    # As a stream, tarfile would unpack each block of bzip2 or xz whole, however large it is.
    with tarfile.open(path, "r:*", tarinfo=Bounded) as tar, atomic_path(copy) as partial, open(partial, "wb") as out:

        def copied(member: tarfile.TarInfo) -> int:
            expansion.add_file(member.name, member.size * ("size" in member.pax_headers))
            offset, file = out.tell(), tar.extractfile(member)
            assert file
            shutil.copyfileobj(file, out)
            return offset

        yield tar, copied


def _clean(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _members(tar: tarfile.TarFile, offset_of: Callable[[tarfile.TarInfo], int], path: Path, follow: bool) -> Members:
    entries: list[tuple[str, tuple[int, int] | str]] = []  # a name, and its span or where it leads
    spans: dict[str, tuple[int, int]] = {}
    unread = []
    for count, member in enumerate(iter(tar.next, None), 1):
        check_members(count, path)
        tar.members.clear()  # type: ignore[attr-defined]
        name = _clean(member.name)
        if member.isfile() and not member.issparse():
            spans[name] = offset_of(member), member.size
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
