"""COCO, LabelMe, YOLO and run lengths as masks, the names of classes, and published layouts."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.links.find import linked
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, TRAIN, VALIDATION
from maskwork.datasets.sources.splitting.division import divide
from maskwork.errors import UserError
from maskwork.jobs.prepare.settings import reading_of
from maskwork.spreadsheets import write_csv
from tests.tasks.masks.annotated import NAMES, coco, coco_record, encoded, images, labelme, mvtec, nested, write, yolo
from tests.tasks.masks.shapes import assert_are_scenes, folders, read, save, scene, whole

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

YAML = "names: [roof, Grün]\n"


def catalog_of(data, known=(), labelled=True, **settings):
    return read_catalog(
        data, reading_of(LayoutSettings(target="mask", **settings), False)._replace(known=known), labelled
    )


def named(source, index):
    """The name of each pixel's class."""
    return np.array([*source.targets.names, *[""] * 256])[whole(source.open_mask(index))[:, :, 0]]


def assert_are_nested(data, splits, **settings):
    """Each mask has the classes of its own image. `splits` has those of the seeds from 0."""
    catalog = catalog_of(data, **settings)
    assert not catalog.fault
    source, found = pickle.loads(pickle.dumps(catalog.source())), {}
    for row in range(len(source)):
        (seed,) = (seed for seed in range(8) if np.array_equal(nested(seed)[0], whole(source.open(row))))
        assert np.array_equal(named(source, row), np.array(NAMES)[nested(seed)[1]])
        found[seed] = catalog.splits[row]
    assert len(source) == len(splits) and [found[seed] for seed in sorted(found)] == splits


def roboflow(root):
    coco(root, (0, 1), "train/_annotations.coco.json", "train/{}.png")
    coco(root, (2, 3), "valid/_annotations.coco.json", "valid/{}.png", ids=(7, 0))


def official(root):
    for seeds, split in (((0, 1), "train2017"), ((2, 3), "val2017")):
        coco(root, seeds, f"annotations/instances_{split}.json", split + "/{}.png")
        for seed in seeds:
            save(root / f"annotations/panoptic_{split}/{seed}.bmp", nested(seed)[1] * 7)
        people = coco_record(seeds)
        write(root / f"annotations/person_keypoints_{split}.json", {**people, "annotations": people["annotations"][:1]})


def cvat(root):
    """Each subset numbers its frames from 0."""
    for first, subset in ((0, "Train"), (2, "Validation")):
        record = coco_record((first, first + 1))
        for at, image in enumerate(record["images"]):
            save(root / f"images/{subset}/frame_{at}.png", nested(image["id"])[0])
            image["file_name"] = f"frame_{at}.png"
        write(root / f"annotations/instances_{subset}.json", record)


def split_by_file(root):
    for seeds, name in (((0, 1), "train"), ((2, 3), "val"), (range(4), "all")):
        coco(root, seeds, f"{name}.json", "images/{}.png")


def labelme_splits(root):
    labelme(root / "train", (0, 1))
    labelme(root / "val", (2, 3), image=None, embed=True)


def ultralytics(root):
    yolo(root, (0, 1), "labels/train/{}.txt", "images/train/{}.png")
    yolo(root, (2, 3), "labels/val/{}.txt", "images/val/{}.png")
    write(
        root / "data.yaml",
        "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\nnames:\n 0: roof\n 1: Grün",
    )


def roboflow_yolo(root):
    yolo(root / "train", (0, 1))
    yolo(root / "valid", (2, 3))
    write(root / "data.yaml", YAML + "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n")


def listed_yolo(root):
    write(yolo(root) / "data.yaml", YAML + "train: a.txt\nval: [b.txt, images/2.png]\n")
    write(root / "a.txt", "data/images/0.png\ndata/images/1.png\n")
    write(root / "b.txt", "C:\\set\\images\\3.png\n")


@pytest.mark.parametrize(
    "make", [roboflow, official, cvat, split_by_file, labelme_splits, ultralytics, roboflow_yolo, listed_yolo]
)
def test_exports_with_splits_as_folders_and_as_zip_files(make, tmp_path):
    make(data := tmp_path / "data")
    splits = [TRAIN, TRAIN, VALIDATION, VALIDATION]
    assert_are_nested(data, splits)
    assert sorted(catalog_of(data, labelled=False).splits) == splits
    if make is not labelme_splits:
        assert_are_nested(shutil.make_archive(tmp_path / "all", "zip", data), splits)
        assert len(read_catalog(data, Reading(), labelled=False)) == 4
    if (data / "data.yaml").exists():
        assert_are_nested(data / "data.yaml", splits)


