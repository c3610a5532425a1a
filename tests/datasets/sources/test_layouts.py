"""Layouts as people have them, in which a guess could take the wrong samples, labels or splits."""

import collections
import itertools
import json
import logging
import os

import pytest

from maskwork.commands.pack import pack
from maskwork.datasets.sources.containers import fields
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.splitting.division import divide
from maskwork.datasets.sources.splitting.select_splits import Selection
from maskwork.errors import UserError
from maskwork.files import write_text
from tests.datasets.sample_files import open_splits
from tests.datasets.sources.cases import mask, picture, write, write_parquet, write_tar, write_zip
from tests.datasets.sources.test_labels import SEVERAL, how, learned, listed

SEEDS = itertools.count()
A_AND_B = "a/{}.png b/{}.png"


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level(logging.INFO, "maskwork")


def files(patterns, make=picture):
    """Four files for each pattern, none like another."""
    names = [pattern.format(n) for pattern in patterns.split() for n in range(4)]
    return {name: b"%d" % (n % 2) if name.endswith(".cls") else make(next(SEEDS)) for n, name in enumerate(names)}


def folder(root, contents):
    for name, content in contents.items():
        write(root / name, content)
    return root


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [("img/{}.png", "ann/{}.png"), ("train/in/x{}.png val/in/y{}.png", "out/x{0}_L.png out/y{0}_L.png")],
)
def test_masks_in_a_folder_of_any_name_are_known_by_mirroring_their_pictures(pictures, masks, tmp_path, caplog):
    root = folder(tmp_path, {**files(pictures), **files(masks, mask)})
    assert "masks are not classes" in read_catalog(root, how()).fault
    assert len(read_catalog(root, how())) == len(files(pictures)) and "--mask_files keep" in caplog.text


@pytest.mark.parametrize(("name", "known"), [("label_0", ()), ("manual", ("manual", "label_1"))])
def test_drawings_in_a_folder_that_is_plainly_a_class_are_no_masks(name, known, tmp_path):
    root = folder(tmp_path, {**files(name + "/{}.png", mask), **files("label_1/{}.png")})
    assert len(read_catalog(root, how()._replace(known=known))) == 8


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        (["filename,day,night", *(f"{c}/{n}.png,{n % 2},{1 - n % 2}" for c in "ab" for n in range(4))], "'day'"),
        (["filename,subset", *(f"{c}/{n}.png,north" for c in "ab" for n in range(4))], "'subset'"),
    ],
)
def test_class_folders_are_read_beside_a_table_about_something_else(table, warning, tmp_path, caplog):
    assert learned(folder(tmp_path, {**files(A_AND_B), "metadata.csv": table}))[1] == {"a": 4, "b": 4}
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (["filename,label", "a/0.png,one, two"], "line 2: there are more cells"),
        (b"", "is empty"),
        (["file_name,label"], "is empty"),
        (["id,label", "0,x"], "no column `file_name`"),
        (["file_name,label", "0.png,x"], "only files that are not there"),
        (b"\x00\x01", "not a text file"),
    ],
)
def test_a_table_that_cannot_be_used_stops_only_what_needs_labels(table, cause, tmp_path):
    contents = {**files(A_AND_B), "metadata.csv": write(tmp_path / "table", table).read_bytes()}
    for data in (folder(tmp_path / "data", contents), write_zip(tmp_path / "data.zip", contents)):
        assert len(open_splits(data).train) == len(read_catalog(data, how()._replace(as_written=True))) == 8
        with pytest.raises(UserError, match=f"metadata.csv.*{cause}.*--label_column folder"):
            learned(data)
        assert learned(data, label_column="folder")[1] == {"a": 4, "b": 4}


def test_names_in_a_table_win_over_folders_that_happen_to_agree(tmp_path):
    rows = [json.dumps({"file_name": name, "label": {"a": "cat", "b": "dog"}[name[0]]}) for name in files(A_AND_B)]
    assert learned(folder(tmp_path, {**files(A_AND_B), "metadata.jsonl": rows}))[0] == ["cat", "dog"]


@pytest.mark.parametrize("find_splits", [True, False])
def test_roboflows_tables_may_lack_a_class_and_have_unlabelled_rows(find_splits, tmp_path):
    tables = {
        "train/_classes.csv": ["filename, Unlabeled, a, b", "0.png,0,1,0", "1.png,0,0,1", "2.png,0,0,1", "3.png,1,0,0"],
        "valid/_classes.csv": ["filename, a", *(f"{n}.png,1" for n in range(4))],
    }
    root = folder(tmp_path, {**files("train/{}.png valid/{}.png"), **tables})
    assert learned(root, find_splits=find_splits)[1] == {"a": 5, "b": 2}


def test_one_hot_columns_are_not_guessed_beside_another_that_could_be_the_label(cases, tmp_path):
    table = listed(cases, tmp_path, "kind,day,night", (f"{'abc'[n % 3]},{n % 2},{1 - n % 2}" for n in range(30)))
    with pytest.raises(UserError, match="--label_column, as in A,B"):
        learned(table)
    assert learned(table, label_column="day,night")[0] == ["day", "night"]


def test_columns_beside_those_of_several_labels(cases, tmp_path, caplog):
    rows = (f"{n % 2},{n // 2 % 2},{'01u'[n % 3]},{'FM'[n == 0]}" for n in range(30))
    assert learned(listed(cases, tmp_path, "x,y,z,sex", rows), **SEVERAL)[0] == ["x", "y"]
    assert "'z' is not taken for a label" in caplog.text and "'sex' is not" not in caplog.text


