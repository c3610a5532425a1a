"""The file format of indexes: a JSON header and flat arrays in one `.npz` file, each with a checksum."""

from __future__ import annotations

import io
import json
import zipfile
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from maskwork.errors import UserError, check_version
from maskwork.files import atomic_path


def write_archive(path: Path, version: int, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    text = json.dumps({"version": version, **header}).encode()
    with atomic_path(path) as partial, open(partial, "wb") as file:
        np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)


def read_archive(path: Path, version: int, dtypes: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays named in `dtypes`. Raises UserError if the file is missing, damaged or newer."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(_read_array(archive, "header", "uint8").tobytes())
            check_version(header.get("version"), version, str(path))
            return header, {name: _read_array(archive, name, dtype) for name, dtype in dtypes.items()}
    except UserError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds
        raise UserError(f"{path} is damaged or unreadable ({error}).") from None


def _read_array(archive: zipfile.ZipFile, name: str, dtype: str) -> np.ndarray:
    member = archive.getinfo(f"{name}.npy")
    if member.compress_type != zipfile.ZIP_STORED:  # so that memory is bounded by the file's size
        raise ValueError(f"{name} is compressed")
    data = archive.read(member)
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, _, found = np.lib.format.read_array_header_1_0(stream)
    array = np.frombuffer(data, dtype, offset=stream.tell())
    if found != array.dtype or shape != array.shape:
        raise ValueError(f"{name} has the wrong type or shape")
    return array
