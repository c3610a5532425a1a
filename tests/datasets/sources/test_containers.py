"""The same samples as a folder, a zip file, shards, Parquet and a Dataset."""

import logging
import os
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.commands.embed import embed
from maskwork.commands.pack import pack
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import BadFile
from maskwork.datasets.sources.containers.archives import contents
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.errors import UserError
from tests import kill_runs, runs
from tests.datasets.sample_files import encode, open_all, open_splits, scene, whole
from tests.datasets.sources.cases import write_parquet, write_tar, write_zip

PICTURE = encode(scene())


class Pairs:
    classes = ["blue", "red"]

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index]), torch.tensor(self.classes.index(self.paths[index].parent.name))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    folder = runs.make_classes(root / "folder")
    splits = {split: sorted((folder / split).glob("*/*")) for split in ("train", "validation")}
    files = {str(path.relative_to(folder)): path.read_bytes() for paths in splits.values() for path in paths}
    for split, paths in splits.items():
        for number, part in enumerate((paths[:7], paths[7:])):
            samples = [{f"{i}.jpg": p.read_bytes(), f"{i}.cls": p.parent.name.encode()} for i, p in enumerate(part)]
            write_tar(root / f"shards/x-{split}-{number}.tar", {n: d for one in samples for n, d in one.items()})
            columns = {
                "image": [{"bytes": path.read_bytes(), "path": path.name} for path in part],
                "label": [Pairs.classes.index(path.parent.name) for path in part],
            }
            write_parquet(root / f"parquet/data/{split}-0000{number}-of-00002.parquet", columns, label=Pairs.classes)
    wrapped = {f"wrapper/{name}": data for name, data in reversed(files.items())}
    return {
        "folder": folder,
        "zip": write_zip(root / "all.zip", {**wrapped, "__MACOSX/wrapper/train/red/._0.jpg": b"x"}),
        "tar": write_tar(root / "all.tar", files),
        "shards": root / "shards",
        "parquet": root / "parquet",
        "dataset": {split: Pairs(paths) for split, paths in splits.items()},
    }


@pytest.mark.parametrize("form", ["zip", "tar", "shards", "parquet", "dataset"])
def test_every_form_trains_evaluates_and_embeds_as_the_folder_does(form, forms, tmp_path):
    found = []
    for name in ("folder", form):
        runs.train("classifier", tmp_path / name, data_path=forms[name], num_workers=int(name == form))
        embed(tmp_path / name, forms[name], tmp_path / "f.npz")
        result = maskwork.evaluate(tmp_path / name, forms[name])
        found.append((np.load(tmp_path / "f.npz")["features"].tolist(), result["classes"], result["confusion_cells"]))
    runs.assert_identical(tmp_path / "folder", tmp_path / form)
    assert found[0] == found[1] and len(found[0][0]) == 35


@pytest.mark.slow
@pytest.mark.parametrize("form", ["zip", "shards", "parquet"])
def test_kill_and_resume(form, forms, tmp_path):
    kill_runs.kill_and_resume(1, 1, tmp_path, ("classifier",), data_path=forms[form], cache_dir=tmp_path / "cache")
    assert len(runs.losses(tmp_path / "trial-0")) == kill_runs.STEPS


def test_a_run_on_a_dataset_resumes_with_it(forms, tmp_path):
    data = forms["dataset"]["train"]
    for name in ("whole", "parts"):
        runs.train("mae", tmp_path / name, data_path=data, checkpoint_steps=3)
    (tmp_path / "parts/checkpoints/step-00000006.safetensors").unlink()
    with pytest.raises(UserError, match="has changed"):
        runs.train("mae", tmp_path / "parts", data_path=torch.utils.data.Subset(data, range(20)), resume=True)
    maskwork.pretrain(output=tmp_path / "parts", data_path=data, resume=True)
    runs.assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_a_datasets_own_list_of_labels_is_used_only_if_it_is_true(forms):
    data = Pairs(forms["dataset"]["train"].paths)
    data.targets = [0] * len(data)
    assert open_splits(data, labelled=True).train.targets.names == ["blue", "red"]
    with pytest.raises(UserError, match="a length and an index"):
        open_all(iter([]))


def labels(path, **layout):
    catalog = read_catalog(path, Reading(layout=LayoutSettings(**layout)))
    return [catalog.targets.text(row) or None for row in range(len(catalog))]


