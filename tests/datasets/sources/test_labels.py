"""Labels are read rightly, or the reader stops with the cause and a flag that works."""

import collections
import json
import logging
import re

import numpy as np
import pytest

from maskwork.commands.pack import pack
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.splitting.division import divide
from maskwork.errors import UserError
from maskwork.jobs.prepare.settings import reading_of
from tests.datasets.sample_files import open_splits
from tests.datasets.sources.cases import encoded, mask, picture, vector, write, write_parquet, write_tar, write_zip

SEVERAL = {"target": "labels"}
VECTORS = collections.Counter("|".join(map(str, np.flatnonzero(vector(n)))) for n in range(40))


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level(logging.INFO, "maskwork")


def how(**layout):
    return reading_of(LayoutSettings(**layout), video=False)


def learned(path, **layout):
    """The classes, and how many of the training and validation samples have each label."""
    splits = open_splits(path, how(**layout), labelled=True)
    labels = (source.targets.text(index) for source in splits for index in range(len(source)))
    return splits.train.targets.names, dict(collections.Counter(labels))


def listed(cases, tmp_path, heading, cells):
    rows = (f"{cases}/lists/i/{n}.png,{cell}" for n, cell in enumerate(cells))
    return write(tmp_path / "list.csv", [f"path,{heading}", *rows])


@pytest.mark.parametrize(
    ("name", "layout", "expected"),
    [
        ("lists/missing.csv", {}, {"a": 20, "b": 10}),
        ("lists/missing.csv", {"missing_values": "empty"}, {"a": 20, "b": 10, "NA": 10}),
        ("missing.parquet", {}, {"0": 20, "1": 10}),
        ("missing.tar", {}, {"0": 20, "1": 10}),
        ("lists/numbered_tags.csv", SEVERAL, {"0|3": 10, "0|1": 10, "1": 10, "3": 10}),
        ("lists/vectors.csv", SEVERAL, VECTORS),
        ("vectors.parquet", SEVERAL, VECTORS),
        ("vectors.tar", SEVERAL, VECTORS),
        ("lists/long.csv", SEVERAL, {"cat|wet": 20, "dog|dry": 20}),
        ("lists/one_hot.csv", {}, {"mole": 14, "cyst": 13, "wart": 13}),
        ("metadata", {}, {"cat": 12, "dog": 12}),
        ("classes_csv", SEVERAL, {"": 7, "crack": 8, "rust": 5, "crack|rust": 4}),
        ("ids/train.csv", {}, {"0": 8, "1": 8}),
        ("masks_beside", {"mask_files": "skip"}, {"a": 8, "b": 8}),
        ("with_masks", {"mask_files": "keep"}, {"images": 16, "masks": 16}),
        ("zips", {}, {"healthy": 10, "sick": 10}),
        ("two_tars", {}, {"healthy": 10, "sick": 10}),
        ("glassware", {}, {"beaker": 10, "test_tube": 10}),
        ("dots.tar", {}, {"0": 8, "1": 8}),
        ("repeated_keys.tar", {}, {"0": 10, "1": 10}),
        ("links.tar", {}, {"a": 8, "b": 8}),
        ("few_masks.tar", {}, {"0": 8, "1": 8}),
        ("shards/train-{0000..0001}.tar", {}, {"0": 10, "1": 10}),
    ],
)
def test_the_samples_and_labels_in_place_and_in_a_pack(name, layout, expected, cases, tmp_path):
    assert learned(cases / name, **layout)[1] == expected
    packed = pack(str(cases / name), str(tmp_path / "pack"), num_workers=1, **layout)["output"]
    assert learned(packed, target=layout.get("target"))[1] == expected


@pytest.mark.parametrize(
    ("name", "layout", "classes"),
    [
        ("order.parquet", {}, ["tench", "goldfish", "shark"]),
        ("twelve.tar", {}, list(map(str, range(12)))),
        ("numbered", {}, list(map(str, range(12)))),
        ("lists/named_target.csv", SEVERAL, ["plane", "ship", "target"]),
        ("lists/vectors.csv", SEVERAL, list("0123")),
    ],
)
def test_classes_are_in_the_datas_own_order(name, layout, classes, cases):
    assert learned(cases / name, **layout)[0] == classes


