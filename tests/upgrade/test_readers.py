"""The runs of earlier releases mean what they meant. The fixtures were made by those releases, on the `cases`."""

import json
import re
import shutil

import pytest

import maskwork
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.splitting.division import as_split
from maskwork.errors import UserError
from maskwork.upgrade.readers import first, recovered, second
from tests import runs
from tests.datasets.sources.cases import picture, write, write_parquet

FIXTURES = runs.ROOT / "tests/fixtures"
READINGS = json.loads((FIXTURES / "readings.json").read_text())
RUNS = {
    "runs-v1/list-in-folders": "lists/in_folders.csv",
    "runs-v1/class-called-test": "class_called_test",
    "runs-v2/class-called-na": "lists/missing.csv",
    "runs-v2/several-labels": "lists/tags.csv",
}


def as_read(version, data, several=False, share=0.1):
    how = Reading(layout=LayoutSettings(target="labels" if several else None))
    return as_split((first if version == 1 else second).read_catalog(data, how, bool(share)), share).splits()


def restored(name, data, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(re.sub(r"(?m)^data_path: .*", f"data_path: {data}", text))
    return run, json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize("case", READINGS)
def test_data_is_read_as_each_release_read_it(case, cases):
    version, name, kind = case.split()
    train, validation = as_read(int(version), cases / name, kind == "labels", None if kind == "pretrain" else 0.1)
    assert f"{train.fingerprint} {validation and validation.fingerprint}" == READINGS[case]


@pytest.mark.parametrize("version", [1, 2])
def test_a_heading_without_ascii_letters_was_never_that_of_the_labels(version, cases, tmp_path):
    rows = (f"{cases}/lists/i/{n}.png,{'ab'[n % 2]},{n}" for n in range(8))
    data = write(tmp_path / "list.csv", ["path,kind,备注", *rows])
    assert as_read(version, data).train.targets.names == ["a", "b"]


@pytest.mark.parametrize(
    ("columns", "several", "classes"),
    [
        ({"label": ["[0, 9]", "[9, 20]"] * 4}, False, ["[0, 9]", "[9, 20]"]),
        ({"tags": [["a"], ["a", "b"]] * 4, "box": [[0.5, 1.5]] * 8}, True, ["a", "b"]),
    ],
)
def test_a_parquet_column_was_read_by_its_type(columns, several, classes, tmp_path):
    data = write_parquet(tmp_path / "a.parquet", {"image": list(map(picture, range(8))), **columns})
    assert as_read(2, data, several).train.targets.names == classes


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_scored_on_what_it_held_out_and_resumes(name, cases, tmp_path, cli):
    data, moved = cases / RUNS[name], shutil.copytree(cases, tmp_path / "moved") / RUNS[name]
    run, summary = restored(name, data, tmp_path)
    keys = [key for key in ("count", "top1", "map") if key in summary]
    for place in (data, moved):
        result = maskwork.evaluate(run, place)
        assert [result[key] for key in keys] == pytest.approx([summary[key] for key in keys])
    assert cli("report", run)[0] == 0
    status, _, notices = cli("finetune", "--output", run, "--resume")
    assert status == 0 and ("decoded JPEG files" in notices) == ("v1" in name)
    exact = {"abs": 2e-3 if "called-test" in name else 2e-5}
    assert runs.losses(run) == pytest.approx(runs.losses(FIXTURES / name), **exact)
    assert cli("finetune", "--output", run, "--resume", "--max_steps", 5)[0] == 0
    assert [maskwork.evaluate(run, place)["count"] for place in (data, moved)] == [summary["count"]] * 2


def test_format_1_took_the_first_column_that_named_files(cases, tmp_path):
    rows = (f"{cases}/lists/i/{n}.png,{cases}/lists/i/{n + 8}.png,{'ab'[n % 2]}" for n in range(8))
    plain = write(tmp_path / "plain.csv", ["a,label", *(f"{cases}/lists/i/{n}.png,{'ab'[n % 2]}" for n in range(8))])
    data, then = write(tmp_path / "list.csv", ["a,path,label", *rows]), as_read(1, plain).train
    assert recovered(data, Reading(), 0.1, then.fingerprint).splits().train.name(0) == then.name(0)


def test_where_the_data_has_changed_nothing_is_called_held_out(cases, tmp_path):
    data = shutil.copytree(cases / "class_called_test", tmp_path / "data")
    run, _ = restored("runs-v1/class-called-test", data, tmp_path)
    for n in (0, 3, 6, 9):
        (data / f"control/{n}.jpg").unlink()
    with pytest.raises(UserError, match=r"has changed since.*--split all"):
        maskwork.evaluate(run, data)
    assert maskwork.evaluate(run, data, split="all", find_splits=False)["count"] == 20