def respelled(root):
    return (root / "é0.png").rename(root / "e\u03010.png").parent


FLAT = {
    "Label Studio": lambda root: coco(root, range(4), "result.json", "images/{}.png", "../../upload/3/{}.png"),
    "COCO from Windows": lambda root: coco(root, image="images/{}.png", name="D:\\set\\images\\{}.png"),
    "one name as macOS spells it": lambda root: respelled(coco(root, image="é{}.png", name="é{}.png")),
    "a COCO file": lambda root: coco(root, image="images/{}.png") / "annotations.json",
    "its images above": lambda root: (
        coco(root, range(4), "annotations/val.json", "val/{}.png") / "annotations/val.json"
    ),
    "LabelMe": labelme,
    "LabelMe, renamed": lambda root: labelme(root, name="0.png"),
    "LabelMe from Windows": lambda root: labelme(root, range(4), "json/{}.json", "a/{}.png", "..\\a\\{}.png"),
    "its images elsewhere": lambda root: labelme(root, range(4), "b/{}.json", "test/{}.png", "../test/{}.png") / "b",
    "its images inside": lambda root: labelme(root, image=None, embed=True),
    "and moved": lambda root: labelme(root, range(4), "json/{}.json", "a/{}.png", embed=True),
    "YOLO of Label Studio": lambda root: write(yolo(root) / "classes.txt", "roof\nGrün\n").parent,
    "one split of YOLO": lambda root: write(yolo(root / "test").parent / "data.yaml", YAML).parent / "test/images",
    "two formats": lambda root: labelme(coco(root / "old", (0, 1)).parent / "new", (2, 3)).parent,
}


@pytest.mark.parametrize("layout", FLAT)
def test_exports_without_splits(layout, tmp_path):
    assert_are_nested(data := FLAT[layout](tmp_path), [TRAIN] * 4)
    assert len(read_catalog(data, Reading(), labelled=False)) == 4


def by_pycocotools(record):
    """By image, the name of the smallest object that covers each pixel."""
    names = {one["id"]: one["name"] for one in record["categories"]}
    for image in record["images"]:
        size, masks = (image["height"], image["width"]), []
        for one in (one for one in record["annotations"] if one["image_id"] == image["id"]):
            code = one["segmentation"]
            code = code if "counts" in code and isinstance(code["counts"], str) else coco_masks.frPyObjects(code, *size)
            code = coco_masks.merge(code) if isinstance(code, list) else code
            masks.append((-int(coco_masks.area(code)), len(masks), coco_masks.decode(code) > 0, one["category_id"]))
        ids = np.full(size, -1)
        for *_, inside, number in sorted(masks):
            ids[inside] = number
        yield image["file_name"], ids, {**names, -1: "background"}


def assert_as_pycocotools(file, most=None):
    record, source = json.loads(file.read_bytes()), catalog_of(file).source()
    for index, (name, ids, names) in zip(range(most or len(source)), by_pycocotools(record)):
        numbers = np.array([[*source.targets.names, names.get(at)].index(names.get(at)) for at in range(-1, 100)])
        assert source.name(index).endswith(name)
        assert np.array_equal(whole(source.open_mask(index))[:, :, 0], numbers[ids + 1])


def test_polygons_and_both_kinds_of_run_lengths_have_the_pixels_of_pycocotools(tmp_path):
    record, generator = coco_record(range(6)), np.random.default_rng(0)
    for at, one in enumerate(record["annotations"][:10]):  # the last image keeps no object
        inside = np.asfortranarray((generator.random((5, 7)) < 0.4).repeat(8, 0).repeat(8, 1))
        edges = np.flatnonzero(np.diff(inside.ravel("F"), prepend=False))
        one["iscrowd"], one["segmentation"] = (
            at % 2,
            [
                [generator.uniform(-9, 30, 14).tolist(), generator.uniform(32, 60, 6).tolist()],
                {"size": [40, 56], "counts": np.diff(edges, prepend=0, append=inside.size).tolist()},
                {"size": [40, 56], "counts": coco_masks.encode(inside.astype(np.uint8))["counts"].decode()},
            ][at % 3],
        )
    del record["annotations"][10:]
    assert_as_pycocotools(write(images(tmp_path, range(6), "{}.png") / "a.json", record))


