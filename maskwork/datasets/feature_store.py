"""The one store of what frozen models make of samples: for probes, `embed`, `compare` and a teacher.

An entry is a file with a checksum, named by a hash of all that it depends on. So several jobs can share the store, a
job that is stopped keeps what it has done, and an entry that is damaged or gone is only computed again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
import zlib
from pathlib import Path
from typing import NamedTuple

from maskwork.files import writing_to

ADAPTED = "adapted"  # beside the store: the runs of `fit --unlabelled`, whose weights count towards its limit
_BLOCK = 4096  # the least that a file takes on disk
_CHECKSUM_BYTES = 4


def key_of(*parts: str | bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(os.fsencode(part) + b"\0" if isinstance(part, str) else part)
    return digest.hexdigest()[:32]


def room_for(count: int, size: int) -> int:
    """The bytes that so many entries of that size take."""
    return count * -(-(size + _CHECKSUM_BYTES) // _BLOCK) * _BLOCK


class FeatureStore(NamedTuple):
    folder: Path
    limit: int  # in bytes

    @classmethod
    def in_cache(cls, cache: Path, gibibytes: float) -> FeatureStore:
        return cls(cache / "features", int(gibibytes * 2**30))

    def get(self, key: str, mark_as_used: bool = True) -> memoryview | None:
        path = self._path(key)
        try:
            with open(path, "rb", buffering=0) as file:
                data = memoryview(file.read())
        except OSError:
            return None
        if data[:_CHECKSUM_BYTES] != _checksum(key, data[_CHECKSUM_BYTES:]):
            return None
        if mark_as_used:
            self.touch(key)
        return data[_CHECKSUM_BYTES:]

    def touch(self, key: str) -> bool:
        """Mark an entry as used, and say whether it is there."""
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return self.has(key)

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def put(self, key: str, data: bytes) -> None:
        """Call `make_room` first."""
        path = self._path(key)
        partial = f"{path}.{uuid.uuid4().hex}"  # if it is left, it goes with the oldest
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with writing_to(self.folder), contextlib.suppress(FileNotFoundError):  # another job may remove it at any time
            with open(partial, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(partial, path)

    def make_room(self, wanted: int) -> None:
        """Remove the entries that were used longest ago, until so many more bytes would fit within the limit."""
        entries = []
        for path in (*self.folder.glob("*/*"), *self.folder.parent.glob(f"{ADAPTED}/*/**/*.safetensors")):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, room_for(1, status.st_size - _CHECKSUM_BYTES), path))
        excess = sum(size for _, size, _ in entries) + wanted - self.limit
        for _, size, path in sorted(entries) if excess > 0 else ():
            path.unlink(missing_ok=True)
            if (excess := excess - size) <= 0:
                break

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key[2:]}"


def _checksum(key: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES, "little")
