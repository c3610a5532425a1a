"""Reading text however it was saved, and writing files so that they are whole, and by one job at a time."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, Iterable, Iterator

import filelock

from maskwork.errors import UserError

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"
_IN_USE = "lock"
_BLOCK = 2**20
_ENCODINGS = ["utf-8", "windows-1252"]  # in the order in which they are tried


@contextlib.contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder in `beside`, for the length of the block. If the process is killed, the next one clears it."""
    beside.mkdir(parents=True, exist_ok=True)
    clear_leftovers(beside, "[0-9a-f]" * 32)  # other programs have partial files too
    folder = beside / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir()
        with contextlib.suppress(NotImplementedError):
            stack.enter_context(filelock.FileLock(folder / _IN_USE))
        (folder / "work").mkdir()
        yield folder / "work"


def clear_leftovers(folder: Path, pattern: str = "*") -> None:
    """Remove what killed processes were writing in `folder`. A living one locks its scratch folder before it works."""
    for leftover in folder.glob(f".{pattern}{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError, NotImplementedError):  # a lock's timeout is the first
            if not leftover.is_dir():
                leftover.unlink()
            elif pattern == "*" or any(entry.name != _IN_USE for entry in leftover.iterdir()):
                with filelock.FileLock(leftover / _IN_USE, timeout=0):
                    shutil.rmtree(leftover)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """A full disk is reported without a file's name, or with that of a temporary one. It gets `path` instead."""
    try:
        yield
    except OSError as error:
        is_unnamed = error.filename is None and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if is_unnamed or str(error.filename).endswith(PARTIAL_SUFFIX):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a temporary path to write; when the block ends well, it is flushed to disk and becomes `path`."""
    with writing_to(path), scratch_folder(path.parent) as folder:
        partial = folder / f"file{PARTIAL_SUFFIX}"
        yield partial
        with open(partial, "rb") as written:
            os.fsync(written.fileno())
        os.replace(partial, path)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_text(path: Path, max_bytes: int) -> str:
    """As `decode_text` gives it."""
    try:
        with open(path, "rb") as file:
            # In blocks, since one read reserves all that it is asked for. A pipe does not state its size.
            size, data = os.fstat(file.fileno()).st_size, bytearray()
            while max(size, len(data)) <= max_bytes and (block := file.read(_BLOCK)):
                data += block
            if max(size, len(data)) > max_bytes:
                raise UserError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB. Is it the right file?")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return decode_text(bytes(data), str(path))


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, Windows-1252, or what a byte-order mark says. Lines end in a bare newline."""
    if data.isascii():  # as the recipes are, so most commands save the tenth of a second that the import takes
        text = data.decode()
    else:
        from bs4.dammit import UnicodeDammit

        found = UnicodeDammit(data, user_encodings=_ENCODINGS)
        stated = found.detector.sniffed_encoding
        if found.original_encoding not in ([stated] if stated else _ENCODINGS) or found.contains_replacement_characters:
            raise UserError(f"{name} is not a text file, or its encoding is unknown. Save it as UTF-8 text.")
        text = found.unicode_markup or ""
    if "\0" in text:
        raise UserError(f"{name} is not a text file, or is UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_json(path: Path, max_bytes: int = 2**26) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, max_bytes))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold one JSON object, in braces.")
    return value


@contextlib.contextmanager
def locked(lock: Path, folder: Path) -> Iterator[None]:
    """Keep other jobs out of `folder`. A killed job's loader workers hold its lock for a moment, so that is waited."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=2))
        except filelock.Timeout:
            raise UserError(f"Another job is using {folder}. Wait for it to end, or choose another --output.") from None
        except (NotImplementedError, OSError):
            log.warning("This file system cannot lock %s, so take care that no other job uses it.", folder)
        yield


def file_identity(*paths: str | Path) -> str | None:
    """Changes whenever one of the files does. Copying tools restore its mtime, but cannot set its ctime."""
    try:
        return str([(os.path.abspath(p), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths for s in [os.stat(p)]])
    except (OSError, ValueError):
        return None


def cache_folder(cache_dir: str | Path | None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskwork"
    return Path(cache_dir).expanduser() if cache_dir else usual


def output_file(path: str | Path, *suffixes: str, inputs: Iterable[str | Path] = ()) -> Path:
    """Check where a result is to go, before the work that makes it."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in suffixes or target.is_dir():
        raise UserError(f"output must be a file whose name ends in {' or '.join(suffixes)}, not {target}.")
    if any(Path(other).resolve() == target.resolve() for other in inputs):
        raise UserError(f"output {target} is also an input. Choose another name.")
    return target
