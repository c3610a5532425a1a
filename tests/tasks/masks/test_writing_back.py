"""A model of annotations keeps their names, and its masks can be corrected in another tool and fitted again."""

import json
import runpy

import numpy as np
import pytest
from PIL import Image

import maskwork
from maskwork.datasets.sources.splitting.select_splits import open_files
from maskwork.errors import UserError
from maskwork.jobs.fit.patches import mask_head
from maskwork.jobs.use.writing.annotation_output import CocoFile, LabelMeFolder
from tests.tasks.masks.annotated import NAMES, coco, images
from tests.tasks.masks.shapes import fit, read, save
from tests.tasks.masks.test_annotations import assert_as_pycocotools, named

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("annotated")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_head, "_FEWEST_STEPS", 30)
        patch.setattr(mask_head, "_STEPS_PER_VIEW", 0)
        assert list(fit(coco(root / "data"), root / "run", folds=2)["per_class"]) == NAMES
    return root / "run"


def test_every_way_of_writing_masks_gives_the_same_named_pixels(run, tmp_path, cli):
    photos = images(tmp_path / "test", range(10, 13), "{}.png")
    areas = maskwork.predict(run, photos)["predictions"][0]["areas"]
    assert list(areas) == NAMES and min(areas.values()) > 0
    for words in (["masks"], ["out/all.json"], ["labelme", "--format", "labelme"]):
        assert cli("predict", run, photos, "--output", tmp_path / words[0], *words[1:])[0] == 0
    expected = np.array(NAMES)[np.asarray(Image.open(tmp_path / "masks/10.png"))]
    assert {name: (expected == name).sum() for name in NAMES} == areas
    for data, settings in ((photos, {"mask_root": str(tmp_path / "masks")}), (tmp_path / "out/all.json", {})):
        assert np.array_equal(named(read(data, **settings), 0), expected)
    assert maskwork.evaluate(run, tmp_path / "labelme")["mean_iou"] > 0.999
    assert read(tmp_path / "labelme").targets.names == NAMES
    assert_as_pycocotools(tmp_path / "out/all.json")


def test_the_export_has_the_names(run, tmp_path):
    maskwork.export(run, "onnx", tmp_path)
    answer = runpy.run_path(str(tmp_path / "predict.py"))["predict"](run.parent / "data/0.png")
    assert answer["areas"] == dict(zip(NAMES, np.bincount(answer["mask"].ravel()).tolist()))


def test_annotations_are_never_overwritten(run, tmp_path):
    corrected = images(tmp_path, range(2), "{}.png") / "0.json"
    corrected.write_text("{}")
    assert maskwork.predict(run, tmp_path, output=tmp_path, format="labelme")["count"] == 1
    assert corrected.read_text() == "{}" and json.loads((tmp_path / "1.json").read_text())["imagePath"] == "1.png"
    for options, message in (
        ({"output": tmp_path, "format": "labelme"}, "all these"),
        ({"output": corrected}, "exists"),
    ):
        with pytest.raises(UserError, match=message):
            maskwork.predict(run, tmp_path, **options)


@pytest.mark.parametrize("names", [NAMES, ["0", "255", "#ff0000"], ["sky", "road", "car"], ["a", "background", "b"]])
@pytest.mark.parametrize(("kind", "name"), [(CocoFile, "out.json"), (LabelMeFolder, "out")])
def test_any_mask_is_read_back_as_it_was_written(kind, name, names, tmp_path):
    """Noise has holes in holes, single pixels and thin lines. The number after the last class is for no data."""
    generator = np.random.default_rng(0)
    masks = [generator.choice(4, (17, 23), p=generator.dirichlet([2, 2, 2, 1])).astype(np.uint8) for _ in range(4)]
    masks += [masks[0].repeat(3, 0).repeat(2, 1), np.zeros((1, 1), np.uint8)]
    paths = ["0.bmp", "0.png", "1.png", "2.png", "a/1.png", "b/1.png"]
    files = [str(save(tmp_path / path, np.zeros_like(mask))) for path, mask in zip(paths, masks)]
    output = kind(tmp_path / name, open_files(files), names)
    output.finish(output.add(at, iter([mask]), mask.shape) for at, mask in enumerate(masks))
    source = read(tmp_path / name)
    for at, mask in enumerate(masks):
        assert np.array_equal(named(source, at), np.array([*names, ""])[mask])
