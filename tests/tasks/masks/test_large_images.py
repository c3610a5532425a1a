"""One mosaic is split by regions, and the masks of slides and maps keep their place."""

import re
import runpy
import shutil
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image

import maskwork
from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.splitting.manifest import Manifest
from maskwork.datasets.targets.masks.footprints import Footprint
from maskwork.errors import UserError
from maskwork.jobs.fit.patches import mask_head
from tests import runs
from tests.datasets import made_slides as made
from tests.tasks.masks.shapes import TINTS, fit, geotiff, read, save, scene, whole

PIXELS, CLASSES = scene(0, 150, 170)
WORLD = [2, 0.5, 0.25, -2, 500_000, 4_000_000]
PLACE = [[2, 0.25, 500_000 - 1.125], [0.5, -2, 4_000_000 + 0.75], [0, 0, 1]]  # of the corner, and not the centre
WKT = 'PROJCS["Gauß & Krüger"]'
TUNING = {"max_steps": 2, "global_batch_size": 4, "num_workers": 0}


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    """Its folder, which also has the `run` of a fit, and the result of that."""
    root = tmp_path_factory.mktemp("mosaic")
    geotiff(root / "data/images/ortho.tif", PIXELS)
    geotiff(root / "data/masks/ortho.tif", CLASSES)
    with pytest.raises(UserError, match="by regions, give --tile"):
        fit(root / "data", root / "run", input_size=12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_head, "_FEWEST_STEPS", 80)
        return root, fit(root / "data", root / "run", tile=24, folds=2)


def regions_of(run):
    regions = Manifest.read(run / "samples.npz").regions
    return [[Box(*box) for box, own in zip(regions["boxes"], regions["is_held"]) if own == held] for held in (0, 1)]


def scored_boxes(result):
    places = (
        re.search(r"x (\d+) to (\d+), y (\d+) to (\d+)", one["path"]) for one in result["mistakes"] + result["best"]
    )
    return sorted(Box(y, x, y2 - y, x2 - x) for x, x2, y, y2 in (map(int, place.groups()) for place in places))


def predicted(mosaic, image, output, **settings):
    maskwork.predict(mosaic[0] / "run", image, output=output, num_workers=0, **settings)
    return output


def test_one_mosaic_is_scored_on_regions_that_it_was_not_trained_on(mosaic, tmp_path):
    root, result = mosaic
    trained, held = regions_of(root / "run")
    assert result["score"] > 0.9 and result["count"] == len(trained) and len(trained) + len(held) == 16
    near = np.zeros(CLASSES.shape, int)
    for top, left, height, width in trained + held:
        near[top : top + height + 7, left : left + width + 7] += 1
    assert near.max() == 1  # so there are 7 px between any two
    # Only the held-out regions are looked at, also in a renamed copy: the other labels may be anything.
    wrong = (CLASSES + 1) % 3
    for box in held:
        box.of(wrong)[:] = box.of(CLASSES)
    save(tmp_path / "masks/copy.png", wrong)
    (tmp_path / "images").mkdir()
    shutil.copy(root / "data/images/ortho.tif", tmp_path / "images/copy.tif")
    for data in (root / "data", tmp_path):
        again = maskwork.evaluate(root / "run", data_path=data, num_workers=0)
        assert scored_boxes(again) == held
        assert again["mean_iou"] == pytest.approx(result["validation"]["mean_iou"], abs=0.01)
    (tmp_path / "images/copy.tif").unlink()
    save(tmp_path / "images/copy.jpg", PIXELS[::-1])
    with pytest.raises(UserError, match="only samples that the model was trained on"):
        maskwork.evaluate(root / "run", data_path=tmp_path)


