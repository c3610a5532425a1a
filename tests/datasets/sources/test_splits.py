"""Test data is never trained on, and a class is never taken for a split unannounced."""

import logging

import pytest

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import SPLIT_NAMES
from maskwork.errors import UserError
from tests.datasets.sample_files import make_files, open_splits


def rows(path, **layout):
    catalog = read_catalog(path, Reading(layout=LayoutSettings(**layout)))
    splits = map(SPLIT_NAMES.get, catalog.splits.tolist())
    return list(zip(catalog.listing.names, splits, map(catalog.targets.text, range(len(catalog)))))


@pytest.mark.parametrize(
    "folders",
    [
        "training_set/cat=train,cat training_set/dog=train,dog test_set/cat=test,cat",
        "TrainImages/a=train,a TrainImages/b=train,b Val2017/a=validation,a held-out/b=test,b",
        "seg_train/seg_train/a=train,a seg_train/seg_train/b=train,b seg_test/seg_test/a=test,a seg_pred/x=unused,",
        "raw/v1/train/a=train,a raw/v1/train/b=train,b raw/v1/dev/a=validation,a raw/v1/testset/b=test,b",
        "cat/train=train,cat cat/test=test,cat dog/train=train,dog dog/test=test,dog",
        "bottle/train/good=train,bottle bottle/test/bad=test,bottle nut/train/good=train,nut nut/test/good=test,nut",
        "cat=train,cat dog=train,dog test=test,",
        "cat=train,cat cat/old/test=test,cat dog=train,dog",
        "bus=train,bus car=train,car train=train,train",
        "valid/a=train,valid invalid/a=train,invalid",
        "bullet_train=train,bullet_train test_tube=train,test_tube a=train,a b=train,b c=train,c",
        "animals/cat=train,animals vehicles/train/steam=train,vehicles",
        "train/train=train,train train/bus=train,bus val/train=validation,train",
    ],
)
def test_folders(folders, tmp_path):
    expected = {f"{name}/1.jpg": tuple(rest.split(",")) for name, rest in (one.split("=") for one in folders.split())}
    assert {name: tuple(rest) for name, *rest in rows(make_files(tmp_path, expected))} == expected


def test_a_guess_is_stated_with_the_flag_that_overrules_it(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    make_files(tmp_path, ["control/1.jpg", "test/1.jpg"])
    assert rows(tmp_path)[1][1] == "test" and "test (test). If they are classes, add --no_find_splits" in caplog.text
    assert [row[1:] for row in rows(tmp_path, find_splits=False)] == [("train", "control"), ("train", "test")]


@pytest.fixture
def table(tmp_path):
    make_files(tmp_path, ["a.jpg", "b.jpg", "small/a.jpg", "full size/a  1.jpg", "train/a.jpg", "test/a.jpg"])

    def read(text, **layout):
        (tmp_path / "list.csv").write_text(text.replace("/ ", "\n"))
        return "/ ".join(",".join(row) for row in rows(tmp_path / "list.csv", **layout))

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("thumbnail,path,label/ small/a.jpg,a.jpg,x", "a.jpg,train,x"),
        (
            "path,label,phase/ a.jpg,x,train/ b.jpg,y,dev/ a.jpg,x,Test",
            "a.jpg,train,x/ b.jpg,validation,y/ a.jpg,test,x",
        ),
        ("path,label,is_valid/ a.jpg,x,False/ b.jpg,y,True", "a.jpg,train,x/ b.jpg,validation,y"),
        (
            "path,kind,is_test,is_val/ a.jpg,x,0,0/ b.jpg,y,1,0/ a.jpg,x,0,1",
            "a.jpg,train,x/ b.jpg,test,y/ a.jpg,validation,x",
        ),
        ("path,label,is_train/ a.jpg,x,1/ b.jpg,y,0", "a.jpg,train,x/ b.jpg,test,y"),
        ("path,phase/ a.jpg,mitosis/ b.jpg,interphase", "a.jpg,train,mitosis/ b.jpg,train,interphase"),
        ("a.jpg,valid/ b.jpg,invalid", "a.jpg,train,valid/ b.jpg,train,invalid"),
        ("path,label/ a.jpg,train/ b.jpg,test", "a.jpg,train,train/ b.jpg,train,test"),
        ("a.jpg 0/ full size/a  1.jpg 1", "a.jpg,train,0/ full size/a  1.jpg,train,1"),
        ("1 full size/a  1.jpg/ 0 a.jpg", "full size/a  1.jpg,train,1/ a.jpg,train,0"),
        ("train/a.jpg,x/ test/a.jpg,x", "train/a.jpg,train,x/ test/a.jpg,test,x"),
    ],
)
def test_lists(table, text, expected):
    assert table(text) == expected


def test_a_column_is_judged_by_all_its_rows(table):
    assert table("a.jpg,/ " * 150 + "b.jpg,x").endswith("a.jpg,train,/ b.jpg,train,x")
    assert table("path,label,use/ " + "a.jpg,x,/ " * 150 + "b.jpg,x,test").endswith("a.jpg,train,x/ b.jpg,test,x")
    assert table("a.jpg,train/ " * 150 + "b.jpg,truck").endswith("a.jpg,train,train/ b.jpg,train,truck")


@pytest.mark.parametrize(
    ("text", "message", "cure", "expected"),
    [
        (
            "left,right/ a.jpg,b.jpg",
            "'left', 'right'. Choose one with --path_column",
            {"path_column": "right"},
            "b.jpg,train,",
        ),
        ("path,x,y/ a.jpg,train,test/ b.jpg,test,train", "Give --split_column", {"split_column": "3"}, "a.jpg,test,"),
        (
            "path,label,use/ a.jpg,x,train/ b.jpg,x,test/ b.jpg,x,tset",
            "line 4: the split is 'tset'",
            {"find_splits": False},
            "a.jpg,train,x",
        ),
    ],
)
def test_what_is_ambiguous_is_refused_until_a_flag_settles_it(table, text, message, cure, expected):
    with pytest.raises(UserError, match=message):
        table(text)
    assert table(text, **cure).startswith(expected)


def test_a_mistake_in_the_first_row_is_no_header(table):
    with pytest.raises(UserError, match=r"line 1: 'a\.jgp'"):
        table("a.jgp,x/ b.jpg,y")
    with pytest.raises(UserError, match=r"other columns .* are: kind"):
        table("path,kind/ a.jpg,x", label_column="class")


def test_the_log_names_what_was_found(table, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    table("path,width,split/ a.jpg,480,train/ b.jpg,640,train/ a.jpg,480,test")
    open_splits(tmp_path / "list.csv")
    assert "Labels: the column 'width', which is a guess" in caplog.text
    assert "Samples: 2 train, 1 test. Classes: '480' (1), '640' (1)." in caplog.text
