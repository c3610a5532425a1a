"""Reading packs: tar shards with an index that says where each image lies. docs/data.md describes the format."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.datasets.decode.base import BadFile, Picture
from maskwork.datasets.sources.archive import read_archive
from maskwork.datasets.sources.catalog import Catalog
from maskwork.datasets.sources.containers.members import read_span
from maskwork.datasets.sources.names import NAME_ARRAYS, Names
from maskwork.datasets.sources.splits import TEST
from maskwork.errors import NewerFormat, UserError

VERSION = 2
INDEX_NAME = "maskwork-pack.npz"
UNFINISHED_NAME = "maskwork-pack.unfinished"  # a folder that holds the writer's progress
_ARRAYS = {"labels": "int32", "splits": "uint8", "shards": "int32", "offsets": "int64", "sizes": "int64"}
_CURE = "Copy the pack again, or make it again in a new folder."


@dataclass
class PackedFiles:
    root: str
    variant: str
    header: dict[str, Any]
    shards: np.ndarray  # per sample, its shard's position in the header
    offsets: np.ndarray
    sizes: np.ndarray

    def open(self, row: int, path: str) -> Picture:
        from maskwork.datasets.decode.images import decode_picture  # on first use, since it imports torch

        return decode_picture(self.read(row, path), path)

    def read(self, row: int, path: str) -> bytes:
        size = int(self.sizes[row])
        if not size:
            raise BadFile(self.header["bad_files"].get(str(row), f"Cannot read {path}: the file is empty."))
        shard = f"{self.root}/{self.header['shards'][self.shards[row]]['name']}"
        return read_span(shard, self.offsets[row], size, path)


def is_pack(path: Path) -> bool:
    return os.path.exists(path / INDEX_NAME) or os.path.exists(path / UNFINISHED_NAME)


def read_pack(path: Path) -> Catalog:
    if not (path / INDEX_NAME).exists():
        raise UserError(f"The pack {path} is unfinished. Run the same `maskwork pack` command again to finish it.")
    try:
        header, arrays = read_archive(path / INDEX_NAME, VERSION, {**NAME_ARRAYS, **_ARRAYS})
        names = Names.from_arrays(**{name: arrays.pop(name) for name in NAME_ARRAYS})
        _check_index(header, arrays, len(names))
    except NewerFormat:
        raise
    except UserError as error:
        raise UserError(f"{error} {_CURE}") from None
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise UserError(f"{path / INDEX_NAME} is damaged ({error}). {_CURE}") from None
    for shard in header["shards"]:
        file = path / shard["name"]
        if not os.path.isfile(file) or os.path.getsize(file) != shard["bytes"]:
            raise UserError(f"The shard {file} is missing or has the wrong size. {_CURE}")
    store = PackedFiles(str(path), header["variant"], header, arrays["shards"], arrays["offsets"], arrays["sizes"])
    return Catalog(store, names, header["classes"], arrays["labels"], arrays["splits"])


def _check_index(header: dict[str, Any], arrays: dict[str, np.ndarray], count: int) -> None:
    """Checksums catch accidents; this catches an index that another program wrote wrongly."""

    def within(values: np.ndarray, low: int, high: int | np.ndarray) -> bool:
        return len(values) == count > 0 and bool(((low <= values) & (values <= high)).all())

    for key, kind in {"classes": list, "shards": list, "bad_files": dict, "variant": str, "origin": str}.items():
        if not isinstance(header[key], kind):
            raise TypeError(f"{key} is not a {kind.__name__}")
    shard_names = [shard["name"] for shard in header["shards"]]
    if not all(isinstance(text, str) for text in [*header["classes"], *header["bad_files"].values(), *shard_names]):
        raise TypeError("a name is not text")
    if any("/" in name for name in shard_names):
        raise ValueError("a shard lies outside the pack")
    shard_bytes = np.array([int(shard["bytes"]) for shard in header["shards"]], np.int64)
    if not (
        within(arrays["labels"], -1, len(header["classes"]) - 1)
        and within(arrays["splits"], 0, TEST)
        and within(arrays["shards"], 0, len(shard_bytes) - 1)
        and within(arrays["offsets"], 0, shard_bytes[arrays["shards"]])
        and within(arrays["sizes"], 0, shard_bytes[arrays["shards"]] - arrays["offsets"])
    ):
        raise ValueError("a sample's entry is out of range")