def test_fine_tuning_keeps_the_regions_of_its_start(mosaic, tmp_path):
    root, run = mosaic[0], tmp_path / "run"
    summary = maskwork.finetune(finetune=root / "run", output=run, validation_share=0.5, **TUNING)
    assert regions_of(run) == regions_of(root / "run") and summary["mean_iou"] > 0.9
    assert scored_boxes(maskwork.evaluate(run, data_path=root / "data", num_workers=0)) == regions_of(run)[1]
    with pytest.raises(UserError, match="by regions, give --tile"):
        maskwork.finetune(finetune=runs.TEACHER, data_path=root / "data", target="mask", output=tmp_path / "whole")
    with pytest.raises(UserError, match="fine-tuned on all of"):
        maskwork.fit(run, root / "data", target="mask", output=tmp_path / "fit")


@pytest.mark.parametrize("level", [0, 1])
def test_the_regions_of_a_slide_lie_on_its_labelled_tissue(level, tmp_path):
    pixels, classes = made.slide()
    classes[:, 300:] = 255
    made.aperio(tmp_path / "images/a.svs", made.levels_of(pixels, (1, 2)))
    save(tmp_path / "masks/a.png", classes[::2, ::2] if level else classes)
    masks = {"target": "mask", "ignore_value": 255, "aa": None, "mixup": 0, "cutmix": 0, "global_batch_size": 2}
    job = runs.job("classifier", data_path=tmp_path, tile=16, input_size=16, level=level, **masks)
    boxes = job.division.catalog.regions.boxes
    assert len(boxes) > 8 and (boxes[:, :2] > [70, 140]).all() and (boxes[:, 1] + boxes[:, 3]).max() == 300
    for source in job.splits:
        for index in range(len(source)):
            seen, labels = whole(source.open(index)), whole(source.open_mask(index))[:, :, 0]
            is_tissue = (seen.min(2) < 100) & (labels != 255)
            assert (np.abs(seen[is_tissue] - TINTS[labels[is_tissue]]).max(1) > 90).sum() <= 0.1 * labels.size


def test_glass_has_no_class_and_labels_on_it_are_counted(mosaic, tmp_path):
    pixels, classes = made.slide()
    path = made.aperio(tmp_path / "data/images/a.svs", made.levels_of(pixels))
    mask = tifffile.imread(predicted(mosaic, path, tmp_path / "out") / "a.tif")
    assert (mask[made.TISSUE] == classes[made.TISSUE]).mean() > 0.95 and (mask == 255).mean() > 0.8
    assert Footprint.read(str(tmp_path / "out/a.tif"), bytes).no_data == 255
    areas = (tmp_path / "out/areas.csv").read_text().splitlines()[1].split(",")[1:4]
    assert list(map(int, areas)) == np.bincount(mask.ravel())[:3].tolist()
    classes[-20:, :20] = 1
    save(tmp_path / "data/masks/a.png", classes)
    result = maskwork.evaluate(mosaic[0] / "run", data_path=tmp_path / "data", num_workers=0)
    assert result["pixel_accuracy"] == pytest.approx((mask == classes)[mask != 255].mean())
    assert f"{400 / (classes == 1).sum():.2%} of '1'" in " ".join(result["warnings"])
    maskwork.export(mosaic[0] / "run", format="onnx", output=tmp_path / "onnx")
    assert (runpy.run_path(str(tmp_path / "onnx/predict.py"))["predict"](path)["mask"] == mask).mean() > 0.9999


