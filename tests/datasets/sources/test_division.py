import logging
import pickle
import shutil

import numpy as np
import pytest

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.base import Subset
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.splitting.division import divide
from maskwork.datasets.sources.splitting.select_splits import Selection, open_files
from maskwork.errors import UserError
from tests.datasets.sample_files import encode, listed, make_files, open_all, open_splits, scene, whole

UNSPLIT = [
    f"{name}/{i}.jpg" for name, count in {"ant": 40, "bee": 10, "cow": 2, "doe": 1}.items() for i in range(count)
]


@pytest.mark.parametrize("held", ["validation", "val", "Valid"])
def test_labels_go_by_name_so_a_class_absent_from_validation_shifts_nothing(held, tmp_path):
    make_files(tmp_path, ["train/a/1.jpg", "train/b/deep/2.PNG", "train/b/x.txt", f"{held}/b/3.jpg", "test/4.jpg"])
    train, validation = open_splits(tmp_path, labelled=True)
    assert listed(train, tmp_path) == [("train/a/1.jpg", "a"), ("train/b/deep/2.PNG", "b")]
    assert validation.targets.names == ["a", "b"] and validation.targets.numbers.tolist() == [1]
    assert len(open_all(tmp_path)) == 4


def test_pretraining_takes_any_layout_and_holds_nothing_out(tmp_path):
    train, validation = open_splits(make_files(tmp_path / "flat", ["1.jpg", "2.jpg"]))
    assert train.targets.names == [] and train.targets.numbers.tolist() == [-1, -1] and validation is None
    train, validation = open_splits(make_files(tmp_path / "mixed", ["1.jpg", "a/b/2.jpg"]))
    assert listed(train, tmp_path / "mixed") == [("1.jpg", None), ("a/b/2.jpg", "a")] and validation is None
    train, validation = open_splits(make_files(tmp_path / "split", ["train/a/1.jpg", "val/2.jpg"]))
    assert len(train) == 1 and validation is None


def test_train_can_be_a_class(tmp_path):
    make_files(tmp_path, ["bus/1.jpg", "train/2.jpg"])
    assert open_splits(tmp_path).train.targets.names == ["bus", "train"]


def test_a_link_from_val_to_validation_is_not_counted_twice(tmp_path):
    make_files(tmp_path, ["train/a/1.jpg", "validation/a/2.jpg"])
    (tmp_path / "val").symlink_to("validation")
    assert len(open_splits(tmp_path).validation) == 1


def test_the_seeded_split_is_stratified_repeatable_and_stable(tmp_path, caplog):
    def split():
        sources = open_splits(tmp_path, labelled=True, validation_share=0.2)
        return [{name for name, _ in listed(source, tmp_path)} for source in sources]

    caplog.set_level(logging.INFO)
    make_files(tmp_path, UNSPLIT)
    train, held = split()
    assert "so 11 samples are held out" in caplog.text
    assert train | held == set(UNSPLIT) and not train & held
    assert sorted(name[:3] for name in held) == ["ant"] * 8 + ["bee"] * 2 + ["cow"]
    assert split()[1] == held
    record = divide(tmp_path, labelled=True, validation_share=0.2).manifest()
    evaluated, _ = Selection.of(read_catalog(tmp_path, Reading()), Reading(), record).scored(
        None, ["ant", "bee", "cow", "doe"]
    )
    assert {name for name, _ in listed(evaluated, tmp_path)} == held
    make_files(tmp_path, ["ant/00.jpg"])
    assert len(held - split()[1]) <= 1


def test_evaluation_maps_labels_on_to_the_models_classes(tmp_path):
    make_files(tmp_path, ["train/a/1.jpg", "val/b/2.jpg", "val/c/3.jpg"])
    for path in (tmp_path, tmp_path / "val"):
        source, _ = Selection.of(read_catalog(path, Reading()), Reading()).scored(None, ["a", "b", "c"])
        assert source.targets.numbers.tolist() == [1, 2]
    with pytest.raises(UserError, match="the model lacks: 'c'"):
        Selection.of(read_catalog(tmp_path, Reading()), Reading()).scored(None, ["a", "b"])


