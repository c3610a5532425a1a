import errno
import json
import pickle
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
from PIL import Image

from maskwork.commands.pack import pack
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.index_file import write_archive
from maskwork.datasets.sources.packs import samples as pack_samples
from maskwork.datasets.sources.packs import writer as pack_writer
from maskwork.datasets.sources.packs.reader import INDEX_NAME, UNFINISHED_NAME
from maskwork.errors import NewerFormat, RunFailed, UserError
from maskwork.upgrade.indexes import PACK
from tests.datasets.sample_files import difference, encode, listed, make_files, open_all, open_splits, scene, whole

NAMES = [f"train/{label}/{i}.{suffix}" for label in "aé" for i in range(2) for suffix in ("JPEG", "png")]
NAMES += ["val/é/x.y.jpg", "test/1.jpg"]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "pack-v1"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(pack_writer, "SHARD_SAMPLES", 3)
    return make_files(tmp_path / "data", NAMES, images=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pack"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.tar")}


@pytest.mark.parametrize("part", [".", "train"])
def test_a_pack_gives_what_its_folder_gives(part, data, out, capsys):
    summary = pack(str(data / part), str(out), num_workers=2)
    assert json.loads(json.dumps(summary))["train"] == 8 and capsys.readouterr().out == ""
    for loose, packed in zip(open_splits(data / part, labelled=True), open_splits(out, labelled=True)):
        packed = pickle.loads(pickle.dumps(packed))
        assert listed(packed, out) == listed(loose, data / part) and packed.fingerprint == loose.fingerprint
        assert all(np.array_equal(whole(packed.open(i)), whole(loose.open(i))) for i in range(len(loose)))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset_reads_the_original_bytes_and_labels(data, out):
    webdataset = pytest.importorskip("webdataset")
    pack(str(data), str(out))
    shards = sorted(map(str, out.glob("train-*.tar")))
    found = {}
    for sample in webdataset.WebDataset(shards, shardshuffle=False):
        found[json.loads(sample["json"])["path"]] = (sample.get("jpg") or sample["png"], int(sample["cls"]))
    assert len(shards) == 3
    assert found == {name: ((data / name).read_bytes(), "aé".index(name[6])) for name in NAMES[:8]}


def test_short_side_shrinks_upright_and_never_enlarges(tmp_path, out):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = make_files(tmp_path / "data", ["small.png"], images=True)
    (data / "large.jpg").write_bytes(encode(scene(200, 300).transpose(Image.Transpose.ROTATE_90), exif=exif))
    pack(str(data), str(out), short_side=100)
    source = open_all(out)
    assert difference(whole(source.open(0)), scene(100, 150)) < 4
    assert np.array_equal(whole(source.open(1)), scene())
    assert source.fingerprint != open_all(data).fingerprint
    pack(str(out), str(tmp_path / "smaller"), short_side=24)
    assert open_all(tmp_path / "smaller").open(1).width == 32


def test_a_pack_of_a_pack_can_have_other_groups(data, out, tmp_path):
    pack(str(data), str(out), group_column="folder", label_column="folder", find_splits=False)
    pack(str(out), str(tmp_path / "again"), group_pattern=r"([^/]*)$")
    assert len(set(open_all(tmp_path / "again").groups)) == 6


def test_bad_files_are_named_counted_and_keep_their_place(data, out, caplog):
    bad = data / "train/a/0.JPEG"
    bad.write_bytes(bad.read_bytes()[:-50])
    summary = pack(str(data), str(out))
    assert (summary["bad_count"], summary["bad_files"]) == (1, [str(bad)]) and caplog.text.count(str(bad)) == 1
    train = open_splits(out).train
    assert len(train) == 8 and train.open(1).width == 64
    with pytest.raises(BadFile, match="truncated"):
        train.open(0)