def test_among_several_labels_na_is_named_in_a_list_and_is_a_class_as_a_folder(cases, tmp_path, caplog):
    assert learned(listed(cases, tmp_path, "labels", ["a|b", "NA"] * 10), **SEVERAL)[1] == {"a|b": 10}
    assert "10 samples with 'NA'" in caplog.text
    assert learned(folder(tmp_path / "data", files("NA/{}.png EU/{}.png")), **SEVERAL)[0] == ["EU", "NA"]


def test_records_and_boxes_are_no_rivals_of_a_column_of_classes(tmp_path):
    columns = {"kind": list("ab") * 2, "box": [[1.5, 2]] * 4, "about": [{"by": "x"}] * 4}
    table = write_parquet(tmp_path / "a.parquet", {"image": list(map(picture, range(4))), **columns})
    assert learned(table)[0] == ["a", "b"]


def test_a_row_for_each_label_is_merged_in_a_pack_that_was_made_without_the_flag(cases, tmp_path):
    packed = pack(str(cases / "lists/long.csv"), str(tmp_path / "pack"), num_workers=1)["output"]
    assert learned(packed, **SEVERAL)[1] == {"cat|wet": 20, "dog|dry": 20}
    with pytest.raises(UserError, match="--target labels"):
        learned(packed)


def test_ids_are_not_taken_from_the_wrong_split_or_from_the_labels(tmp_path):
    folder(tmp_path, files("train/{}.png test/{}.png"))
    rows = ["id,grade", *(f"{n},{n % 2}" for n in range(4))]
    for name, split in (("trainLabels.csv", "train"), ("testing.csv", "test")):
        assert read_catalog(write(tmp_path / name, rows), how()).listing.names[0] == f"{split}/0.png"
    with pytest.raises(UserError, match=r"could be test/0\.png or train/0\.png.*--image_root"):
        read_catalog(write(tmp_path / "sample_submission.csv", rows), how())
    with pytest.raises(UserError, match="line 2: '100' is not the id"):
        read_catalog(write(tmp_path / "train.csv", ["id,grade", *(f"10{n},{n % 2}" for n in range(8))]), how())


@pytest.mark.parametrize(
    ("archives", "train", "held"),
    [
        ({"part1": "part1/a/{}.png part1/b/{}.png", "part2": "part2/a/{}.png part2/b/{}.png"}, 14, 2),
        ({"train": "first/a/{}.png first/b/{}.png", "val": "second/a/{}.png"}, 8, 4),
        ({"train": "train/a/{}.png train/b/{}.png", "val": "train/a/{}.png"}, 8, 4),
    ],
)
def test_the_folder_that_an_archive_wraps_its_classes_in(archives, train, held, tmp_path):
    for name, patterns in archives.items():
        write_zip(tmp_path / f"{name}.zip", files(patterns))
    division = divide(tmp_path, labelled=True)
    assert (division.names, len(division.train), len(division.held)) == (["a", "b"], train, held)


def test_only_one_kind_of_archive_is_read_and_tables_about_shards_are_not_it(tmp_path, caplog):
    write_tar(tmp_path / "000.tar", files("{}.png {}.cls"))
    write_zip(tmp_path / "examples.zip", files("{}.png"))
    write_parquet(tmp_path / "000.parquet", {"url": ["x"] * 4})
    assert len(open_splits(tmp_path).train) == 4 and "2 archives" in caplog.text


@pytest.mark.parametrize(
    ("patterns", "layout", "count"),
    [
        ("{}.png {}.age.cls", {"label_column": "age.cls"}, 4),
        ("{}.input.png {}.output.cls", {"label_column": "output.cls"}, 4),
        ("{}.jpg {}.png", {}, 4),
        ("a/{}.png a/0.large.png", {}, 5),
    ],
)
def test_which_members_are_fields_of_one_sample(patterns, layout, count, tmp_path):
    catalog = read_catalog(write_tar(tmp_path / "a.tar", files(patterns)), how(**layout))
    assert len(catalog) == count and (not layout or catalog.targets.names == ["0", "1"])


def test_keys_that_differ_for_each_sample_do_not_each_become_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "_MOST_KEYS", 2)
    records = {f"{n}.json": json.dumps({f"key{n}": 1, "label": n % 2}).encode() for n in range(4)}
    catalog = read_catalog(write_tar(tmp_path / "a.tar", {**files("{}.png"), **records}), how())
    assert len(catalog.listing.columns) == 2 and collections.Counter(catalog.targets.numbers) == {0: 2, 1: 2}


def test_a_model_without_class_names_takes_folders_in_torchvisions_order_and_tables_in_their_own(cases, tmp_path):
    folders = folder(tmp_path, files("1/{}.png 2/{}.png 10/{}.png"))
    for data, names in ((folders, ["1", "10", "2"]), (cases / "order.parquet", ["tench", "goldfish", "shark"])):
        assert Selection.of(read_catalog(data, how()), how()).scored(None, list("012"), True)[0].targets.names == names


def test_writing_a_file_leaves_the_partial_files_of_other_programs(tmp_path):
    theirs, ours = (write(tmp_path / f".{name}.partial", b"") for name in ("download", "0f" * 16))
    write_text(tmp_path / "a.txt", "")
    assert theirs.exists() and not ours.exists()


def test_a_pack_needs_no_room_beside_its_output(cases, tmp_path, monkeypatch):
    (tmp_path / "drive").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    before = tmp_path.stat().st_mtime_ns
    assert pack(str(cases / "dots.tar"), str(tmp_path / "drive"), num_workers=1)["samples"] == 16
    assert tmp_path.stat().st_mtime_ns == before
