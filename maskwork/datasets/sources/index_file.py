"""The file format of indexes: a JSON header and flat arrays in one `.npz` file, each with a checksum."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from maskwork.errors import UserError
from maskwork.files import atomic_path
from maskwork.upgrade.versions import Format


def write_archive(path: Path, kind: Format, *records: Mapping[str, Any]) -> None:
    """What is no array goes into the header."""
    fields = [field for record in records for field in record.items()]
    arrays: dict[str, Any] = {name: value for name, value in fields if isinstance(value, np.ndarray)}
    header = {name: value for name, value in fields if not isinstance(value, np.ndarray)}
    text = json.dumps(kind.stamped(header)).encode()
    with atomic_path(path) as partial, open(partial, "wb") as file:
        np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)


def read_archive(path: Path, kind: Format, dtypes: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The arrays named in `dtypes`, after the header and any others. Raises UserError if the file cannot be read."""
    try:
        with open(path, "rb") as file, np.load(file) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.zip.infolist()):
                raise ValueError("it is compressed")  # so that memory is bounded by the file's size
            stored = dict(archive)
        header = json.loads(stored.pop("header").tobytes())
        shared = {name: stored.pop(name) for name in stored.keys() & header.keys()}  # as a pack's `shards` is
        record = kind.opened({**header, **stored}, path)
        arrays = {name: shared[name] if name in shared else record.pop(name) for name in dtypes}
        if any((array.dtype, array.ndim) != (dtypes[name], 1) for name, array in arrays.items()):
            raise ValueError("an array has the wrong type or shape")
        return record, arrays
    except UserError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds
        raise UserError(f"{path} is damaged or unreadable ({error}).") from None
