"""`unfamiliar`, for every target and in the export, and `predict`'s use of stored features."""

import csv
import logging
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import maskwork
from maskwork.core.measure.familiar import Familiar
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.use.inference import Inference
from tests import runs
from tests.jobs.fit.pictures import COLOURS, as_list, coloured, fit
from tests.tasks.masks import shapes

HERE = {"device": "cpu", "num_workers": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    rows = coloured(root, 45, 21)
    for target, label_of in {"class": str, "labels": "{}|wet".format, "number": list(COLOURS).index}.items():
        as_list(root / f"{target}.csv", [[name, label_of(label), split] for name, label, split in rows])
    (root / "stripes").mkdir()
    for n in range(4):
        Image.fromarray((np.indices((48, 64))[n % 2] // (1 + n // 2) % 2 * 255).astype(np.uint8)).save(
            root / f"stripes/{n}.png"
        )
    return root


def flags(run, files, **settings):
    result = maskwork.predict(run, files, **HERE, **settings)
    found = [one["unfamiliar"] for one in result["predictions"]]
    assert result["unfamiliar"] == sum(found)
    return found, result


def check_export(run, folder, predictions, **options):
    with mock.patch.object(logging.root, "handlers", []):
        maskwork.export(run, "onnx", folder, **options)
        assert not logging.root.handlers  # or a program's later notices would all come twice
    script = runpy.run_path(str(folder / "predict.py"))
    assert [script["predict"](one["path"])["unfamiliar"] for one in predictions] == [False, True]


@pytest.mark.parametrize("way", ["class", "labels", "number", "finetune"])
def test_other_kinds_of_image_are_flagged_and_its_own_are_not(way, data, tmp_path):
    run, listed = tmp_path / "run", data / f"{'class' if way == 'finetune' else way}.csv"
    if way == "finetune":
        maskwork.finetune(data_path=listed, finetune=runs.TEACHER, output=run, max_steps=2, **HERE)
        assert all(flags(run / "best.safetensors", data / "stripes")[0])
    else:
        fit(listed, run, target=way)
    (own, usual), (others, odd) = flags(run, listed, split="test"), flags(run, data / "stripes")
    assert sum(own) <= 2
    assert all(others)
    assert (len(usual["warnings"]), len(odd["warnings"])) == (0, 1)
    assert maskwork.evaluate(run, listed, split="test", **HERE)["unfamiliar"] == sum(own)
    if way in ("class", "finetune"):
        options = {"quantize": "int8"} if way == "class" else {}
        check_export(run, tmp_path / "onnx", [usual["predictions"][own.index(False)], odd["predictions"][0]], **options)


def test_masks_are_flagged_over_all_their_tiles(data, tmp_path, monkeypatch):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 2)
    fit(shapes.with_splits(tmp_path / "data"), tmp_path / "run", target="mask", tile=24, folds=2)
    files = [tmp_path / "data/images/train/0.png", data / "stripes/0.png"]
    found, result = flags(tmp_path / "run", files)
    assert found == [False, True]
    monkeypatch.setattr("maskwork.jobs.use.inference._BATCHES_ON_THE_DEVICE", 1)
    assert maskwork.predict(tmp_path / "run", files, output=tmp_path / "out", batch_size=2, **HERE)["unfamiliar"] == 1
    with open(tmp_path / "out/areas.csv", newline="") as file:
        assert [row["unfamiliar"] for row in csv.DictReader(file)] == ["false", "true"]
    check_export(tmp_path / "run", tmp_path / "onnx", result["predictions"])


def test_a_model_of_several_clips_finds_single_clips_familiar(tmp_path):
    generator = np.random.default_rng(0)
    for n, frame in np.ndindex(30, 8):
        (folder := tmp_path / f"data/{'train' if n < 20 else 'test'}/{'ab'[n % 2]}/{n}").mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(generator.integers(0, 256, (6, 6, 3), np.uint8)).resize((24, 24)).save(folder / f"{frame}.png")
    fit(tmp_path / "data", tmp_path / "run", frames=2, num_clips=4)
    for clips in (1, 4):
        assert sum(flags(tmp_path / "run", tmp_path / "data", split="test", num_clips=clips)[0]) <= 2


def test_predict_keeps_its_order_when_some_features_are_stored(data, tmp_path, monkeypatch):
    cache = {"cache_dir": tmp_path / "cache", **HERE}
    fit(data / "class.csv", tmp_path / "run", precision="float32", **cache)
    (tmp_path / "bad.png").write_bytes(b"no image")
    files = [data / "stripes/0.png", data / "3.png", tmp_path / "bad.png", data / "stripes/1.png", data / "1.png"]
    maskwork.predict(tmp_path / "run", files, output=tmp_path / "mixed.csv", **cache)
    with open(tmp_path / "mixed.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == list(map(str, files))
    assert [row["unfamiliar"] for row in rows] == ["true", "false", "", "true", "false"]
    alone = maskwork.predict(tmp_path / "run/model.safetensors", files, cache_size=0, **HERE)["predictions"]
    assert [float(row["probability"]) for row in rows if row["probability"]] == pytest.approx(
        [one["probability"] for one in alone], abs=1e-4
    )
    monkeypatch.setattr(Inference, "chunks", None)
    assert maskwork.predict(tmp_path / "run", data / "class.csv", **cache)["count"] == 66


def test_a_model_that_remembers_no_samples_says_nothing(data):
    (found,) = maskwork.predict(runs.ROOT / "tests/fixtures/runs-v3/fit-class", data / "0.png")["predictions"]
    assert "unfamiliar" not in found


def test_near_copies_do_not_tighten_the_limit_and_folding_keeps_distances():
    generator = torch.Generator().manual_seed(0)
    parts, new = torch.randn(2, 100, 2000, generator=generator) + 5
    features, rows = parts.repeat(4, 1) + 0.05 * torch.randn(400, 2000, generator=generator), np.arange(400)
    linked, apart = (Familiar.of(features, [1], rows, [rows], sets) for sets in (rows % 100, rows))
    assert linked.is_unfamiliar(new).float().mean() < 0.1 < 0.9 < apart.is_unfamiliar(new).float().mean()
    assert linked.is_unfamiliar(new * float("nan")).all()
    ratios = torch.pdist(linked.sketches(new)) / torch.pdist((new - linked.centre) * linked.scale)
    assert 0.85 < ratios.min() < ratios.max() < 1.15
    assert Familiar.of(features, [1], rows, [rows], 0 * rows) is None
