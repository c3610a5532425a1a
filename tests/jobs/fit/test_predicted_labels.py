"""Labels that `predict` wrote are no evidence."""

import csv

import pytest

import maskwork
from maskwork import UserError
from tests.jobs.fit.pictures import COLOURS, as_list, fit, picture


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A weak model of 24 labels, and its predictions for those images, 48 others and one that is unreadable."""
    root, names = tmp_path_factory.mktemp("predicted"), list(COLOURS)
    for n in range(72):
        picture(root / f"{n}.png", (120, 120, 120), n)
    (root / "broken.png").write_bytes(b"no image")
    real = as_list(root / "real.csv", [[root / f"{n}.png", names[n % 3]] for n in range(24)], "path,label")
    score = fit(real, root / "run")["score"]
    maskwork.predict(root / "run", root, output=root / "predicted.csv", num_workers=0)
    return root, score


@pytest.mark.parametrize("way", ["below", "above", "spreadsheet", "joined"])
def test_beside_real_labels_they_leave_the_score_as_it_was(way, made, tmp_path):
    root, score = made
    real, predicted = ((root / f"{name}.csv").read_text() for name in ("real", "predicted"))
    cells = [[*row, "", ""][:3] for row in csv.reader([*real.splitlines(), *predicted.splitlines()[1:]])]
    sheet = "\n".join(";".join([path, label, number.replace(".", ",")]) for path, label, number in cells)
    data = tmp_path / "both.csv"
    data.write_text({"below": real + predicted, "above": predicted + real}.get(way, sheet))
    result = fit(f"{root}/real.csv,{root}/predicted.csv" if way == "joined" else data, tmp_path / "run")
    assert (result["score"], result["train_count"], result["nb_classes"]) == (score, 24, 3)
    assert "a model's predictions" in result["warnings"][0] and "72 rows" in result["warnings"][0]


def test_alone_they_are_refused_until_a_person_has_checked_them(made, tmp_path):
    root, score = made
    for command in (lambda data: fit(data, tmp_path / "run"), lambda data: maskwork.evaluate(root / "run", data)):
        with pytest.raises(UserError, match="a person has checked, empty the cell of 'probability'"):
            command(root / "predicted.csv")
    header, *rows = csv.reader((root / "predicted.csv").read_text().splitlines())
    checked = [row[:2] if at < 30 else row for at, row in enumerate(rows)]
    assert fit(as_list(tmp_path / "checked.csv", checked, ",".join(header)), tmp_path / "run")["count"] == 30
    unmarked = as_list(tmp_path / "bare.csv", [row[:2] for row in rows[:-1]], "path,label")
    assert fit(unmarked, tmp_path / "bare")["score"] > score + 0.2  # which is what they would do to the score


@pytest.mark.parametrize(
    ("header", "cells", "settings", "count"),
    [
        ("path,label,predicted,probability", "{label},red,0.9", {}, 12),
        ("path,label,probability,truth", "red,0.9,{label}", {"label_column": "truth"}, 12),
        ("path,label,probability", "{label},high", {}, 12),
        ("path,label,probability,unfamiliar", "{label},{percent},{flag}", {}, 9),
        ("path,age,unfamiliar", "{n},{flag}", {"target": "number"}, 9),
    ],
)
def test_only_the_rows_that_predict_wrote_are_left_out(header, cells, settings, count, made, tmp_path):
    rows = [
        [
            made[0] / f"{n}.png",
            cells.format(n=n, label=list(COLOURS)[n % 3], percent="90%" * (n > 8), flag="FALSE" * (n > 8)),
        ]
        for n in range(12)
    ]
    assert fit(as_list(tmp_path / "a.csv", rows, header), tmp_path / "run", **settings)["train_count"] == count