def test_data_that_is_all_bad_makes_no_pack_until_it_is_mended(tmp_path, out):
    with pytest.raises(UserError, match="None of the 1 files"):
        pack(str(make_files(tmp_path / "data", ["1.jpg"])), str(out))
    assert pack(str(make_files(tmp_path / "data", ["1.jpg"], images=True)), str(out))["bad_count"] == 0


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Disk full"), RunFailed)]
)
def test_an_interrupted_pack_is_refused_and_then_continued(failure, raised, data, out, tmp_path, monkeypatch):
    pack(str(data), str(tmp_path / "unbroken"))
    add, prepare, prepared = pack_writer._add, pack_samples._prepare, []

    def fail_in_the_third_shard(*args):
        if (out / "train-000001.tar").exists():
            raise failure
        add(*args)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(pack_writer, "_add", fail_in_the_third_shard)
        pack(str(data), str(out))
    with pytest.raises(UserError, match=r"unfinished.*maskwork pack"):
        open_splits(out)
    with pytest.raises(UserError, match="another --short_side"):
        pack(str(data), str(out), short_side=16)
    make_files(out, [".left-by-a-kill.partial"])
    monkeypatch.setattr(pack_samples, "_prepare", lambda *args: prepared.append(args) or prepare(*args))
    pack(str(data), str(out))
    assert len(prepared) == len(NAMES) - 6 and contents(out) == contents(tmp_path / "unbroken")
    assert {path.name for path in out.iterdir()} == {INDEX_NAME, *contents(out)}


def test_shards_also_close_when_they_are_large(data, out, monkeypatch):
    monkeypatch.setattr(pack_writer, "SHARD_BYTES", 1)
    assert pack(str(data), str(out))["shards"] == len(NAMES)
    assert np.array_equal(whole(open_splits(out).train.open(3)), whole(open_splits(data).train.open(3)))


def test_nothing_else_is_overwritten(data, out):
    for taken in (data, data / NAMES[0]):
        with pytest.raises(UserError, match="not a pack"):
            pack(str(data), str(taken))
    summary, before = pack(str(data), str(out)), contents(out)
    assert pack(str(data), str(out)) == summary
    with pytest.raises(UserError, match="other files"):
        pack(str(data / "train"), str(out))
    assert contents(out) == before


def test_two_writers_cannot_share_a_pack(data, out):
    (out / UNFINISHED_NAME).mkdir(parents=True)
    with filelock.FileLock(out / UNFINISHED_NAME / "lock"), pytest.raises(UserError, match="Another job"):
        pack(str(data), str(out))


def test_mistakes_are_reported_together(tmp_path, out):
    with pytest.raises(UserError, match="3 problems"):
        pack(str(tmp_path / "missing"), str(out), short_side=0, num_workers=-1)
    assert not out.exists()


def test_a_pack_of_version_1_still_opens():
    train, validation = open_splits(FIXTURE, labelled=True)
    assert listed(train, FIXTURE) == [
        ("train/blue/1.png", "blue"),
        ("train/red/2.jpg", "red"),
        ("train/red/3.jpg", "red"),
    ]
    assert validation.targets.numbers.tolist() == [1]
    assert whole(train.open(0)).tolist() == [[[0, 0, 255]] * 3] * 2
    assert difference(whole(train.open(1)), np.full((8, 12, 3), [255, 0, 0])) < 3
    with pytest.raises(BadFile, match="empty"):
        train.open(2)


def test_a_newer_pack_a_cut_shard_and_a_video_recipe_are_refused(out):
    shutil.copytree(FIXTURE, out)
    with pytest.raises(UserError, match="pack of images"):
        open_splits(out, Reading(video=True))
    (out / "train-000000.tar").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"train-000000\.tar is missing or has the wrong size"):
        open_splits(out)
    write_archive(out / INDEX_NAME, PACK, {"version": PACK.version + 1}, {})
    with pytest.raises(NewerFormat, match="Upgrade"):
        open_splits(out)