def test_a_share_gets_a_notice_where_there_is_a_validation_split(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    make_files(tmp_path, ["train/a/0.jpg", "train/b/0.jpg", "validation/a/0.jpg"])
    open_splits(tmp_path, labelled=True)
    assert "validation_share" not in caplog.text
    open_splits(tmp_path, labelled=True, validation_share=0.3)
    assert "validation_share" in caplog.text


def test_files_without_a_class_are_left_out_of_labelled_data_with_a_notice(tmp_path, caplog):
    make_files(tmp_path, [*UNSPLIT, "preview.jpg", "ant/phone.HEIC"])
    assert sum(map(len, open_splits(tmp_path, labelled=True))) == len(UNSPLIT)
    assert "preview.jpg" in caplog.text and "phone.HEIC" in caplog.text


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "is empty"),
        (["a.rar"], {}, r"only other files such as a\.rar"),
        (["a.mp4"], {}, r"no images, only videos such as a\.mp4"),
        (["a.jpg"], {"video": True}, "only single images"),
        (["test/a/1.jpg", "val/a/1.jpg"], {}, "no training split"),
        (["1.jpg"], {"labelled": True}, "has no labels.*one folder per class"),
        (["images/1.jpg", "images/2.jpg"], {"labelled": True}, "only one class"),
        (["a/1.jpg", "b/1.jpg"], {"labelled": True}, "second sample"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/1.jpg"], {"labelled": True}, "validation split .* has no labels"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/images/1.jpg"], {"labelled": True}, "lacks: 'images'"),
        (UNSPLIT, {"labelled": True, "validation_share": 1}, "between 0 and 1"),
    ],
)
def test_unusable_data_is_explained(names, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_splits(make_files(tmp_path, names), Reading(options.pop("video", False)), **options)


@pytest.mark.parametrize(
    ("name", "message"), [("gone", "does not exist"), ("a.zip", "not a zip file"), ("a.mp4", "is a video")]
)
def test_an_unusable_path_is_explained(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_all(make_files(tmp_path, ["a.zip", "a.mp4"]) / name)


def test_the_fingerprint_follows_the_samples_and_not_their_place(tmp_path):
    root = make_files(tmp_path / "here", ["train/a/1.jpg", "train/b/2.jpg", "val/a/3.jpg"])
    before = open_splits(root).train.fingerprint
    root = make_files(root.rename(tmp_path / "there"), ["val/a/4.jpg"])
    assert open_splits(root).train.fingerprint == before
    (root / "train/b/2.jpg").rename(root / "train/b/5.jpg")
    assert open_splits(root).train.fingerprint != before


def test_a_source_survives_pickling_and_a_change_of_directory_and_reports_vanished_files(tmp_path, monkeypatch):
    monkeypatch.chdir(make_files(tmp_path, ["data/a/1.png"], images=True))
    source = pickle.loads(pickle.dumps(open_splits("data").train))
    monkeypatch.chdir("data")
    assert np.array_equal(whole(source.open(0)), scene())
    shutil.rmtree("a")
    with pytest.raises(BadFile, match=r"1\.png"):
        source.open(0)


def test_named_files_keep_their_order(tmp_path):
    make_files(tmp_path, ["b.png", "a"], images=True)
    source = open_files([str(tmp_path / "b.png"), str(tmp_path / "a")])
    assert listed(source, tmp_path) == [("b.png", None), ("a", None)] and source.open(1).width == 64
    assert listed(open_all(tmp_path / "b.png"), tmp_path) == [("b.png", None)]
    with pytest.raises(UserError, match="is a folder"):
        open_files([str(tmp_path)])


def test_a_subset_keeps_classes_and_takes_the_order_given(tmp_path):
    source = open_all(make_files(tmp_path, ["a/1.png", "b/2.png", "c/3.png"], images=True))
    part = Subset(source, [2, 0])
    assert listed(part, tmp_path) == [("c/3.png", "c"), ("a/1.png", "a")]
    assert np.array_equal(whole(part.open(0)), scene(seed=2))
    assert part.fingerprint != Subset(source, [0, 2]).fingerprint


def test_videos_and_leaf_folders_of_frames_are_samples(tmp_path):
    frames = [f"train/{folder}/{i}.jpg" for folder in ("run", "run/scene é", "run/scene2") for i in range(2)]
    make_files(tmp_path, [*frames, "train/jump/1.MP4", "train/jump/1.jpg", "train/jump/2.jpg", "val/run/2.webm"])
    train, validation = open_splits(tmp_path, Reading(video=True), labelled=True)
    expected = [("train/jump/1.MP4", "jump"), ("train/run/scene é", "run"), ("train/run/scene2", "run")]
    assert listed(train, tmp_path) == expected and validation.targets.numbers.tolist() == [1]
    make_files(tmp_path, ["train/run/scene2/3.jpg"])
    assert open_splits(tmp_path, Reading(video=True)).train.fingerprint != train.fingerprint


def test_frames_are_in_natural_order(tmp_path):
    for seed, name in enumerate(["f1.png", "f2.png", "f10.png", "._f1.png"]):
        (tmp_path / name).write_bytes(encode(scene(seed=seed), "PNG"))
    source = open_all(tmp_path, Reading(video=True))
    video = source.open(0)
    assert len(source) == 1 and source.name(0) == str(tmp_path) and video.frame_count == 3
    assert np.array_equal(video.crop([2], Box(0, 0, 48, 64), (48, 64))[0], scene(seed=2))


def test_the_real_flowers(real_data):
    train, validation = open_splits(real_data / "flowers", labelled=True)
    assert (len(train), len(validation), len(train.targets.names)) == (2134, 795, 5)  # two are copies
