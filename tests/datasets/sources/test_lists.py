import os

import numpy as np
import pyarrow.parquet
import pytest

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.targets.label_sets import LabelSets
from maskwork.errors import UserError
from tests.datasets.sample_files import listed, make_files, open_all, open_splits

EXPECTED = [("im/b c.jpg", "big dog"), ("im/é.png", "1"), ("im/a.jpg", "café")]
PLAIN = "im/b c.jpg,big dog\nim/é.png,1\nim/a.jpg,café\n"


@pytest.fixture
def write(tmp_path):
    make_files(tmp_path, [name for name, _ in EXPECTED])

    def write(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_encodings_and_delimiters(encoding, delimiter, write, tmp_path):
    text = f"path,label\n{PLAIN}".replace(",", delimiter).replace("\n", "\r\n")
    assert listed(open_all(write(text, encoding)), tmp_path) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("/", "\\"),
        PLAIN.replace("é", "e\u0301"),
        PLAIN.replace(",1", ",1.0").replace(",", " , ").strip(),
        PLAIN.replace("\n", ",,\n,,,\n"),
        "sep=,\n" + PLAIN,
        "My images,\n,\n" + PLAIN + "# the end\n",
        "Images\n\nFile Name,Species\n" + PLAIN + "File Name,Species\n",
        "img,y\n" + PLAIN,
        '"im/b c.jpg" "big dog"\nim/é.png 1\nim/a.jpg café\n',
        "big dog;im/b c.jpg\n1;im/é.png\ncafé;im/a.jpg\n",
        ",photo,kind\n0,im/b c.jpg,big dog\n1,im/é.png,1\n2,im/a.jpg,café\n",
        'Class,note,Path\nbig dog,"two\nlines",im/b c.jpg\n1,,im/é.png\ncafé,x,im/a.jpg\n',
    ],
)
def test_ways_of_writing_the_same_list(text, write, tmp_path):
    assert listed(open_all(write(text)), tmp_path) == EXPECTED


def test_other_separators_in_a_title_or_a_cell_do_not_mislead(write, tmp_path):
    assert listed(open_all(write("# a; b\nim/a.jpg,cat\nim/é.png\n")), tmp_path)[0] == ("im/a.jpg", "cat")
    make_files(tmp_path, ["5.jpg", "7.jpg"])
    assert [name for name, _ in listed(open_all(write("id;age\n7;1,5\n5;2,7\n")), tmp_path)] == ["7.jpg", "5.jpg"]


@pytest.mark.parametrize("header", ["", "path,label,split\n"])
def test_the_split_column(header, write, tmp_path):
    path = write(header + "im/a.jpg,x,train\nim/é.png,y,Train\nim/b c.jpg,y,val\ngone.jpg,z,test\n")
    train, validation = open_splits(path, labelled=True)
    assert train.targets.names == ["x", "y"] and listed(validation, tmp_path) == [("im/b c.jpg", "y")]


def test_labels_are_optional_and_never_guessed_among_several_columns(write, tmp_path):
    for text in ["im/b c.jpg\n", f"{tmp_path}/im/b c.jpg\n", "id,path\n7,im/b c.jpg\n", "im/b c.jpg,640,480\n"]:
        assert listed(open_all(write(text)), tmp_path) == [("im/b c.jpg", None)]
    with pytest.raises(UserError, match=r"number 2, number 3 could hold them\. Give --label_column"):
        open_splits(write("im/b c.jpg,640,480\n"), labelled=True)


def test_videos_and_scenes(write, tmp_path):
    make_files(tmp_path, ["clip.mp4"])
    for text in ["im 3\nclip.mp4 4\n", "scene,label\nim,3\nclip.mp4,4\n"]:
        assert listed(open_all(write(text), Reading(video=True)), tmp_path) == [("im", "3"), ("clip.mp4", "4")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no images"),
        ("path,label\n", "names no images"),
        ("a.jpg,x\n", "relative to the list"),
        ("im/a.jpg,x\n,y\n", "line 2: '' is not the path"),
        ("path,label\nim/a,x\nim/a.jpg,x\n", "line 2: 'im/a' is not the path"),
        ("im/a.jpg,x\n\nclip.mp4,y\n", "line 3: clip.mp4 is a video"),
        ("path,split\nim/a.jpg,tarin\n", "line 2: the split is 'tarin'"),
        ("path,label\nim/a.jpg,cat, tabby\n", "line 2: there are 3 cells"),
        ('path,label\nim/a.jpg,"cat\nim/é.png,dog\n', "line 2: .*quotes are closed"),
        ("PK\3\4\0\0", "not a text file"),
    ],
)
def test_mistakes_are_explained(text, message, write):
    with pytest.raises(UserError, match=message):
        open_all(write(text))


def test_a_list_longer_than_the_rows_sampled_is_read_to_its_end(write):
    source = open_all(write(PLAIN * 100))
    assert len(source) == 300 and os.path.basename(source.name(299)) == "a.jpg"


def label_sets(data, **layout):
    source = open_splits(data, Reading(layout=LayoutSettings(**layout), targets=LabelSets)).train
    return [
        {source.targets.names[c] for c in row.nonzero()[0]}
        for row in source.targets.batch(np.arange(len(source)))["label"]
    ]


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("path,label\nim/a.jpg,cat|wet\nim/é.png,wet\n", {}),
        ("path,tags\nim/a.jpg,wet; cat\nim/é.png,wet;\n", {}),
        ('path,labels\nim/a.jpg,"cat, wet"\nim/é.png,wet\n', {}),
        ("path,labels\nim/a.jpg,cat wet\nim/é.png,wet\n", {}),
        ("path,label\nim/a.jpg,\"['cat', 'wet']\"\nim/é.png,['wet']\n", {}),
        ("id;path;cat;wet;width\n0;im/a.jpg;1;TRUE;640\n1;im/é.png;0.0;yes;480\n", {}),
        ("path,cat,wet,checked\nim/a.jpg,1,1,1\nim/é.png,,1,0\n", {"label_column": "cat,wet"}),
    ],
)
def test_several_labels_however_they_are_written(write, text, layout):
    assert label_sets(write(text), **layout) == [{"cat", "wet"}, {"wet"}]


def test_an_empty_list_is_none_of_the_labels(write):
    assert label_sets(write("path,label\nim/a.jpg,big cat|wet\nim/é.png,[]\n")) == [{"big cat", "wet"}, set()]


def test_several_labels_in_parquet_and_from_a_dataset(tmp_path):
    table = pyarrow.table({"image": [b"a", b"b"], "labels": [["cat", "wet"], ["wet"]]})
    pyarrow.parquet.write_table(table, tmp_path / "data.parquet")
    assert label_sets(tmp_path / "data.parquet") == [{"cat", "wet"}, {"wet"}]
    for labels in ([[0, 2], [2]], np.array([[1.0, 0, 1], [0, 0, 1]])):
        splits = open_splits([(None, one) for one in labels] * 9, Reading(targets=LabelSets), labelled=True)
        assert splits.train.targets.names == ["0", "2"] and splits.train.targets.batch(np.arange(16))["label"].sum(
            0
        ).tolist() == [9, 16]