def test_masks_keep_the_place_that_files_beside_their_images_give(mosaic, tmp_path):
    names = {"a.tif": "a.tfw", "b.jpg": "b.jgw", "c.jp2": "c.j2w", "d.png": "d.wld", "e.JPEG": "e.JGW"}
    for image, world in names.items():
        save(tmp_path / "in" / image, PIXELS[:30, :40])
        (tmp_path / "in" / world).write_text("\r\n".join(map(str, WORLD)))
    (tmp_path / "in/b.prj").write_text(WKT, "utf-8")
    stated = "<SRS>EPSG:4326</SRS><GeoTransform>10, 0.1, 0, 50, 0, -0.1</GeoTransform><PAMRasterBand/>"
    (tmp_path / "in/d.png.aux.xml").write_text(f"<PAMDataset>{stated}</PAMDataset>")
    out = predicted(mosaic, tmp_path / "in", tmp_path / "out")
    for world in ("a.tfw", "b.pgw", "c.tfw", "e.pgw"):
        assert np.loadtxt(out / world).tolist() == WORLD
    assert (tifffile.imread(out / "c.tif") == CLASSES[:30, :40]).mean() > 0.95
    first, second = (Footprint.read(str(out / name), bytes) for name in ("b.png", "d.png"))
    assert np.allclose(first.to_map, PLACE, 0, 1e-6) and first.system_text == (out / "b.prj").read_text("utf-8") == WKT
    assert np.allclose(np.loadtxt(out / "d.pgw"), [0.1, 0, 0, -0.1, 10.05, 49.95]) and second.system_text == "EPSG:4326"
    (tmp_path / "in/a.tfw").write_text("1\n0\n0")
    with pytest.raises(UserError, match="tfw does not hold the six numbers"):
        predicted(mosaic, tmp_path / "in/a.tif", tmp_path / "other")


def test_masks_keep_the_place_in_a_jpeg_2000_file_and_at_a_level(mosaic, tmp_path):
    def with_box(name, kind, content):
        data = save(tmp_path / "in" / name, PIXELS[:30, :40]).read_bytes()
        at = data.index(b"jp2c") - 4
        (tmp_path / "in" / name).write_bytes(
            data[:at] + struct.pack(">I4s", 8 + len(content), kind) + content + data[at:]
        )

    def place(path):
        found = Footprint.read(str(path), bytes)
        return found.to_map[:2].ravel().tolist(), found.system or found.system_text

    tags = geotiff(tmp_path / "tags.tif", CLASSES[:1, :1], step=10).read_bytes()
    with_box("geo.jp2", b"uuid", bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03") + tags)
    grid = '<gml:Point srsName="urn:ogc:def:crs:EPSG::32633"><gml:pos>500005 3999995</gml:pos></gml:Point>'
    grid += "<gml:offsetVector>10 0</gml:offsetVector><gml:offsetVector>0 -10</gml:offsetVector>"
    with_box("gml.jp2", b"asoc", f"<gml:RectifiedGrid>{grid}</gml:RectifiedGrid>".encode())
    out, wanted = predicted(mosaic, tmp_path / "in", tmp_path / "out"), [10, 0, 5e5, 0, -10, 4e6]
    assert [place(out / "geo.tif"), place(out / "gml.tif")] == [(wanted, 32633), (wanted, "EPSG:32633")]
    tags = Footprint.read(str(tmp_path / "tags.tif"), bytes).geo_tags
    cloud = made.overviews(tmp_path / "cloud.tif", made.levels_of(PIXELS[:96, :128], (1, 4)), tags)
    mask = predicted(mosaic, cloud, tmp_path / "level", level=1) / "cloud.tif"
    assert tifffile.imread(mask).shape == (24, 32) and place(mask) == ([40, 0, 5e5, 0, -40, 4e6], 32633)


def test_a_turned_image_gives_its_mask_no_wrong_place(mosaic, tmp_path, caplog):
    (exif := Image.Exif())[274] = 6
    image = save(tmp_path / "a.jpg", PIXELS[:30, :40], exif=exif)
    np.savetxt(tmp_path / "a.jgw", WORLD)
    assert not (predicted(mosaic, image, tmp_path / "out") / "a.pgw").exists() and "turned by a tag" in caplog.text


def test_a_mask_is_laid_on_its_image_by_their_world_files(tmp_path):
    for number in (0, 1):
        save(tmp_path / f"images/{number}.png", PIXELS)
        save(tmp_path / f"masks/{number}.png", np.roll(CLASSES, -8, 1))
        np.savetxt(tmp_path / f"images/{number}.pgw", [1, 0, 0, -1, 500, 900])
        np.savetxt(tmp_path / f"masks/{number}.pgw", [1, 0, 0, -1, 508, 900])
    assert np.array_equal(whole(read(tmp_path).open_mask(0))[:, :, 0], np.where(np.arange(170) < 8, 255, CLASSES))
