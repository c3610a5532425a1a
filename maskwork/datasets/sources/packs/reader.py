"""Reading packs: tar shards with an index that says where each image lies. docs/formats.md has the format."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import BadFile, Picture
from maskwork.datasets.sources.containers.archives.contents import columns_from
from maskwork.datasets.sources.containers.archives.members import read_span
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.index_file import read_archive
from maskwork.datasets.sources.names import NAME_ARRAYS, Names
from maskwork.datasets.sources.split_names import TEST
from maskwork.errors import NewerFormat, UserError
from maskwork.files import file_identity
from maskwork.upgrade.indexes import PACK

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

    def size(self, row: int, path: str) -> int:
        return int(self.sizes[row])

    def read(self, row: int, path: str, most: int | None = None) -> bytes:
        size = self.size(row, path)
        if not size:
            raise BadFile(self.header["bad_files"].get(str(row), f"Cannot read {path}: the file is empty."))
        return read_span(self._shard(row), self.offsets[row], min(size, most or size), path)

    def identity(self, row: int, path: str) -> str | None:
        return (file := file_identity(self._shard(row))) and f"{file} {self.offsets[row]} {self.sizes[row]}"

    def _shard(self, row: int) -> str:
        return f"{self.root}/{self.header['shards'][self.shards[row]]['name']}"


def is_pack(path: Path) -> bool:
    return os.path.exists(path / INDEX_NAME) or os.path.exists(path / UNFINISHED_NAME)


def list_pack(path: Path) -> Listing:
    if not (path / INDEX_NAME).exists():
        raise UserError(f"The pack {path} is unfinished. Run the same `maskwork pack` command again to finish it.")
    try:
        header, arrays = read_archive(path / INDEX_NAME, PACK, {**NAME_ARRAYS, **_ARRAYS, "cells": "int32"})
        names = Names.from_arrays(**{name: arrays.pop(name) for name in NAME_ARRAYS})
        _check_index(header, arrays, len(names))
        columns = columns_from(header["columns"], arrays["cells"], len(names))
        settings = LayoutSettings.model_validate(header["settings"]).model_dump(exclude_unset=True)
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
    splits, *spans = (arrays[name] for name in ("splits", "shards", "offsets", "sizes"))
    store = PackedFiles(str(path), header["variant"], header, *spans)
    stamp = str(file_identity(path / INDEX_NAME))
    return Listing.flat(str(path), store, names, columns=columns, stamp=stamp, splits=splits, settings=settings)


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
