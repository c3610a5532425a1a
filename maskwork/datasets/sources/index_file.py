"""The file format of indexes: a JSON header and flat arrays in one `.npz` file, each with a checksum."""

from __future__ import annotations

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
        with open(path, "rb") as file, np.load(file) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.zip.infolist()):
                raise ValueError("it is compressed")  # so that memory is bounded by the file's size
            header = json.loads(archive["header"].tobytes())
            check_version(header.get("version"), version, str(path))
            arrays = {name: archive[name] for name in dtypes}
        if any((array.dtype, array.ndim) != (dtypes[name], 1) for name, array in arrays.items()):
            raise ValueError("an array has the wrong type or shape")
        return header, arrays
    except UserError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds
        raise UserError(f"{path} is damaged or unreadable ({error}).") from None
