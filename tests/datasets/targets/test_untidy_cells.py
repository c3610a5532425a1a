"""Numbers and names as people write them are read rightly, or the reader stops with flags that work."""

import json
import re

import numpy as np
import pytest

from maskwork.commands.pack import pack
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.targets.outliers import outliers_in
from tests.datasets.sources.cases import picture, write
from tests.datasets.sources.test_labels import how

WEIGHTS = [400 + 67 * n for n in range(40)]


@pytest.fixture
def table(tmp_path):
    def make(cells, separator=",", heading="label", name="list.csv"):
        write(tmp_path / "0.png", picture(0))
        rows = (f"{n}.png{separator}{cell}" for n, cell in enumerate(cells))
        return write(tmp_path / name, [f"file_name{separator}{heading}", *rows])

    return make


def read(data, known=(), as_written=False, **layout):
    """Each row's label, or else the fault."""
    catalog = read_catalog(data, how(**layout)._replace(known=known, as_written=as_written))
    if catalog.fault or layout.get("target") != "number":
        texts = [catalog.targets.text(row) if has else None for row, has in enumerate(catalog.targets.labelled())]
        return catalog.fault or texts
    return [None if np.isnan(value) else value for value in catalog.targets.values[:, 0]]


def advised(data, message, **layout):
    """What each flag that the fault names leads to."""
    fault = read(data, **layout)
    assert re.search(message, fault), fault
    return {value: read(data, **{**layout, flag: value}) for flag, value in re.findall(r"--(\w+) (\w+)", fault)}


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ["2.098;23,31", "1.100;12,2"], [2098, 1100]),
        (";", ["2.098;", "766;"], [2098, 766]),
        ("\t", ["2.098\t23,31", "766\t8,5"], [2098, 766]),
        (";", ["2.098;", "1.234,5;", "3;"], [2098, 1234.5, 3]),
        (";", ["2.098;", "1.234.567;"], [2098, 1234567]),
        (";", ["2.098;", "980,5;"], [2098, 980.5]),
        (";", ["1,250;0,5", "2,098;1,5"], [1.25, 2.098]),
        (";", ["1\u202f234,5;", "\u22123;", "12 000;"], [1234.5, -3, 12000]),
        (";", ["1'234.5;", "2.098;"], [1234.5, 2.098]),
        (";", ["2.098;17.5", "1.100;3.25"], [2.098, 1.1]),
        (";", ["0.125;1,5", "2.098;2,5", "17.5;3"], [0.125, 2.098, 17.5]),
        (",", ["0.125,", "2.098,", "17.5,"], [0.125, 2.098, 17.5]),
        (",", ["2.098,", "1.100,", "3,"], [2.098, 1.1, 3]),
        ("\t", ["2.098\t", "1.100\t"], [2.098, 1.1]),
        (",", ['"1,250",', "980,"], [1250, 980]),
        (",", ['"1,23,456",', '"1,250.5",'], [123456, 1250.5]),
    ],
)
def test_the_decimal_mark_is_judged_from_the_whole_list(separator, cells, expected, table):
    assert read(table(cells, separator, f"label{separator}length"), target="number") == expected


@pytest.mark.parametrize(
    ("separator", "cells", "point", "comma"),
    [
        (";", ["2.098;", "1.100;"], [2.098, 1.1], [2098, 1100]),
        (",", ["2.098,", "766,"], [2.098, 766], [2098, 766]),
        (",", ['2.098,"1,3"', '1.100,"2,4"'], [2.098, 1.1], [2098, 1100]),
        (",", ['"2,098",', '"1,100",'], [2098, 1100], [2.098, 1.1]),
        (";", ["2,098;", "1,100;"], [2098, 1100], [2.098, 1.1]),
    ],
)
def test_a_mark_that_could_be_either_stops(separator, cells, point, comma, table):
    data = table(cells, separator, f"label{separator}other")
    assert advised(data, "line 2: .* could be", target="number") == {"point": point, "comma": comma}


def test_mixed_marks_and_brackets_stop(table):
    assert advised(table(["1.5", "2,5"], ";"), "line 3", target="number") == {"both": [1.5, 2.5]}
    assert "could be" in read(table(["1.125", "2.098", "2,5"], ";"), target="number")
    assert "line 3: the column 'label' has '(12)'" in read(table(["5", "(12)"]), target="number")


def test_the_separator_is_known_in_a_metadata_file_and_in_a_pack(table, tmp_path):
    write(tmp_path / "1.png", picture(1))
    data = table(["2.098", "766"], ";", name="metadata.csv")
    packed = pack(str(data), str(tmp_path / "pack"), num_workers=1)["output"]
    assert read(tmp_path, target="number") == read(packed, target="number") == [2098, 766]
    assert read(data, target="number", as_written=True) == [2.098, 766]


