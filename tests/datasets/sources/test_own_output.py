"""What maskwork wrote among the data is never data."""

import logging
import shutil

import pytest

import maskwork
from maskwork.commands.pack import pack
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.errors import UserError
from tests import runs
from tests.datasets.sources.cases import picture, write, write_zip
from tests.datasets.sources.test_labels import how

STORED = runs.ROOT / "tests/fixtures/runs-v3"


def images(root, names):
    for n, name in enumerate(names):
        write(root / name, picture(n))
    return sorted(names)


def samples(data, **options):
    return sorted(read_catalog(data, how()._replace(**options), labelled=False).listing.names)


def test_a_second_fit_reads_what_the_first_did(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "maskwork")
    data = tmp_path / "data"
    names = images(data, [f"{'ab'[n % 2 if n else 1]}/{n}.png" for n in range(20)])  # one has the wrong label
    monkeypatch.chdir(data)
    first = maskwork.fit(runs.TEACHER, ".", cache_dir="cache", num_workers=0)
    write(data / first["output"] / "pictures/mistake-29.jpg", picture(0, "JPEG"))
    pack(".", "packed", num_workers=1)
    second = maskwork.fit(runs.TEACHER, ".", cache_dir="cache", num_workers=0)
    assert second["data_fingerprint"] == first["data_fingerprint"] and "written by maskwork" in caplog.text
    assert len(samples(data, as_written=True)) > len(names)
    files = {str(path.relative_to(data)): path.read_bytes() for path in data.rglob("*") if path.is_file()}
    assert samples(data) == samples(write_zip(tmp_path / "data.zip", files)) == names
    with pytest.raises(UserError, match="no images but what maskwork wrote"):
        samples(data / "runs")


@pytest.mark.parametrize(
    ("names", "output"),
    [
        (["a/1.png", "b/2.png"], "predicted"),
        (["in/a/1.png", "in/b/1.png", "in/b/1.jpg"], "."),
        (["a/1.jpg", "a/2.jpg"], "a"),
        (["a/1.png", "a/2.png"], "a/areas.csv"),
    ],
)
def test_predicted_masks_are_left_out_and_their_images_are_not(names, output, tmp_path):
    names = images(tmp_path / "data", names)
    maskwork.predict(STORED / "fit-mask", tmp_path / "data", output=tmp_path / "data" / output, num_workers=0)
    assert samples(tmp_path / "data") == samples(shutil.copytree(tmp_path / "data", tmp_path / "moved")) == names
    if output == "predicted":
        assert samples(tmp_path / "data/predicted") == ["1.png", "2.png"]


@pytest.mark.parametrize("model", ["fit-class", "fit-number"])
def test_predictions_are_never_suggested_as_labels(model, tmp_path):
    images(tmp_path, ["1.png"])
    maskwork.predict(STORED / model, tmp_path, output=tmp_path / "a.csv", num_workers=0)
    assert "a.csv" not in read_catalog(tmp_path, how()).unlabelled
    write(tmp_path / "b.csv", ['"path","label"', '"1.png","cat"'])
    assert "b.csv" in read_catalog(tmp_path, how()).unlabelled


def test_files_that_only_have_such_names_are_data(tmp_path):
    names = images(tmp_path, ["x/pictures/best-01.jpg", "x/1.png"])
    for name in ("config.yaml", "review.csv", "validation.json", "areas.csv"):
        write(tmp_path / "x" / name, ["path,area", "1.png,3"])
    assert samples(tmp_path) == names
