"""A small archive that holds a great deal is refused before much of it is unpacked."""

import bz2
import gzip
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from maskwork.commands.pack import pack
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading import folder_layout
from maskwork.errors import UserError
from tests.datasets.sample_files import open_all
from tests.datasets.sources.cases import picture, write, write_tar, write_zip


def refused(action, message, tmp_path):
    tracemalloc.start()
    with pytest.raises(UserError, match=message):
        action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27 and sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 2**20


@pytest.mark.parametrize("large", ["image", "note"])
def test_parquet_whose_rows_repeat_one_large_value(large, tmp_path):
    same = pyarrow.array(np.zeros(2_000_000, np.int32))
    values = {"image": [bytes(250_000 if large == "image" else 1)], "note": ["x" * (250_000 if large == "note" else 1)]}
    table = pyarrow.table({name: pyarrow.DictionaryArray.from_arrays(same, own) for name, own in values.items()})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    refused(lambda: open_all(tmp_path / "a.parquet", Reading(cache_dir=tmp_path)), "1,000 times its size", tmp_path)


def test_a_compressed_tar_that_holds_too_much(tmp_path):
    member = tarfile.TarInfo("a.png")
    member.size = 10**9
    path = write(tmp_path / "a.tar.bz2", bz2.compress(member.tobuf()) + bz2.compress(bytes(10**6)) * 1000)
    refused(lambda: pack(str(path), str(tmp_path / "pack")), "1,000 times", tmp_path)


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_tar_with_a_huge_header(compress, kind, tmp_path):
    member = tarfile.TarInfo("a.png")
    member.size, member.type = 10**9, kind
    path = write(tmp_path / "a.tar", compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(2**16)))
    refused(lambda: pack(str(path), str(tmp_path / "pack")), "limit of 16 MiB", tmp_path)


@pytest.mark.parametrize(("stated", "message"), [(10**9, "1,000 times"), (100, "checksum")])
def test_a_bzip2_zip_whatever_size_it_states(stated, message, tmp_path):
    block = bz2.compress(bytes(2**24))
    data = bytearray(write_zip(tmp_path / "a.zip", {"a.png": block * 40}, zipfile.ZIP_STORED).read_bytes())
    entry = data.rindex(b"PK\1\2")
    data[entry + 10 : entry + 12], data[entry + 24 : entry + 28] = struct.pack("<H", 12), struct.pack("<I", stated)
    refused(lambda: open_all(write(tmp_path / "a.zip", bytes(data))).encoded(0), message, tmp_path)


def test_deep_folders_cost_a_look_at_each(tmp_path, monkeypatch):
    looks, split_folders = [], folder_layout._split_folders
    monkeypatch.setattr(folder_layout, "_split_folders", lambda *given: looks.append(1) or split_folders(*given))
    path = write_tar(tmp_path / "deep.tar", {f"{'d/' * 1000}{name}/1.png": picture(0) for name in "ab"})
    assert open_all(path).targets.names == ["a", "b"] and len(looks) == 1003