@pytest.mark.parametrize(("odd", "every"), [(-999, 20), (-1, 3), (9999, 40), (99999.9, 2), (869_000, 40), (21_000, 20)])
def test_stand_ins_and_slips_stop_with_their_lines(odd, every, table):
    cells = [odd if n % every == 1 else weight for n, weight in enumerate(WEIGHTS)]
    data, skipped = table(cells), [None if cell == odd else cell for cell in cells]
    assert advised(data, rf"line 3 \({odd}\)", target="number") == {"skip": skipped, "keep": cells}
    assert read(data, target="number", missing_values=[str(odd)]) == skipped
    assert read(data, target="number", as_written=True) == cells


def test_honest_numbers_have_no_outliers():
    rng = np.random.default_rng(0)
    kinds = [
        lambda: np.exp(8 * rng.random(120)).round(),
        lambda: rng.lognormal(0, 2, 120),
        lambda: rng.pareto(1, 120),
        lambda: rng.normal(0, 5, 30).round(),
        lambda: rng.poisson(0.3, 120),
        lambda: rng.integers(-1, 2, 120),
        lambda: rng.integers(0, 101, 120),
        lambda: rng.normal(10, 1, 120) * rng.choice([1, 100], 120, p=[0.7, 0.3]),
    ]
    for draw in kinds:
        assert sum(outliers_in(draw().astype(float)).any() for _ in range(100)) <= 2


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["Red", "red", "red", "green", "GREEN "], {}, ["red"] * 3 + ["GREEN"] * 2),
        (["big cat", "big  cat", "big\u00a0cat", "big cat", "BigCat"], {}, ["big cat"] * 5),
        (["Yes", "yes", "no", "No"], {}, ["Yes", "Yes", "No", "No"]),
        (["Red", "red"], {"spellings": "keep"}, ["Red", "red"]),
        (["Red", "red"], {"as_written": True}, ["Red", "red"]),
        (["RED", "RED", "Green"], {"known": ("green", "red")}, ["red", "red", "green"]),
        (["Red", "red", "a", "A"], {"known": ("A", "Red", "a", "red")}, ["Red", "red", "a", "A"]),
        (["Maße", "Masse", "1 2", "12"], {}, ["Maße", "Masse", "1 2", "12"]),
        (list("abcdefghijABCDEFGHIJ"), {}, list("abcdefghijABCDEFGHIJ")),
        (["red|Wet", "Red|wet", "red|wet|WET"], {"target": "labels"}, ["red|wet"] * 3),
    ],
)
def test_spellings_of_one_class(cells, options, expected, table):
    assert read(table(cells), **options) == expected


@pytest.mark.parametrize("cells", [["a", "A", "a"], ["aa", "Aa", "aa"]])
def test_short_names_that_differ_in_case_stop(cells, table):
    assert advised(table(cells), "differ only in case") == {"merge": cells[:1] * 3, "keep": cells}


def test_spellings_of_folders_and_headings(table, tmp_path):
    for n, folder in enumerate(["train/A", "train/a", "train/cat", "train/cat", "val/Cat"]):
        write(tmp_path / f"data/{folder}/{n}.png", picture(n))
    assert read(tmp_path / "data") == ["A", "a", "cat", "cat", "cat"]
    for split, names in (("train", ("Cat", "dog")), ("val", ("cat", "dog"))):
        write(tmp_path / f"flags/{split}/0.png", picture(0))
        write(
            tmp_path / f"flags/{split}/metadata.jsonl", [json.dumps({"file_name": "0.png", **dict.fromkeys(names, 1)})]
        )
    assert read(tmp_path / "flags", target="labels") == ["Cat|dog"] * 2
    assert read(table(["1,0", "0,1"], heading="a,A")) == ["a", "A"]
    assert read(table(["1,0", "0,1"], heading="Cat,Dog"), known=("cat", "dog")) == ["cat", "dog"]


@pytest.mark.parametrize(("heading", "cells"), [("labels", ["a;b", "", "b"]), ("a,b", ["1,1", ",", "0,1"])])
def test_an_empty_row_among_several_labels_stops(heading, cells, table):
    data = table(cells, heading=heading)
    found = advised(data, "line 3: the labels are empty, as in 1 of 3 rows", target="labels")
    assert found == {"skip": ["a|b", None, "b"], "none": ["a|b", "", "b"]}
    assert read(data, target="labels", as_written=True) == found["none"]


def test_a_class_that_looks_like_several_labels_stops(table):
    found = advised(table(["wet", "wet|cat"]), "line 3: 'wet.cat' looks like several")
    assert found == {"labels": ["wet", "cat|wet"], "class": ["wet", "wet|cat"]}
