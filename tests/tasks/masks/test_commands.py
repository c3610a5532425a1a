"""From masks to predicted masks, whole and in tiles."""

import csv
import json
import runpy
import shutil
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import jaccard_score

import maskwork
from maskwork.core.weights.model_file import digest
from maskwork.errors import UserError
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.models import open_model
from maskwork.jobs.prepare import data as opening
from maskwork.jobs.use.onnx_scripts import tiles
from maskwork.jobs.use.writing import predict_masks
from tests import runs
from tests.tasks.masks.shapes import fit, folders, geotiff, save, scene, with_splits

COLOURS = np.uint8([(0, 0, 0), (0, 176, 0), (255, 0, 0)])
WAYS = {"whole": {}, "tiles": {"tile": 24}, "reduced tiles": {"tile": 45, "input_size": 30}}
TRAINED = {"config": "finetune_tiny", "target": "mask", "input_size": 32, "aa": None, "mixup": 0, "cutmix": 0}


@pytest.fixture(scope="module", autouse=True)
def few_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_head, "_FEWEST_STEPS", 60)
        patch.setattr(mask_head, "_STEPS_PER_VIEW", 0)
        yield


@pytest.fixture(scope="module", params=WAYS)
def fitted(request, tmp_path_factory, few_steps):
    root = tmp_path_factory.mktemp("masks")
    data = with_splits(root / "data", stored=COLOURS.__getitem__)
    return data, root / "run", fit(data, root / "run", **WAYS[request.param])


def test_the_same_data_in_another_folder_gives_the_same_head(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_head, "_FEWEST_STEPS", 4)
    first, second = (fit(folders(tmp_path / name, 2), tmp_path / f"{name}-run", folds=2) for name in ("here", "there"))
    assert first["computed"] > 2  # so there are crops
    assert digest(open_model(first["output"])) == digest(open_model(second["output"]))


def classes_in(path):
    return (np.asarray(Image.open(path))[:, :, None] == COLOURS).all(3).argmax(2)


def test_written_masks_have_the_score_of_evaluate_and_are_those_of_the_export(fitted, tmp_path):
    data, run, summary = fitted
    assert summary["metric"] == "mean_iou" and 0.6 < summary["interval"][0] < summary["score"] and summary["folds"] == 3
    result = maskwork.evaluate(run, data, batch_size=5)
    assert maskwork.predict(run, data, split="test", output=tmp_path / "out", batch_size=3)["count"] == 4
    found = [classes_in(tmp_path / f"out/{number}.png") for number in range(9, 13)]
    truth = [scene(number)[1] for number in range(9, 13)]
    assert result["mean_iou"] == pytest.approx(
        jaccard_score(np.ravel(truth), np.ravel(found), average="macro"), abs=1e-3
    )
    assert result["count"] == 4 and result["mean_iou"] > 0.7
    with open(tmp_path / "out/areas.csv") as file:
        areas = {row["path"].split("/")[-1]: int(row["pixels of #ff0000"]) for row in csv.DictReader(file)}
    assert areas == {f"{number}.png": (own == 2).sum() for number, own in zip(range(9, 13), found)}
    with pytest.raises(UserError, match="exists already"):
        maskwork.predict(run, data / "images/test", output=tmp_path / "out")

    maskwork.export(run, "onnx", tmp_path / "onnx")
    script = runpy.run_path(str(tmp_path / "onnx/predict.py"))
    small = save(tmp_path / "small.png", scene(3)[0][:17, :50])
    maskwork.predict(run, small, output=tmp_path / "small")
    assert script["main"](["--output", str(tmp_path / "own"), str(data / "images/test/9.png"), str(small)]) == 0
    assert (classes_in(tmp_path / "own/9.png") == found[0]).mean() > 0.998
    assert (classes_in(tmp_path / "own/small.png") == classes_in(tmp_path / "small/small.png")).mean() > 0.995


def test_fine_tuning_goes_on_from_the_head_and_all_is_compared_and_reported(fitted, cli, tmp_path):
    data, run, _ = fitted
    summary = maskwork.finetune(finetune=run, output=tmp_path / "tuned", max_steps=3, num_workers=0)
    assert (
        summary["best_by"] == "mean_iou" and runs.records(tmp_path / "tuned", "evaluations.jsonl")[0]["mean_iou"] > 0.6
    )
    status, out, _ = cli("compare", run, tmp_path / "tuned", "--data_path", data, "--split", "test", "--json")
    assert status == 0 and json.loads(out)["metric"] == "mean_iou" and json.loads(out)["count"] == 4
    assert cli("report", run, tmp_path / "tuned", "--output", tmp_path / "report.html")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "The best predictions" in page and page.count("<img") == 9 + 1


