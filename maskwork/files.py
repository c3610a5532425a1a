"""Reading text however it was saved, and writing files so that they are whole, and by one job at a time."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import uuid
from pathlib import Path
from typing import Any, Iterable, Iterator

import charset_normalizer
import filelock

from maskwork.errors import UserError

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"
_BLOCK = 2**20


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a temporary path to write; when the block ends well, it is flushed to disk and becomes `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with open(partial, "rb") as written:
            os.fsync(written.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_text(path: Path, max_bytes: int) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252 text, with or without a byte-order mark. Lines end in a bare newline."""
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
    # The library's own ranking is by what looks like language, and takes some UTF-8 for Windows-1252. The right
    # reading is the one with the fewest characters beyond ASCII.
    encodings = ["utf_16", "utf_16_le", "utf_16_be"] if b"\0" in data else ["utf_8", "cp1252"]
    readings = charset_normalizer.from_bytes(bytes(data), cp_isolation=encodings, threshold=math.inf)
    text = min(map(str, readings), key=lambda text: len(text) - len(text.encode("ascii", "ignore")), default="\0")
    if "\0" in text:
        raise UserError(f"{path} is not a text file. Save it as UTF-8 text.")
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
