"""Reading what `torch.save` wrote, without running any of it.

A pickle names the functions that rebuild its objects. Here no name is ever imported: the few that describe tensors
lead to our own code, and every other one to a stand-in that only keeps the object's attributes. `torch.load` is not
used, since in torch 2.0.1 it either runs code or refuses an `argparse.Namespace`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import math
import os
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Callable, Collection

import torch

from maskwork.errors import UserError

log = logging.getLogger(__name__)

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_USUAL_MODULES = ("argparse", "numpy", "torch", "pathlib", "_codecs")  # no cause for a notice


@dataclass
class _Stored:
    """Where a tensor's numbers are. They are read later, and only if they are wanted."""

    key: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _StandIn(dict):
    """Takes the place of a foreign class, function or object."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> _StandIn:
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None:
        pass

    append = extend


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.foreign: set[str] = set()
        self.storage_types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Each answer is immutable or new, since a pickle can set attributes on it."""
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module in ("torch", "torch.cuda") and not name.startswith("Q"):  # quantised storages are not read
            with contextlib.suppress(KeyError):
                return torch.serialization.StorageType(name).dtype
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, stride, *_: _Stored(storage[0], storage[1], offset, shape, stride)
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, subclass, arguments, state: rebuild(*arguments)
        if module.partition(".")[0] not in _USUAL_MODULES:
            self.foreign.add(f"{module}.{name}")
        return type("StandIn", (_StandIn,), {})

    def persistent_load(self, record: Any) -> Any:
        if record[0] != "storage":
            return _StandIn()
        _, dtype, key = record[:3]
        self.storage_types[key] = dtype if isinstance(dtype, torch.dtype) else torch.uint8
        return key, self.storage_types[key]


_ReadStorage = Callable[[str], bytes]


def _open_zip(archive: zipfile.ZipFile) -> tuple[Any, set[str], _ReadStorage]:
    root = archive.namelist()[0].partition("/")[0]
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it is compressed, as a TorchScript or an ordinary archive is")
    with archive.open(f"{root}/data.pkl") as file:
        unpickler = _Unpickler(file)
        return unpickler.load(), unpickler.foreign, lambda key: archive.read(f"{root}/data/{key}")


def _open_legacy(file: IO[bytes]) -> tuple[Any, set[str], _ReadStorage]:
    """Five pickles (magic number, version, system, contents, storage keys), then each storage after its length."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _Unpickler(file).load()
    _Unpickler(file).load()
    unpickler = _Unpickler(file)
    contents, spans = unpickler.load(), {}
    for key in _Unpickler(file).load():
        item_size = torch.empty(0, dtype=unpickler.storage_types[key]).element_size()
        length = int.from_bytes(file.read(8), "little") * item_size
        spans[key] = file.tell(), length
        if file.seek(length, os.SEEK_CUR) > os.fstat(file.fileno()).st_size:
            raise EOFError("it is cut short")

    def read(key: str) -> bytes:
        file.seek(spans[key][0])
        return file.read(spans[key][1])

    return contents, unpickler.foreign, read


def _fill(contents: dict[Any, Any], read: _ReadStorage, skip: Collection[str]) -> dict[str, Any]:
    @functools.lru_cache(maxsize=None)
    def numbers(key: str, dtype: torch.dtype) -> torch.Tensor:
        data = bytearray(read(key))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    def fill(value: Any, levels: int) -> Any:
        if isinstance(value, _Stored):
            storage = numbers(value.key, value.dtype)
            if storage.is_floating_point() and math.prod(value.shape) > len(storage):
                raise ValueError("a tensor is larger than its storage")
            return storage.as_strided(value.shape, value.stride, value.offset)
        if isinstance(value, dict) and levels:
            return {str(key): item if key in skip else fill(item, levels - 1) for key, item in dict.items(value)}
        return value

    return fill(contents, levels=4)


def read_pickled(path: Path, skip: Collection[str] = ()) -> dict[str, Any]:
    """The saved dictionary, with the tensors in it and in its inner ones, except the entries that `skip` names."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        zipped = file.read(2) == b"PK"
        file.seek(0)
        try:
            contents, foreign, read = (
                _open_zip(stack.enter_context(zipfile.ZipFile(file))) if zipped else _open_legacy(file)
            )
            if not isinstance(contents, dict):
                raise ValueError("it holds no dictionary")
            contents = _fill(contents, read, skip)
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise UserError(
                f"{path} is damaged, or is not a PyTorch or safetensors checkpoint ({error}). "
                "Check the name, or copy or download the file again."
            ) from None
    if foreign:
        log.warning("%s refers to code, which is not run: %s.", path, ", ".join(map(ascii, sorted(foreign))))
    return contents
