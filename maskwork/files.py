"""Reading text however it was saved, and writing files so that they are whole or absent."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any, Iterable, Iterator

from maskwork.errors import UserError

PARTIAL_SUFFIX = ".partial"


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
            if os.fstat(file.fileno()).st_size > max_bytes or len(data := file.read(max_bytes + 1)) > max_bytes:
                raise UserError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB. Is it the right file?")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise UserError(f"{path} is not a text file. Save it as UTF-8 text.")


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskwork"


def output_file(path: str | Path, *suffixes: str, inputs: Iterable[str | Path] = ()) -> Path:
    """Check where a result is to go, before the work that makes it."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in suffixes or target.is_dir():
        raise UserError(f"output must be a file whose name ends in {' or '.join(suffixes)}, not {target}.")
    if any(Path(other).resolve() == target.resolve() for other in inputs):
        raise UserError(f"output {target} is also an input. Choose another name.")
    return target