@pytest.mark.parametrize("fitted", ["whole"], indirect=True)
def test_what_cannot_be_done_is_refused_and_int8_is_checked(fitted, tmp_path):
    data, run, _ = fitted
    for call, message in [
        (lambda: maskwork.export(run, "timm", tmp_path / "timm"), "no model for --target mask"),
        (lambda: maskwork.evaluate(run, data, eval_view="centre"), "whole image"),
        (lambda: maskwork.finetune(finetune=run, mixup=0.5), "cannot follow its image through mixup"),
        (lambda: fit(data, None, tile=25), "tile must be a multiple .* --tile 24"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert maskwork.export(run, "onnx", tmp_path / "small", quantize="int8")["int8"]["agreement"] > 0.97
    assert fit(data, tmp_path / "again")["computed"] == 0


@pytest.mark.parametrize("fitted", ["tiles"], indirect=True)
def test_a_geotiff_keeps_its_place_and_names_never_collide(fitted, tmp_path):
    place = [(33550, "d", 3, (10.0, 10.0, 0.0), True), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0), True)]
    place += [
        (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
        (34737, "s", 0, "Gauß-Krüger |".encode("latin-1"), True),
    ]
    pixels, truth = scene(0, 300, 70)
    save(tmp_path / "in/a/7.png", pixels), save(tmp_path / "in/b/7.png", pixels), save(tmp_path / "in/b/7.bmp", pixels)
    tifffile.imwrite(tmp_path / "in/b/7.tif", pixels, tile=(32, 32), compression="zlib", extratags=place)
    tifffile.imwrite(tmp_path / "in/b/strips.tif", pixels, extratags=place)
    (tmp_path / "in/b/broken.png").write_bytes(b"no image")
    files = sorted((tmp_path / "in").glob("*/*"))
    assert maskwork.predict(fitted[1], files, output=tmp_path / "out")["bad_files"] == [str(files[-2])]
    written = sorted(path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").rglob("*.*"))
    assert written == ["a/7.png", "areas.csv", "b/7.bmp.png", "b/7.png.png", "b/7.tif", "b/strips.tif"]
    assert (classes_in(tmp_path / "out/a/7.png") == truth).mean() > 0.95
    for name in ("7.tif", "strips.tif"):
        with tifffile.TiffFile(tmp_path / "out/b" / name) as ours, tifffile.TiffFile(
            tmp_path / "in/b" / name
        ) as theirs:
            assert ours.geotiff_metadata == theirs.geotiff_metadata and ours.geotiff_metadata["ModelTiepoint"]
            assert "Gauß-Krüger |".encode("latin-1") in (tmp_path / "out/b" / name).read_bytes()
            assert np.array_equal(ours.asarray(), np.asarray(Image.open(tmp_path / "out/a/7.png")))


def areas_in(folder):
    with open(folder / "areas.csv") as file:
        return [[int(cell) for name, cell in row.items() if name.startswith("pixels")] for row in csv.DictReader(file)]


@pytest.mark.parametrize("fitted", ["tiles"], indirect=True)
def test_pixels_without_data_have_no_class_and_no_area(fitted, cli, tmp_path):
    pixels, truth = scene(0, 300, 40)
    pixels[250:] = 0
    files = [geotiff(tmp_path / "a.tif", pixels, no_data=0, tile=(32, 32))]
    files += [geotiff(tmp_path / "b.tif", pixels[250:], no_data=0), tmp_path / "c.npy"]
    np.save(files[2], np.where(pixels.any(2, keepdims=True), pixels, np.nan).astype(np.float32)[200:])
    maskwork.predict(fitted[1], files, output=tmp_path / "out", pixel_range=[0, 255])
    areas = areas_in(tmp_path / "out")
    assert list(map(sum, areas)) == [250 * 40, 0, 50 * 40]
    with tifffile.TiffFile(tmp_path / "out/a.tif") as file:
        mask, mark = file.asarray(), file.pages[0].nodata
    assert mark not in COLOURS and (mask[250:] == mark).all()
    assert (mask[:250] == COLOURS[truth[:250]]).all(2).mean() > 0.95
    assert np.asarray(Image.open(tmp_path / "out/c.png").convert("RGBA"))[:, 0, 3].tolist() == [255] * 50 + [0] * 50
    assert cli("predict", fitted[1], files[1])[0] == 0
    maskwork.export(fitted[1], "onnx", tmp_path / "onnx")
    theirs = runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](files[0])
    assert sum(theirs["areas"].values()) == 250 * 40 and (theirs["mask"] == mask).mean() > 0.998


@pytest.mark.parametrize("fitted", ["whole"], indirect=True)
def test_a_killed_prediction_goes_on_and_replaces_only_its_own_files(fitted, tmp_path, monkeypatch):
    def predict(output, most=9):
        def write(*arguments):
            if len(written) == most:
                raise KeyboardInterrupt
            written.append(write_png(*arguments))

        written = []
        monkeypatch.setattr(predict_masks, "_write_png", write)
        assert maskwork.predict(fitted[1], photos, output=output)["count"] == 5
        return len(written)

    write_png, photos = predict_masks._write_png, folders(tmp_path, 5) / "images"
    with pytest.raises(KeyboardInterrupt):
        predict(out := photos / "out", most=3)
    for name in ("1.png", "4.png"):  # one that the user has corrected, and one of their own
        shutil.copytree(out, other := tmp_path / name)
        (other / name).write_bytes(b"mine")
        with pytest.raises(UserError, match=f"{name} exists already"):
            maskwork.predict(fitted[1], sorted(photos.glob("*.png")), output=other)
        assert (other / name).read_bytes() == b"mine"
    save(photos / "0.png", scene(7)[0])
    assert predict(out) == 3
    out = out.rename(tmp_path / "out")
    assert predict(tmp_path / "whole") == 5
    ours, theirs = ({path.name: path.read_bytes() for path in one.iterdir()} for one in (out, tmp_path / "whole"))
    assert ours == theirs and len(ours) == 6


@pytest.mark.parametrize("tile", [0, 16])
def test_the_exported_script_never_holds_the_logits_of_a_whole_image(tile):
    facts = {
        "input_size": [16, 16],
        "tile": tile,
        "mask_values": range(255),
        "classes": range(255),
        "mask_no_data": 255,
    }
    logits, size = np.float32(np.arange(255) == 7)[:, None, None].repeat(16, 1).repeat(16, 2), (600, 100)
    tracemalloc.start()
    areas = tiles.mask_of(size, ((one, logits) for one in tiles.tiles_of(size, facts)), facts)["areas"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert areas[7] == 60_000 and peak < 60_000 * logits[:, 0, 0].nbytes / 4


def test_a_run_that_read_its_masks_as_they_were_written_resumes(tmp_path, monkeypatch):
    data = with_splits(tmp_path / "data")
    save(data / "masks/train/3_mask_1.png", scene(20)[1])
    with monkeypatch.context() as patch:
        reading_of = opening.reading_of
        patch.setattr(opening, "reading_of", lambda *given: reading_of(*given)._replace(as_written=True))
        runs.train("classifier", tmp_path / "whole", checkpoint_steps=3, data_path=data, **TRAINED)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    (resumed / "checkpoints/step-00000006.safetensors").unlink()
    runs.train("classifier", resumed, resume=True, data_path=data, **TRAINED)
    runs.assert_identical(resumed, tmp_path / "whole")


@pytest.mark.parametrize("palette", [None, [(0, 0, 0), (128, 0, 0), (7, 7, 7)]])
def test_masks_are_written_as_the_training_masks_were(palette, tmp_path):
    values = np.uint8([0, 1, 2]) if palette else np.uint16([0, 300, 40000])
    for number in range(6):
        save(folders(tmp_path / "data", 1, first=number) / f"masks/{number}.png", values[scene(number)[1]], palette)
    fit(tmp_path / "data", tmp_path / "run", folds=2)
    maskwork.predict(tmp_path / "run", tmp_path / "data", output=tmp_path / "out")
    ours, theirs = (Image.open(tmp_path / name) for name in ("out/2.png", "data/masks/2.png"))
    assert ours.mode == theirs.mode and (ours.getpalette() or [])[:9] == (theirs.getpalette() or [])[:9]
    assert (np.asarray(ours) == np.asarray(theirs)).mean() > 0.9


@pytest.mark.parametrize("tile", [0, 32])
def test_training_resumes_exactly_and_does_not_depend_on_how_the_work_is_divided(tile, tmp_path):
    settings = {**TRAINED, "tile": tile, "data_path": with_splits(tmp_path / "data"), "vflip": 0.5, "rot90": 0.5}
    runs.train("classifier", tmp_path / "whole", checkpoint_steps=3, **settings)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    (resumed / "checkpoints/step-00000006.safetensors").unlink()
    runs.train("classifier", resumed, resume=True, **settings)
    runs.assert_identical(resumed, tmp_path / "whole")
    runs.train("classifier", tmp_path / "divided", batch_size=2, num_workers=2, **settings)
    assert runs.losses(tmp_path / "divided") == pytest.approx(runs.losses(resumed), abs=1e-4)


def test_inspect_draws_the_masks_and_plan_counts_the_head(cli, tmp_path):
    data = with_splits(tmp_path / "data")
    words = ["--config", "finetune_tiny", "--target", "mask", "--global_batch_size", 4]
    for output in ("batch.npz", "batch.png"):
        assert cli("inspect", *words, "--data_path", data, "--output", tmp_path / output)[0] == 0
    assert np.load(tmp_path / "batch.npz")["0.label"].shape == (4, 64, 64)
    assert (np.asarray(Image.open(tmp_path / "batch.png")) == (25, 255, 255)).all(2).sum() > 100
    assert cli("plan", *words, "--generated_data")[0] == 0