def test_real_facades_have_the_pixels_of_pycocotools(real_data):
    if not (file := real_data / "facades/test/_annotations.coco.json").exists():
        pytest.skip("the real files have no facades")
    assert_as_pycocotools(file, 3)


def test_labelme_draws_each_shape_over_those_before_it(tmp_path):
    brush = np.eye(4, dtype=np.uint8)
    shapes = [
        {"label": "small", "points": [[2, 2], [3, 2], [3, 3]]},
        {"label": "box", "points": [[19.5, 19.5], [0, 0]], "shape_type": "rectangle"},
        {"label": "_background_", "points": [[5, 5], [9, 9]], "shape_type": "rectangle"},
        {"label": "__ignore__", "points": [[0, 30], [9, 39]], "shape_type": "rectangle"},
        {"label": "disc", "points": [[40, 20], [46, 28]], "shape_type": "circle"},
        {"label": "brush", "points": [[20, 30], [23, 33]], "shape_type": "mask", "mask": encoded(brush)},
    ]
    write(images(tmp_path, [0], "{}.png") / "0.json", {"shapes": shapes, "imagePath": "0.png"})
    found, expected = named(read(tmp_path), 0), np.full((40, 56), "background")
    expected[:20, :20], expected[5:10, 5:10], expected[30:, :10] = "box", "background", ""
    expected[30:34, 20:24][brush > 0] = "brush"
    distance = np.hypot(*(np.indices((40, 56)).T - (20, 40)).T)
    assert (found[distance <= 10] == "disc").all() and np.array_equal(found[distance > 11], expected[distance > 11])


def test_an_image_without_annotations_follows_the_rule_of_its_format(tmp_path):
    source = read(images(yolo(tmp_path / "yolo"), [4], "images/{}.png"))
    assert source.targets.names == ["background", "class_0", "class_1"] and (named(source, 4) == "background").all()
    with pytest.raises(UserError, match=r"1 image .* without a mask, such as .*4.png.*--missing_masks skip"):
        read(data := images(labelme(tmp_path / "labelme"), [4], "{}.png"))
    assert len(read(data, missing_masks="skip")) == 4 and len(read(data, missing_masks="empty")) == 5
    assert len(read(images(coco(tmp_path / "coco"), range(4), "Visualization/{}.png"))) == 4


def changed(file, change):
    change(record := json.loads(file.read_bytes()))
    return write(file, record).parent