def test_the_fields_of_shards(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    fields = {"jpg": PICTURE, "seg.png": b"", "json": b'{"label": 3, "site": "north"}'}
    path = write_tar(tmp_path / "a.tar", {f"{key}.{field}": data for key in "xy" for field, data in fields.items()})
    assert labels(path) == ["3"] * 2 and "jpg is used, which is a guess" in caplog.text
    assert labels(path, label_column="site", path_column="seg.png") == ["north"] * 2
    with pytest.raises(UserError, match="are: label, site"):
        labels(path, label_column="colour")
    dotted = {f"{name}/img.{number}.jpg": PICTURE for name in "ab" for number in range(3)}
    assert labels(write_tar(tmp_path / "dotted.tar", dotted)) == list("aaabbb")


def test_archives_named_after_classes_or_splits(tmp_path):
    for name in ("classes/cat", "classes/dog", "splits/train-0", "splits/holdout-0", "splits/extra"):
        write_tar(tmp_path / f"{name}.tar", {"1.jpg": PICTURE})
    assert labels(tmp_path / "classes") == ["cat", "dog"] and labels(tmp_path / "splits") == [None] * 3
    train = open_splits(tmp_path / "splits").train
    assert len(train) == 1 and train.name(0).endswith("train-0.tar/1.jpg")


def test_parquets_columns(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    columns = {"front": [PICTURE, None], "back": [PICTURE] * 2, "fine": [1, -1], "coarse": [0, 0]}
    path = write_parquet(tmp_path / "a.parquet", columns, fine=["a", "b"], coarse=["c"])
    with pytest.raises(UserError, match="--path_column"):
        labels(path)
    with pytest.raises(UserError, match="--label_column"):
        open_splits(path, Reading(layout=LayoutSettings(path_column="back")), labelled=True)
    caplog.clear()
    assert [labels(path, path_column="front", label_column="fine") for _ in range(2)] == [["b", None]] * 2
    assert caplog.text.count("Copying the images") == 1
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"maskwork\[parquet\]"):
        labels(path)


def test_a_changed_container_is_read_again_and_a_damaged_one_is_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"1.jpg": PICTURE})
    assert len(open_all(path)) == 1 and len(open_all(write_tar(path, {"1.jpg": PICTURE, "2.jpg": PICTURE}))) == 2
    for size in (512 + -(-len(PICTURE) // 512) * 512, 700):
        os.truncate(path, size)
        with pytest.raises(UserError, match="cut short"):
            open_all(path)
    path = write_zip(tmp_path / "a.zip", {"1.jpg": PICTURE}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(PICTURE[-20:], bytes(20)))
    with pytest.raises(BadFile, match="checksum"):
        open_all(path).open(0)


def test_what_cannot_be_read_in_place_can_be_packed(tmp_path):
    members = {"a/1.jpg": PICTURE, "b/2.jpg": PICTURE}
    path = write_tar(tmp_path / "a.tar.gz", members, "w:gz")
    for output in ("first", "second"):
        with pytest.raises(UserError, match="maskwork pack"):
            open_all(path)
        packed = pack(str(path), str(tmp_path / output))["output"]
        assert labels(packed) == ["a", "b"] and whole(open_all(packed).open(1)).shape == (48, 64, 3)
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(UserError, match=r"a\.tar\.gz is damaged or cut short"):
        pack(str(path), str(tmp_path / "third"))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_is_read_in_place_however_it_is_compressed(method, tmp_path):
    assert open_all(write_zip(tmp_path / "a.zip", {"1.jpg": PICTURE}, method)).encoded(0) == PICTURE


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_from_macos_and_windows(encoding, tmp_path):
    name = "café".encode(encoding)
    path = write_zip(tmp_path / "a.zip", {f"{'Q' * len(name)}/1.jpg": b"", "tea/1.jpg": b""})
    path.write_bytes(path.read_bytes().replace(b"Q" * len(name), name))
    assert labels(path) == ["café", "tea"]


def test_a_metadata_file_may_have_a_title(tmp_path):
    table = "My images, 2024;\r\n;\r\nfile_name;label\r\n1.jpg;café\r\n".encode("cp1252")
    assert labels(write_zip(tmp_path / "a.zip", {"1.jpg": PICTURE, "metadata.csv": table})) == ["café"]


def test_too_many_members_are_refused(forms, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "MAX_MEMBERS", 5)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 5)
    many = write_zip(tmp_path / "a.zip", {f"{number}.jpg": b"" for number in range(6)})
    monkeypatch.setattr(zipfile.ZipFile, "infolist", None)
    for path in (many, forms["tar"], forms["parquet"]):
        with pytest.raises(UserError, match="limit of 5 members"):
            open_all(path, Reading(cache_dir=tmp_path))