@pytest.mark.parametrize(
    ("name", "layout", "message", "cure"),
    [
        ("lists/ages.csv", {}, r"'age' holds numbers.*30 different.*--target number", {"target": "number"}),
        ("lists/ages.csv", {}, "--target class", {"target": "class"}),
        ("with_masks", {}, r"has 16 masks, .* are not classes\. .*mask\. If", {"mask_files": "keep"}),
        ("masks_beside", {}, "16 masks.*--mask_files skip", {"mask_files": "skip"}),
        ("lists/uncertain.csv", SEVERAL, r"line 9: the column 'scar' has '-1'.*--uncertain", {"uncertain": "ignore"}),
        ("lists/vectors.csv", {}, "line 2 has the labels .*--target labels", SEVERAL),
        ("lists/long.csv", {}, "line 3: the file has the label 'wet' here and 'cat' above.*--target labels", SEVERAL),
        ("classes_csv", {}, "--target labels", SEVERAL),
    ],
)
def test_what_could_be_misread_stops_with_a_cure(name, layout, message, cure, cases):
    with pytest.raises(UserError, match=message):
        learned(cases / name, **layout)
    assert learned(cases / name, **layout, **cure)[1]
    assert len(open_splits(cases / name, how(**layout)).train) >= 16  # pre-training needs no labels


@pytest.mark.parametrize(("meaning", "label", "weight"), [("positive", 1, 1), ("negative", 0, 1), ("ignore", 0, 0)])
def test_what_an_uncertain_cell_means(meaning, label, weight, cases):
    targets = read_catalog(cases / "lists/uncertain.csv", how(**SEVERAL, uncertain=meaning)).targets
    batch = targets.batch(np.array([7]))
    assert targets.names == ["fluid", "mass", "scar"] and batch["label"].tolist() == [[1, 1, label]]
    assert batch.get("label_weight", np.ones((1, 3))).tolist() == [[1, 1, weight]]


@pytest.mark.parametrize(
    ("heading", "cell", "is_measured"),
    [
        ("age", lambda n: 20 + n % 20, True),
        ("cell_count", lambda n: n % 15, True),
        ("label", lambda n: n / 7, True),
        ("dose", lambda n: (0.5, 1.5)[n % 2], True),
        ("y", lambda n: 100 + 7 * (n % 20), True),
        ("boneage", lambda n: 1 + n % 12 * 3 // 2, True),
        ("cells", lambda n: n % 30, True),
        ("target", lambda n: 20 + n % 12, True),
        ("species", lambda n: n % 12, False),
        ("label", lambda n: f"00{100 + 7 * (n % 20)}", False),
        ("label", lambda n: n % 20, False),
        ("label", lambda n: (1.1, 1.2)[n % 2], False),
        ("species_id", lambda n: 100 + 7 * (n % 12), False),
        ("grade", lambda n: 1 + n % 5, False),
    ],
)
def test_measurements_are_told_from_numbered_classes(heading, cell, is_measured, cases, tmp_path):
    catalog = read_catalog(listed(cases, tmp_path, heading, map(cell, range(40))), how())
    assert ("holds numbers" in catalog.fault) == is_measured


@pytest.mark.parametrize(
    ("cells", "classes"),
    [("-1 1", ["-1", "1"]), ("-1 0 1", ["0", "1"]), ("-2 -1 1", ["-2", "-1", "1"]), ("None a nan N/A", ["None", "a"])],
)
def test_what_stands_for_no_label(cells, classes, cases, tmp_path, caplog):
    assert learned(listed(cases, tmp_path, "label", cells.split() * 10))[0] == classes
    assert ("--missing_values" in caplog.text) == ("-1" not in classes)


def test_a_stray_cell_among_flags_stops_and_an_unlabelled_test_split_has_no_labels(cases, tmp_path):
    rows = [f"{n % 2},{2 if n == 5 else n // 2 % 2},train" for n in range(30)] + [",,test"] * 10
    with pytest.raises(UserError, match="line 7: the column 'b' has '2' among 0 and 1"):
        learned(listed(cases, tmp_path, "a,b,split", rows), **SEVERAL)
    rows[5] = "1,0,train"
    assert read_catalog(listed(cases, tmp_path, "a,b,split", rows), how(**SEVERAL)).targets.labelled().sum() == 30


def test_ids_are_found_in_an_image_root_and_a_missing_or_doubtful_one_is_named(cases, tmp_path):
    table = write(tmp_path / "labels.csv", (cases / "ids/train.csv").read_text().split())
    with pytest.raises(UserError, match="--image_root"):
        learned(table)
    assert learned(table, image_root=str(cases / "ids"))[1] == {"0": 8, "1": 8}
    for name in ("a.png", "b.png", "b.jpg", "0.png", "1.png"):
        write(tmp_path / "images" / name, picture(0))
    for rows, message in (
        (["gone,0", "a,1"], "line 2: 'gone' is not the id"),
        (["a,1", "b,0"], "line 3: 'b' could be"),
    ):
        with pytest.raises(UserError, match=message):
            learned(write(table, ["id,label", *rows]))
    with pytest.raises(UserError, match=r"If .*train\.csv has them, give that as --data_path|only one class"):
        learned(cases / "ids")


@pytest.mark.parametrize("name", ["with_masks", "masks_beside"])
def test_masks_are_not_pre_trained_on(name, cases, caplog):
    train = open_splits(cases / name).train
    assert len(train) == 16 and not any(re.search(r"/masks/|beside.*png", train.name(n)) for n in range(16))
    assert "Found 32 files: 16 samples; 16 masks" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "are_masks"),
    [
        ("a/{}.png", "a/{}_mask.png", True),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png", True),
        ("photos/x{}.png", "gt/y{}.png", True),
        ("no_mask/{}.png", "mask/{}.png", False),
        ("a/{}.png", "a/{}_with_mask.png", False),
    ],
)
def test_pixels_decide_whether_files_with_such_names_are_masks(first, second, are_masks, tmp_path):
    files = {first.format(n): picture(n) for n in range(8)}
    files.update({second.format(n): mask(n) if are_masks else picture(n + 8) for n in range(8)})
    for name, content in files.items():
        write(tmp_path / "data" / name, content)
    for data in (
        tmp_path / "data",
        write_zip(tmp_path / "data.zip", files),
        write(tmp_path / "data/list.txt", list(files)),
    ):
        assert len(open_splits(data).train) == (8 if are_masks else 16)