def test_boxes_alone_stop_and_a_few_among_polygons_have_no_label(tmp_path):
    def only_boxes(count):
        return lambda record: [one.update(segmentation=[]) for one in record["annotations"][:count]]

    def rectangles(record):
        for shape in record["shapes"]:
            shape.update(points=shape["points"][::2], shape_type="rectangle")

    write(yolo(tmp_path / "yolo", [0]) / "labels/0.txt", "0 0.5 0.5 0.25 0.25")
    boxes = [tmp_path / "yolo", changed(labelme(tmp_path / "labelme", [0]) / "0.json", rectangles)]
    for data in [*boxes, changed(coco(tmp_path / "coco", [0]) / "annotations.json", only_boxes(2))]:
        with pytest.raises(UserError, match=r"only boxes.*boxes are no masks.*--fill_boxes"):
            read(data)
        assert named(read(data, fill_boxes=True), 0)[20, 28] in ("roof", "class_0")
    assert len(read_catalog(data / "annotations.json", Reading(), labelled=False)) == 1
    source = read(changed(coco(tmp_path / "few") / "annotations.json", only_boxes(1)))
    assert np.array_equal(named(source, 0), np.array([*NAMES[:2], ""])[nested(0)[1]])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("images", {"file_name": "lost.png"}, r"image 1 \(lost.png\): the image lost.png is not there"),
        ("images", {"width": 60}, r"image 1 \(1.png\) is for 60 x 40 px, but its image is 56 x 40"),
        ("images", {"width": 40, "height": 56}, "image 1 .*EXIF"),
        ("images", {"width": 10**5, "height": 10**5}, "image 1 .*limit .* 268 million"),
        ("images", {"id": 0}, "two images have the same id"),
        ("annotations", {"image_id": 9}, "annotation 1: the file has no image with the id 9"),
        ("annotations", {"category_id": 9}, "annotation 1: the file has no category with the id 9"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "annotation 1: it has an odd number"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, None]]}, "annotation 1: a coordinate is no number"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 1e12]]}, "annotation 1: a coordinate .* limit"),
        ("annotations", {"segmentation": [[1, 2] * 100_001]}, "annotation 1: it has 100,001 points"),
        ("annotations", {"segmentation": [[0, 0, 1e6, 1e6] * 9]}, "annotation 1: its outline is longer than the limit"),
        ("annotations", {"segmentation": {"size": [40, 56], "counts": [5, 10**9]}}, "annotation 1: .* do not add up"),
        ("annotations", {"segmentation": {"size": [56, 40], "counts": [2240]}}, "annotation 1: .* has another"),
        ("annotations", {"segmentation": {"size": [40, 56], "counts": "0~"}}, "annotation 1: .* damaged"),
    ],
)
def test_a_wrong_entry_stops_with_its_file_and_place(part, change, message, tmp_path):
    changed(coco(tmp_path, (0, 1)) / "annotations.json", lambda record: record[part][1].update(change))
    with pytest.raises(UserError, match=f"annotations.json, .*{message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("5 .1 .1 .9 .1 .5 .9", "data.yaml has no class 5"), ("0 9 9 30 9 20 30", "shares"), ("0 .1 x", "convert")],
)
def test_a_wrong_line_of_yolo_stops(text, message, tmp_path):
    write(yolo(tmp_path) / "data.yaml", YAML)
    write(tmp_path / "labels/2.txt", f"\n{text}")
    with pytest.raises(UserError, match=f"2.txt, line 2: .*{message}"):
        read(tmp_path)


@pytest.mark.parametrize("make", [coco, labelme, yolo])
def test_missing_images_stop_and_can_be_left_out(make, tmp_path):
    next(make(tmp_path).rglob("2.png")).unlink()
    with pytest.raises(UserError, match=r"the image \S*2\.\S+ is not there .*--missing_masks skip"):
        read(tmp_path)
    assert len(read(tmp_path, missing_masks="skip")) == 3


NAMESAKES = {
    "in a stated folder": lambda root: coco(root, image="a/{}.png", name="a/{}.png"),
    "in a folder of another machine": lambda root: coco(root, image="a/{}.png", name="/home/a/{}.png"),
    "in the better folder": lambda root: coco(root, image="a/{}.png"),
    "beside LabelMe's files": lambda root: labelme(root / "a").parent,
    "where LabelMe's files lead": lambda root: labelme(root, range(4), "json/{}.json", "a/{}.png", "../a/{}.png"),
}


@pytest.mark.parametrize("layout", NAMESAKES)
def test_a_namesake_does_not_stand_in_for_a_missing_image(layout, tmp_path):
    (NAMESAKES[layout](tmp_path) / "a/2.png").unlink()
    images(tmp_path, (1, 2), "masks/{}.png")
    with pytest.raises(UserError, match=r"the image \S*2\.png is not there"):
        read(
            tmp_path / "annotations.json" if "folder" in layout else (tmp_path / "masks").rename(tmp_path / "b").parent
        )


def test_a_namesake_does_not_stand_in_for_the_image_in_a_labelme_file(tmp_path):
    labelme(tmp_path / "a", (0, 1), image=None, embed=True)
    for seed in (0, 1):
        save(tmp_path / f"b/{seed}.png", nested(seed + 4)[0])
    catalog = catalog_of(tmp_path)
    assert list(catalog.listing.names.take(catalog.targets.labelled())) == ["a/0.json", "a/1.json"]


def test_a_coco_polygon_may_be_a_list_of_points(tmp_path):
    record = coco_record(range(4))
    for one in record["annotations"]:
        one["segmentation"] = np.reshape(one["segmentation"], (-1, 2)).tolist()
    assert_are_nested(write(coco(tmp_path) / "annotations.json", record), [TRAIN] * 4)


