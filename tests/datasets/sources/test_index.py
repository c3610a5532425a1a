import os
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from maskwork.datasets.sources.containers import index
from maskwork.datasets.sources.splitting.select_splits import open_class_folders
from maskwork.errors import UserError
from tests.datasets.sample_files import listed, make_files


def files(root, cache_dir=None):
    names = index.index_files(root, cache_dir).names
    return [names[row] for row in range(len(names))]


@pytest.fixture
def scans(monkeypatch):
    """The folders that get listed, on a clock so late that all have settled."""
    prefixes, list_folder = [], index._list
    monkeypatch.setattr(index, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 10**12))
    monkeypatch.setattr(index, "_list", lambda *args: prefixes.append(args[1]) or list_folder(*args))
    return prefixes


def test_a_hit_lists_and_writes_nothing_and_a_change_lists_one_folder(tmp_path, scans):
    root, cache = make_files(tmp_path / "data", ["a/1.jpg", "b/1.jpg", "c/1.jpg"]), tmp_path / "cache"
    os.utime(root / "b", (0, 0))
    first = files(root, cache)
    (saved,) = cache.iterdir()
    inode = saved.stat().st_ino
    scans.clear()
    assert files(root, cache) == first and scans == [] and saved.stat().st_ino == inode
    make_files(root, ["b/0.jpg"])
    assert files(root, cache) == ["a/1.jpg", "b/0.jpg", "b/1.jpg", "c/1.jpg"] and scans == ["b/"]


def test_a_change_within_one_tick_of_a_coarse_clock_is_noticed(tmp_path, monkeypatch):
    second, stamp = time.time_ns() // 10**9 * 10**9, index._stamp
    frozen = SimpleNamespace(st_mtime_ns=second, st_ctime_ns=second, st_size=0)
    monkeypatch.setattr(index, "_stamp", lambda status: stamp(frozen))
    assert files(make_files(tmp_path, ["1.jpg"])) == ["1.jpg"]
    assert files(make_files(tmp_path, ["2.jpg"])) == ["1.jpg", "2.jpg"]


@pytest.mark.parametrize("seed", range(3))
def test_the_cached_index_equals_a_fresh_walk_after_any_changes(seed, tmp_path):
    rng, pieces = random.Random(seed), ["a", "B", "c d", "é", "a.b", os.fsdecode(b"\xff")]
    for _ in range(25):
        folder = tmp_path.joinpath(*rng.choices(pieces, k=rng.randrange(3)))
        action = rng.choice(["add", "add", "remove", "rename", "remove folder"])
        if action == "add":
            make_files(folder, [f"{name}.jpg" for name in rng.choices(pieces, k=3)])
        elif action == "remove folder" and folder != tmp_path:
            shutil.rmtree(folder, ignore_errors=True)
        for path in sorted(folder.glob("*.jpg"))[:1]:
            if action == "remove":
                path.unlink()
            elif action == "rename":  # as rsync does, putting the folder's time back
                before = folder.stat()
                path.rename(folder / "renamed.jpg")
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
        time.sleep(rng.choice([0, 0, 0.025]))  # some listings settle and are reused
        found = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.jpg")]
        assert files(tmp_path) == [str(path) for path in sorted(found, key=lambda path: (path.parent.parts, path.name))]


def test_data_sets_and_filters_do_not_share_results(tmp_path, scans):
    one, two = make_files(tmp_path / "one", ["a/1.jpg", "a/2.dat"]), make_files(tmp_path / "two", ["train/3.jpg"])
    for _ in range(2):
        assert listed(open_class_folders(one), one) == [("a/1.jpg", "a")]
        assert listed(open_class_folders(two), two) == [("train/3.jpg", "train")]
        assert listed(open_class_folders(one, is_valid_file=lambda path: path.endswith(".dat")), one) == [
            ("a/2.dat", "a")
        ]
    with pytest.raises(UserError, match="accepts none"):
        open_class_folders(one, is_valid_file=lambda path: False)


def test_an_unwritable_cache_only_costs_a_scan(tmp_path, caplog):
    make_files(tmp_path, ["data/1.jpg", "blocked"])
    assert files(tmp_path / "data", tmp_path / "blocked" / "cache") == ["1.jpg"]
    assert "--cache_dir" in caplog.text
    assert os.listdir(tmp_path / "data") == ["1.jpg"]


def test_litter_is_ignored(tmp_path):
    litter = ["._1.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/a/1.jpg", ".ipynb_checkpoints/1.jpg", "a/@eaDir/1.jpg"]
    make_files(tmp_path, ["a/1.jpg", *litter])
    os.mkfifo(tmp_path / "pipe.jpg")
    assert files(tmp_path) == ["a/1.jpg"]


def test_links_are_followed_and_loops_end(tmp_path):
    make_files(tmp_path, ["data/a/1.jpg", "elsewhere/2.jpg", "private/3.jpg"])
    links = {"b": "../elsewhere", "a/4.jpg": "1.jpg", "a/root": "..", "a/up": "../..", "b/back": "../data", "me": "me"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert files(tmp_path / "data") == ["a/1.jpg", "a/4.jpg", "b/2.jpg"]


def test_folders_that_all_link_to_each_other_do_not_explode(tmp_path):
    make_files(tmp_path, [f"{i}/x.jpg" for i in range(12)])
    for i in range(12):
        for j in range(12):
            (tmp_path / f"{i}/to{j}").symlink_to(f"../{j}")
    assert len(files(tmp_path)) == 12 * 12


def test_a_linked_drive_is_found_once_it_is_mounted(tmp_path, scans, caplog):
    root = make_files(tmp_path / "data", ["1.jpg"])
    (root / "more").symlink_to(tmp_path / "drive")
    assert files(root) == ["1.jpg"] and "Leaving out" in caplog.text
    make_files(tmp_path, ["drive/2.jpg"])
    assert files(root) == ["1.jpg", "more/2.jpg"]


def test_finding_samples_does_not_import_torch():
    code = "import sys, maskwork.datasets.sources.splitting.select_splits; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