def test_the_real_leaves_masks_are_left_out(real_data):
    assert len(open_splits(real_data / "leaves").train) == 40


def test_the_books_name_every_file_row_and_column(tmp_path, caplog):
    files = {f"{'ab'[n % 2]}/{n}.png": picture(n) for n in range(4)}
    files.update({".DS_Store": b"", "a/notes.txt": b"", "a/x.heic": b"", "a/y.npy": b"", "b/z.mp4": b""})
    files["metadata.csv"] = b"file_name,text\na/0.png,a cat\ngone.png,a dog\n"
    for name, content in files.items():
        write(tmp_path / "data" / name, content)
    for data in (tmp_path / "data", write_zip(tmp_path / "data.zip", files), write_tar(tmp_path / "data.tar", files)):
        caplog.clear()
        assert learned(data)[1] == {"a": 2, "b": 2}
        (line,) = re.findall(r"Found 10 files: 4 samples; (.*)\.", caplog.text)
        assert [reason.split()[0] for reason in line.split("; ")] == ["1"] * 6
        assert "1 row of metadata.csv with no such file" in caplog.text and "not used: 'text'" in caplog.text
    divide(write(tmp_path / "data/list.csv", ["My list", "path,label,site", "a/0.png,a,x", "# b/1.png,b,x"]))
    assert "Found 4 rows: 1 sample; 3 with a title, headings or a comment" in caplog.text


def test_a_table_among_class_folders_wins_unless_it_only_numbers_them(tmp_path):
    for n in range(8):
        write(tmp_path / f"{('cat', 'dog')[n % 2]}/{n}.png", picture(n))
    for label, classes in ((lambda n: n % 2, ["cat", "dog"]), (lambda n: "xy"[n // 4], ["x", "y"])):
        rows = [json.dumps({"file_name": f"{('cat', 'dog')[n % 2]}/{n}.png", "label": label(n)}) for n in range(8)]
        write(tmp_path / "metadata.jsonl", rows)
        assert learned(tmp_path)[0] == classes and learned(tmp_path, label_column="folder")[0] == ["cat", "dog"]


def test_an_archive_whose_name_says_test_is_never_trained_on(tmp_path):
    for number, name in enumerate(("flowers.zip", "flowers_test.zip")):
        write_zip(tmp_path / name, {f"{'ab'[n % 2]}/{n}.png": picture(9 * number + n) for n in range(6)})
    assert learned(tmp_path)[1] == {"a": 3, "b": 3} and len(read_catalog(tmp_path, how())) == 12


def test_parquet_files_that_number_their_classes_differently_are_joined_by_name(tmp_path):
    for number, names in enumerate((["a", "b"], ["b", "c"])):
        columns = {"image": [encoded(np.full((4, 4), 9 * number + n)) for n in range(4)], "label": [0, 0, 0, 1]}
        write_parquet(tmp_path / f"part-{number}.parquet", columns, label=names)
    assert learned(tmp_path) == (["a", "b", "c"], {"a": 3, "b": 4, "c": 1})