def test_classes_that_only_the_validation_split_has_can_be_ignored_as_the_error_says(tmp_path):
    coco(tmp_path / "train", (0, 1))
    record = coco_record((2, 3))
    record["categories"] += [{"id": 5, "name": "sky light"}, {"id": 6, "name": "bird"}]
    record["annotations"][0]["category_id"], record["annotations"][2]["category_id"] = 5, 6
    write(coco(tmp_path / "valid", (2, 3)) / "annotations.json", record)

    def names(ignored):
        return divide(tmp_path, reading_of(LayoutSettings(target="mask", ignore_value=ignored), False), labelled=True)[
            3
        ]

    with pytest.raises(UserError, match="--ignore_value='sky light,bird,Grün'"):
        names("Grün")
    assert names("sky light,bird,Grün") == ["background", "roof"]


def test_the_names_that_predict_wrote_are_read_back_but_only_for_its_own_masks(tmp_path):
    names = ["'s", "-ve", "+ve"]
    write_csv(folders(tmp_path) / "_classes.csv", ["Pixel Value", "Class"], enumerate(names), True)
    assert read(tmp_path).targets.names == names
    write(tmp_path / "areas.csv", '"path","pixels of background"\n"/new.jpg",1')
    assert read(tmp_path).targets.names == ["0", "1", "2"]


def test_annotations_that_are_cut_short_or_disagree_or_lack_their_images_stop(tmp_path):
    file = coco(tmp_path / "far/away", image="../../photos/{}.png") / "annotations.json"
    with pytest.raises(UserError, match=r"4 missing in all.*--image_root"):
        read(file)
    assert_are_nested(file, [TRAIN] * 4, image_root=str(tmp_path / "photos"))
    with pytest.raises(UserError, match=r"0.png has different annotations in .*0.json and in .*--data_path"):
        read(data := labelme(coco(tmp_path / "both")))
    assert_are_nested(data / "annotations.json", [TRAIN] * 4)
    with pytest.raises(UserError, match="lists images, but no objects"):
        read(write(data / "info.json", {**coco_record([0]), "annotations": []}))
    write(data / "1.json", (data / "1.json").read_text()[:90])
    with pytest.raises(UserError, match=r"1\.json is not valid JSON"):
        read(data)


