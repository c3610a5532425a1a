import errno
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.errors import UserError
from maskwork.files import atomic_path, read_text, write_text
from tests import runs

WESTERN = ["a.jpg", "#----", "$$%&", "1,2", "x", "café", "Größe", "Å", "€", "\N{EN DASH}", "µm", "žena"]
OTHERS = ["犬", "кот", "😀", "ก", "قطة", "e\u0301"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_text_reads_back_however_little_it_looks_like_language(encoding, data, tmp_path_factory):
    words = st.sampled_from(WESTERN if encoding == "cp1252" else WESTERN + OTHERS)
    text = "".join(f"{a};{b}\n" for a, b in data.draw(st.lists(st.tuples(st.sampled_from(WESTERN), words), min_size=1)))
    path = tmp_path_factory.getbasetemp() / "text"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, 2**20) == text


@pytest.mark.parametrize("data", ["é\n".encode("utf-16-le"), "、犬".encode("shift_jis"), b"\xef\xbb\xbfcaf\xe9\n"])
def test_text_in_another_encoding_stops_with_the_cure(data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_text(tmp_path / "text", 2**20)


def test_reading_reserves_memory_for_the_file_and_not_for_the_limit(tmp_path):
    (tmp_path / "small").write_text("a,b\n")
    assert read_text(tmp_path / "small", 2**60) == "a,b\n"
    with pytest.raises(UserError, match="larger than the limit"):
        read_text(Path("/dev/zero"), 2**21)


def killed_while_writing(folder):
    code = "import os, sys, pathlib; from maskwork.files import atomic_path\n"
    code += "with atomic_path(pathlib.Path(sys.argv[1])) as partial: partial.write_text('half'); os._exit(9)"
    assert runs.start(["-c", code, folder / "file"]).wait() == 9 and list(folder.glob(".*.partial"))


def test_a_retry_clears_what_a_killed_command_left_and_not_what_a_living_one_writes(plain_run, tmp_path, cli):
    data, model, out = runs.make_pictures(tmp_path / "data", 4), plain_run("classifier"), tmp_path / "out"
    retries = [
        ["export", model, "--format", "timm", "--output", out],
        ["predict", model, data, "--output", out / "p.csv"],
        ["pack", data, "--output", out / "pack"],
        ["embed", model, "--data_path", data, "--output", tmp_path / "f.npz", "--cache_dir", out],
    ]
    for words in retries:
        killed_while_writing(out)
        assert cli(*words)[0] == 0 and not list(out.rglob("*.partial"))
    with atomic_path(out / "slow") as partial:
        partial.write_text("whole")
        write_text(out / "quick", "")
    assert (out / "slow").read_text() == "whole"


@pytest.mark.parametrize("failing", ["os.fsync", "maskwork.core.run.run_folder.append_line"])
def test_a_full_disk_is_reported_with_the_path(failing, tmp_path, monkeypatch, cli):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(failing, no_room)
    status, _, error = cli(*runs.command("mae", tmp_path / "run"))
    where = tmp_path / "run" / ("config.yaml" if failing == "os.fsync" else "")
    assert status == 2 and f"{where}: No space left" in error