@pytest.mark.parametrize("make", [coco, labelme, yolo])
def test_objects_lie_on_the_image_as_its_exif_tag_shows_it(make, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save(next(make(tmp_path, [0]).rglob("0.png")), np.rot90(nested(0)[0]), format="JPEG", exif=exif)
    source = read(tmp_path)
    assert np.abs(whole(source.open(0)) - nested(0)[0].astype(int)).mean() < 12
    assert np.array_equal(whole(source.open_mask(0))[:, :, 0] > 0, nested(0)[1] > 0)


def test_an_edit_is_noticed_in_its_own_image_alone(tmp_path):
    before = read(coco(tmp_path))
    after = read(changed(tmp_path / "annotations.json", lambda record: record["annotations"].pop(2)))
    assert after.targets.text(1) == "background, roof" and before.fingerprint != after.fingerprint
    assert [before.targets.file_identity(at) == after.targets.file_identity(at) for at in range(3)] == [1, 0, 1]


def test_roboflows_copies_of_one_image_are_linked(tmp_path):
    for seed, name in enumerate(["train/a.rf.1", "train/b.rf.2", "train/c.rf.3", "valid/a.rf.4"]):
        coco(tmp_path, [seed], f"{name}.json", f"{name}.png", f"{Path(name).name}.png")
    sets = linked(catalog_of(tmp_path), Reading()).sets_of(np.arange(4))
    assert sets[0] == sets[3] and len(set(sets)) == 3


def test_a_class_is_ignored_by_name_and_mask_files_come_before_their_annotations(tmp_path):
    assert read(coco(tmp_path / "a"), ignore_value="roof").targets.names == ["background", "Grün"]
    assert read(tmp_path / "a", mask_threshold=1).targets.names == ["0", "255"]
    with pytest.raises(UserError, match="the classes are background, roof"):
        read(tmp_path / "a", ignore_value="rof")
    file = write(folders(tmp_path / "b") / "annotations.json", coco_record(range(6)))
    assert read(file).name(0).endswith("images/0.png")
    assert_are_scenes(read(tmp_path / "b"))


def run_lengths(root, order="F", **size):
    rows = ["ImageId,ClassId,EncodedPixels"]
    for seed in range(6):
        pixels, classes = scene(seed, **size)
        save(root / f"train_images/{seed}.png", pixels)
        for number in (1, 2, 3):
            edges = np.flatnonzero(np.diff(classes.ravel(order) == number, prepend=False, append=False)).reshape(-1, 2)
            rows.append(f"{seed},{number}," + " ".join(f"{start + 1} {end - start}" for start, end in edges))
    write(root / "sample_submission.csv", f"{rows[0]}\n0,1,1 9")
    return write(root / "train.csv", "\n".join(rows))


def test_kaggles_run_lengths(tmp_path):
    assert_are_scenes(source := read(run_lengths(tmp_path / "a")))
    assert_are_scenes(read(tmp_path / "a"))
    assert source.targets.names == ["0", "1", "2"]
    with pytest.raises(UserError, match=r"train.csv, line 2: its runs go along the rows"):
        read(run_lengths(tmp_path / "b", "C"))
    save(tmp_path / "c/a.png", np.zeros((300, 400), np.uint8))
    long_cell = write(tmp_path / "c/a.csv", "id,rle\na," + " ".join(f"{start} 1" for start in range(1, 120_000, 3)))
    assert whole(read(long_cell).open_mask(0)).sum() == 40_000


COLOURS = np.uint8([(0, 0, 0), (128, 0, 0), (0, 128, 64)])
LEGENDS = {
    "train/_classes.csv": "Pixel Value, Class\n0, background\n1, roof\n2, Grün\n3, unused",
    "class_dict.csv": "name,r,g,b\nbackground,0, 0, 0\nroof,128, 0, 0\nGrün,0,128,64",
    "label_colors.txt": "0 0 0\t\tbackground\n128 0 0\troof\n0 128 64\tGrün",
    "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nroof:128,0,0::\nGrün:0,128,64::",
}


@pytest.mark.parametrize("file", LEGENDS)
def test_a_file_beside_the_masks_names_their_classes(file, tmp_path, caplog):
    stored = (lambda classes: classes) if "_classes" in file else COLOURS.__getitem__
    write(folders(data := tmp_path / "data", 6, "train/{}.png", "train/{}_mask.png", stored) / file, LEGENDS[file])
    for place in (data, shutil.make_archive(tmp_path / "all", "zip", data)):
        source = read(place)
        assert np.array_equal(named(source, 0), np.array(NAMES)[scene(0)[1]])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    values = source.targets.values()
    assert catalog_of(data, known=values).targets.names == values != NAMES  # a model that was fitted without the file
    (data / file).unlink()
    assert re.search("classes have names.*_classes.csv", catalog_of(data, known=NAMES).fault)


def test_mvtec_pairs_its_masks_or_leaves_them_out(tmp_path):
    source = read(mvtec(tmp_path / "bottle"))
    has_defects = [bool(whole(source.open_mask(at)).any()) for at in range(len(source))]
    assert has_defects == ["good" not in source.name(at) for at in range(8)]
    assert len(read(mvtec(tmp_path / "screw").parent)) == 16
    catalog = read_catalog(tmp_path / "bottle", Reading())
    assert not catalog.fault and catalog.listing.books.others["masks"][0] == 4
    found = {(catalog.targets.text(row), split) for row, split in enumerate(catalog.splits)}
    assert found == {("good", TRAIN), ("good", TEST), ("crack", TEST), ("hole", TEST)}
    with pytest.raises(UserError, match=r"only one class, 'good'.*--target anomaly"):
        divide(tmp_path / "bottle", labelled=True)


def test_camvid(tmp_path):
    for first, split in enumerate(("train", "val", "test")):
        folders(tmp_path, 2, split + "/{}.png", split + "annot/{}.png", first=2 * first)
    assert_are_scenes((catalog := catalog_of(tmp_path)).source())
    assert catalog.splits.tolist() == [TEST, TEST, TRAIN, TRAIN, VALIDATION, VALIDATION]


def test_a_table_names_its_files_under_image_file_name(tmp_path):
    rows = [f"masks/{at}.png,images/{at}.png,{'ab'[at % 2]}" for at in range(6)]
    write(folders(tmp_path) / "metadata.csv", "\n".join(["mask_file_name,image_file_name,label", *rows]))
    assert_are_scenes(read(tmp_path))
    targets = read_catalog(tmp_path, Reading(layout=LayoutSettings(mask_files="skip"))).targets
    assert list(map(targets.text, range(6))) == list("ababab")
