"""Masks as people have them."""

import io
import os
import shutil
import tarfile

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFilter

import maskwork
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.split_names import TEST, TRAIN, VALIDATION
from maskwork.errors import UserError
from maskwork.jobs.prepare.settings import reading_of
from tests.tasks.masks.shapes import assert_are_scenes, folders, read, save, scene, whole

PALETTE = [(0, 0, 0), (128, 0, 0), (200, 128, 0)]
LAYOUTS = [
    ("images/{}.png", "masks/{}.png"),
    ("images/a{}.png", "labels/a{}_mask.png"),
    ("images/train/{}.png", "annotations/train/{}.png"),
    ("train/images/img_{}.png", "train/gt/mask_{}.png"),
    ("train/{}.png", "train_labels/{}_L.png"),
    ("JPEGImages/2007_{}.bmp", "SegmentationClass/2007_{}.png"),
    ("case{}/image.png", "case{}/mask.png"),
    ("{}.png", "{}_segmentation.png"),
    ("{}.tif", "{}.png"),
    ("img/{}.png", "ann/{}.png"),
    ("images/2{}_training.png", "1st_manual/2{}_manual1.gif"),
    ("leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png"),
    ("with_mask_{}.png", "with_mask_{}_seg.png"),
    ("imagesTr/case_00{}_0000.png", "labelsTr/case_00{}.png"),
    ("images/row_{}_0000.png", "masks/row_{}_0000.png"),
    ("ISIC_Training_Input/ISIC_000{}.bmp", "ISIC_Training_GroundTruth/ISIC_000{}_segmentation.png"),
    ("TCGA_{0}/TCGA_{0}_1.tif", "TCGA_{0}/TCGA_{0}_1_mask.tif"),
    ("benign/benign ({}).png", "benign/benign ({})_mask.png"),
    ("train/car_0{}.bmp", "train_masks/car_0{}_mask.gif"),
    ("images/pug_{}.bmp", "annotations/trimaps/pug_{}.png"),
]


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_layouts_as_folders_and_as_zip_files(image, mask, tmp_path):
    data = folders(tmp_path / "data", 6, image, mask)
    assert_are_scenes(read(data))
    assert_are_scenes(read(shutil.make_archive(tmp_path / "all", "zip", data)))


def test_the_same_stem_in_two_splits_never_lends_its_mask(tmp_path):
    folders(tmp_path, 6, "images/train/{}.png", "masks/train/{}.png")
    (tmp_path / "masks/test").mkdir()
    (tmp_path / "masks/train/3.png").rename(tmp_path / "masks/test/3.png")
    with pytest.raises(UserError, match=r"1 image .* without a mask, such as .*train/3.png.*--missing_masks"):
        read(tmp_path)
    assert_are_scenes(read(tmp_path, missing_masks="skip"), 5)
    (tmp_path / "masks/test/3.png").unlink()
    source = read(tmp_path, missing_masks="empty")
    assert len(source) == 6 and whole(source.open_mask(3)).shape == (40, 56, 1) and not whole(source.open_mask(3)).any()


MIXED = {
    "map tiles": [("images/1/2/7.png", "masks/1/2/7.png"), ("images/2/1/7.png", "masks/2/1/7.png")],
    "numbered in each folder": [(f"photos/{site}/0.png", f"gt/{site}/0.png") for site in "ab"],
    "MVTec": [(f"test/{kind}/000.png", f"ground_truth/{kind}/000_mask.png") for kind in ("bent", "cut")],
    "two ways of naming": [(f"images/{n}.png", f"masks/{n}{'_mask' * (n > 1)}.png") for n in range(3)],
    "two data sets": [(f"{top}/images/{top[0]}.png", f"{top}/masks/{top[0]}.png") for top in ("Kvasir-SEG", "Clinic")],
}


@pytest.mark.parametrize("layout", MIXED)
def test_layouts_whose_folders_matter(layout, tmp_path):
    for number, names in enumerate(MIXED[layout]):
        folders(tmp_path, 1, *names, first=number)
    assert_are_scenes(read(tmp_path, find_splits=False), len(MIXED[layout]))


def in_two_parts(root, image, first, second, stored=lambda classes: classes):
    """The image 3 has a mask for each of its classes."""
    folders(root, 6, image, first, stored)
    for number, name in enumerate((first, second), 1):
        save(root / name.format(3), stored(scene(3)[1] * (scene(3)[1] == number)))
    return root


@pytest.mark.parametrize(
    ("names", "ending"),
    [
        (("benign ({}).png", "benign ({})_mask.png", "benign ({})_mask_1.png"), None),
        (("benign ({}).png", "benign ({})_mask.png", "benign ({})_mask_1.png"), "mask"),
        (("{}.png", "{}_mask.png", "{}_mask (2).png"), "_mask.png"),
        (("images/{}.png", "masks/{}.png", "masks/{}_b.png"), None),
        (("images/{}.png", "masks/{}_0.png", "masks/{}_1.png"), None),
        (("images/p{}.png", "masks/p{}_lesion.png", "masks/p{}_lesion2.png"), None),
        (("case{}/image.png", "case{}/mask1.png", "case{}/mask2.png"), None),
    ],
)
def test_the_masks_of_one_image_are_merged(names, ending, tmp_path):
    assert_are_scenes(read(in_two_parts(tmp_path, *names), mask_column=ending))


def test_the_masks_of_one_image_in_a_table_are_merged(tmp_path):
    in_two_parts(tmp_path, "images/{}.png", "masks/{}.png", "masks/other.png")
    rows = [f"images/{number}.png,masks/{number}.png" for number in range(6)]
    tables = {
        "rows.csv": ["image,mask", *rows[:4], "images/3.png,masks/other.png", *rows[4:]],
        "columns.csv": ["image,mask,mask_2", *(row + "," + "masks/other.png" * ("3" in row) for row in rows)],
        "metadata.csv": ["file_name,mask", *rows, "images/3.png,masks/other.png"],
        "classes.csv": ["image,mask,class", *(f"{row},cat" for row in rows), "images/3.png,masks/other.png,dog"],
    }
    for name, lines in tables.items():
        (tmp_path / name).write_text("\n".join(lines))
    for name in ("rows.csv", "columns.csv", ""):
        assert_are_scenes(read(tmp_path / name))
    with pytest.raises(UserError, match=r"line 8: .* has another mask .*class"):
        read(tmp_path / "classes.csv")


def test_black_objects_on_white_are_merged_too(tmp_path):
    in_two_parts(tmp_path, "{}.png", "{}_mask.png", "{}_mask_1.png", lambda classes: np.uint8(classes == 0) * 255)
    assert np.array_equal(whole(read(tmp_path).open_mask(3))[:, :, 0], scene(3)[1] == 0)


def test_masks_that_cannot_be_merged_stop_with_advice_that_loses_none(tmp_path):
    in_two_parts(tmp_path, "{}.png", "{}_mask.png", "{}_mask_left.png")
    with pytest.raises(UserError, match=r"3_mask_left.png.* with a number") as refusal:
        read(tmp_path)
    assert "--" not in str(refusal.value)
    (tmp_path / "3_mask_left.png").rename(tmp_path / "3_mask_2.png")
    assert_are_scenes(read(tmp_path))
    save(tmp_path / "3_mask_2.png", np.uint8(scene(3)[1] > 0) * 2)
    with pytest.raises(UserError, match=r"3_mask_2.png has 2 where another .* has 1.*--mask_threshold 1"):
        read(tmp_path)
    assert np.array_equal(whole(read(tmp_path, mask_threshold=1).open_mask(3))[:, :, 0], scene(3)[1] > 0)


def test_the_mask_of_a_missing_image_is_not_merged_into_another(tmp_path):
    folders(tmp_path, 3)
    folders(tmp_path, 4, "images/0_{}.png", "masks/0_{}.png", first=3)
    (tmp_path / "images/0_6.png").unlink()
    assert_are_scenes(read(tmp_path))


@pytest.mark.parametrize("form", ["folder", "zip", "tar", "mask_root"])
def test_the_lists_of_pascal_voc_give_the_splits(form, tmp_path):
    voc = folders(tmp_path / "data/VOC2012", 9, "JPEGImages/2007_{}.bmp", "SegmentationClass/2007_{}.png")
    folders(voc, 8, "JPEGImages/2007_{}.bmp", "SegmentationObject/2007_{}.png", np.ones_like)
    (voc / "SegmentationClass/2007_8.png").unlink()
    lists = {"Segmentation/trainval": range(6), "Segmentation/val": (0, 4), "Segmentation/test": [6], "Main/val": [1]}
    for name, numbers in lists.items():
        (voc / "ImageSets" / name).parent.mkdir(parents=True, exist_ok=True)
        (voc / f"ImageSets/{name}.txt").write_text("".join(f"2007_{number}\r\n" for number in numbers))
    data, settings = tmp_path / "data", {}
    if form == "mask_root":
        data, settings = voc / "JPEGImages", {"mask_root": str(voc / "SegmentationClass")}
    elif form != "folder":
        data = shutil.make_archive(tmp_path / "all", form, data)
    how = reading_of(LayoutSettings(target="mask", **settings), False)
    for labelled in (True, False):
        catalog = read_catalog(data, how, labelled)
        assert [catalog.rows(split).tolist() for split in (TRAIN, VALIDATION, TEST)] == [[1, 2, 3, 5], [0, 4], [6]]
    assert_are_scenes(read(data, **settings), 4)
    assert_are_scenes(read(data, find_splits=False, missing_masks="skip", **settings), 8)


def discs(root, numbers, tint=lambda number: 200, place=None):
    """Eight images. `numbers` gives the values of one's discs, each of which has a cell of its own."""
    generator, (y, x) = np.random.default_rng(0), np.mgrid[:48, :48]
    for image in range(8):
        mask, pixels = np.zeros((48, 48), np.uint16), generator.normal(40, 5, (48, 48, 3))
        for number, cell in zip(numbers(image), place or generator.permutation(16)):
            inside = np.hypot(y - 6 - cell // 4 * 12, x - 6 - cell % 4 * 12) < 5
            mask[inside] = number
            pixels[inside] += tint(number)
        save(root / f"images/{image}.png", pixels.clip(0, 255).astype(np.uint8))
        save(root / f"masks/{image}.png", mask)
    return root


@pytest.mark.parametrize(
    "numbers",
    [
        lambda image: range(1, 2 + image),
        lambda image: range(1, 2 + image % 3),
        lambda image: range(1, 7),
        lambda image: range(1000 + 3 * image, 1003 + 3 * image),
    ],
)
def test_masks_that_number_their_objects_are_asked_about(numbers, tmp_path):
    with pytest.raises(UserError, match=r"its own number.*--mask_threshold 1\. .*--mask_threshold nothing"):
        read(discs(tmp_path, numbers))
    assert read(tmp_path, mask_threshold=1).targets.names == ["0", "255"]
    assert len(read(tmp_path, mask_threshold="nothing").targets.names) > 3


@pytest.mark.parametrize("known_by", [{"tint": lambda number: 20 * number}, {"place": range(16)}])
def test_many_classes_of_one_piece_each_are_no_object_numbers(known_by, tmp_path):
    assert len(read(discs(tmp_path, lambda image: range(1, 3 + image), **known_by)).targets.names) == 10


def test_an_image_whose_mask_is_misnamed_does_not_count_as_empty(tmp_path):
    (folders(tmp_path) / "masks/3.png").rename(tmp_path / "masks/3 new.png")
    with pytest.raises(UserError, match=r"images/3.png shows nothing, but the mask .*3 new.png has no image"):
        read(tmp_path, missing_masks="empty")


def test_an_empty_mask_needs_a_class_0(tmp_path):
    (folders(tmp_path, stored=lambda classes: classes + 1) / "masks/3.png").unlink()
    with pytest.raises(UserError, match="no mask has that value"):
        read(tmp_path, missing_masks="empty")


@pytest.mark.parametrize("root", ["", "images"])
def test_no_image_is_its_own_mask_where_mask_root_holds_it(root, tmp_path):
    folders(tmp_path, 6, "images/{}.png", os.path.join(root, "{}_mask.png"))
    assert_are_scenes(read(tmp_path / "images", mask_root=str(tmp_path)))


def test_a_grey_photograph_is_no_mask(tmp_path):
    noise = np.random.default_rng(0).integers(200, size=(40, 56), dtype=np.uint8)
    with pytest.raises(UserError, match="looks like a photograph"):
        read(folders(tmp_path, stored=lambda classes: noise))


def test_where_masks_are_not_needed_only_masks_are_left_out(tmp_path):
    def count(data, **settings):
        return len(read_catalog(data, reading_of(LayoutSettings(target="mask", **settings), False), labelled=False))

    for number in range(6):
        for name in (f"faces/mask/{number}.png", f"faces/bare/{number}.png", f"two/{number}.jpg", f"two/{number}.png"):
            save(tmp_path / name, scene(number)[0])
    for kind in ("SegmentationClass", "SegmentationObject"):
        folders(tmp_path / "voc", 6, "JPEGImages/{}.jpg", kind + "/{}.png")
    assert [count(tmp_path / name) for name in ("faces", "two", "voc")] == [12, 12, 6]
    assert count(tmp_path / "voc", mask_files="keep") == 18


def test_masks_elsewhere_and_several_kinds_of_them(tmp_path):
    folders(tmp_path, 6, "data/images/{}.png", "data/masks/{}_class.png")
    folders(tmp_path, 6, "data/images/{}.png", "data/masks/{}_object.png", lambda classes: classes * 0)
    with pytest.raises(UserError, match=r"has the masks .* --mask_column"):
        read(tmp_path / "data")
    with pytest.raises(UserError, match=r"has no masks.*--mask_root"):
        read(tmp_path / "data/images")
    assert_are_scenes(read(tmp_path / "data", mask_column="class"))
    assert_are_scenes(read(tmp_path / "data/images", mask_column="_class.png", mask_root=str(tmp_path / "data/masks")))


@pytest.mark.parametrize("header", ["image,mask\n", "photo,truth\n", ""])
def test_a_list(header, tmp_path):
    folders(tmp_path)
    (tmp_path / "list.csv").write_text(header + "".join(f"images/{n}.png,masks/{n}.png\n" for n in range(6)))
    assert_are_scenes(read(tmp_path / "list.csv"))
    (tmp_path / "masks/4.png").unlink()
    with pytest.raises(UserError, match=rf"line {5 + bool(header)}: the mask .*4.png does not exist"):
        read(tmp_path / "list.csv")


def test_a_table_among_the_files_decides_before_their_names(tmp_path):
    for number in range(6):
        folders(tmp_path, 1, "train/images/{}.png", f"train/masks/{5 - number}.png", first=number)
    rows = "".join(f"images/{n}.png,masks/{5 - n}.png\n" for n in range(6))
    (tmp_path / "train/metadata.csv").write_text("file_name,mask_file_name\n" + rows)
    assert_are_scenes(read(tmp_path))
    (tmp_path / "train/masks/4.png").unlink()
    with pytest.raises(UserError, match=r"masks/4.png, which is not there"):
        read(tmp_path)


@pytest.mark.parametrize("array", ["images/{}", "masks/{}", "{}", "{}_mask"])
def test_images_or_masks_as_arrays(array, tmp_path):
    names = ("images/{}.png", "masks/{}.png") if "/" in array else ("{}.png", "{}_mask.png")
    data = folders(tmp_path / "data", 6, *names)
    for number in range(6):
        np.save(data / array.format(number), scene(number)["mask" in array])
        (data / f"{array.format(number)}.png").unlink()
    assert_are_scenes(read(data))
    assert_are_scenes(read(shutil.make_archive(tmp_path / "all", "zip", data)))


def test_a_list_with_a_folder_of_masks_and_groups(tmp_path):
    folders(tmp_path)
    (tmp_path / "list.csv").write_text("path,patient\n" + "".join(f"images/{n}.png,p{n // 2}\n" for n in range(6)))
    source = read(tmp_path / "list.csv", mask_root=str(tmp_path / "masks"), group_column="patient")
    assert_are_scenes(source)
    assert source.groups.tolist() == [0, 0, 2, 2, 4, 4]


@pytest.mark.parametrize(("image", "mask"), [("jpg", "png"), ("png", "mask.png"), ("image.png", "seg.png")])
def test_shards(image, mask, tmp_path):
    folders(tmp_path / "files", 6, "{}." + image, "{}." + mask)
    for shard in range(2):
        with tarfile.open(tmp_path / f"shard-{shard}.tar", "w") as tar:
            for number in range(3):  # each shard numbers its samples from 0
                for ending in (image, mask):
                    tar.add(tmp_path / f"files/{3 * shard + number}.{ending}", f"{number}.{ending}")
    assert_are_scenes(read(tmp_path / "shard-{0..1}.tar"))


def test_parquet(tmp_path):
    import pyarrow.parquet

    def encoded(values):
        Image.fromarray(values).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    rows = [dict(zip(("image", "annotation"), map(encoded, scene(number)))) for number in range(6)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    assert_are_scenes(read(tmp_path / "train.parquet"))


@pytest.mark.parametrize(
    "item",
    [
        lambda pixels, classes: (pixels, classes),
        lambda pixels, classes: (Image.fromarray(pixels), torch.from_numpy(classes).long()[None]),
        lambda pixels, classes: {"image": pixels, "mask": Image.fromarray(classes), "id": 7},
    ],
)
def test_a_dataset(item):
    assert_are_scenes(read([item(*scene(number)) for number in range(6)]))


def test_a_dataset_with_random_transforms_is_refused():
    class Shifting(list):
        shifts = iter(range(10**6))

        def __getitem__(self, index):
            shift = next(self.shifts)
            return tuple(np.roll(values, shift, 1) for values in scene(index))

    with pytest.raises(UserError, match="another mask each time"):
        read(Shifting(range(6)))


FORMS = {
    "numbers": (lambda path, c: save(path, c), ["0", "1", "2"]),
    "grey as RGB": (lambda path, c: save(path, np.dstack([c * 100] * 3)), ["0", "100", "200"]),
    "16 bits": (lambda path, c: save(path, c.astype(np.uint16) * 1000), ["0", "1000", "2000"]),
    "palette": (lambda path, c: save(path, c, PALETTE), ["0", "1", "2"]),
    "colours": (lambda path, c: save(path, np.uint8(PALETTE)[c]), ["0", "#800000", "#c88000"]),
    "opaque colours": (
        lambda path, c: save(path, np.uint8([(*colour, 255) for colour in PALETTE])[c]),
        ["0", "#800000", "#c88000"],
    ),
    "a palette for each file": (
        lambda path, c: save(path, (c + int(path.stem)) % 3, np.roll(PALETTE, int(path.stem), 0)),
        ["0", "#800000", "#c88000"],
    ),
    "palettes and colours": (
        lambda path, c: save(path, c, PALETTE) if int(path.stem) % 2 else save(path, np.uint8(PALETTE)[c]),
        ["0", "#800000", "#c88000"],
    ),
    "palettes and numbers": (lambda path, c: save(path, c, PALETTE if int(path.stem) % 2 else None), ["0", "1", "2"]),
    "floats in TIFF": (lambda path, c: tifffile.imwrite(path, c.astype(np.float32)), ["0", "1", "2"]),
    "tiled TIFF": (lambda path, c: tifffile.imwrite(path, c.astype(np.int16), tile=(16, 16)), ["0", "1", "2"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_kinds_of_values(form, tmp_path):
    write, names = FORMS[form]
    for number in range(6):
        write(folders(tmp_path, 1, first=number) / f"masks/{number}.png", scene(number)[1])
    source = read(tmp_path)
    assert source.targets.names == names
    assert_are_scenes(source)


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (lambda c: c > 0, ["0", "255"]),
        (lambda c: np.uint8(c > 0) * 255, ["0", "255"]),
        (lambda c: np.uint8([(9, 9, 9, 0), (0, 0, 0, 255)])[np.uint8(c == 0)], ["0", "transparent"]),
    ],
)
def test_an_object_and_its_background(stored, names, tmp_path):
    source = read(folders(tmp_path, stored=stored))
    assert source.targets.names == names
    assert np.array_equal(whole(source.open_mask(2))[:, :, 0], scene(2)[1] > 0)


@pytest.mark.parametrize("threshold", [1, 128])
def test_a_threshold_goes_by_a_palettes_colours(threshold, tmp_path):
    for number in range(6):
        indices, palette = np.uint8(scene(number)[1] > 0) ^ number % 2, np.roll([[0] * 3, [255] * 3], number, 0)
        save(folders(tmp_path, 1, first=number) / f"masks/{number}.png", indices, palette)
    source = read(tmp_path, mask_threshold=threshold)
    assert all(np.array_equal(whole(source.open_mask(n))[:, :, 0], scene(n)[1] > 0) for n in range(6))


@pytest.mark.parametrize("ignored", [2, "#c88000"])
def test_a_threshold_leaves_out_an_index_or_its_colour(ignored, tmp_path):
    for number in range(6):
        save(folders(tmp_path, 1, first=number) / f"masks/{number}.png", scene(number)[1], PALETTE)
    source = read(tmp_path, mask_threshold=1, ignore_value=ignored)
    assert np.array_equal(whole(source.open_mask(0))[:, :, 0], np.uint8([0, 1, 255])[scene(0)[1]])


@pytest.mark.parametrize("other", [np.uint16([0, 65535]), np.uint8([(0, 0, 0, 0), (255, 255, 255, 255)])])
def test_one_class_that_was_saved_in_two_ways_is_asked_about(other, tmp_path):
    folders(tmp_path, 3, stored=lambda classes: np.uint8(classes > 0) * 255)
    folders(tmp_path, 3, stored=lambda classes: other[np.uint8(classes > 0)], first=3)
    with pytest.raises(UserError, match=r"may be the same class.*--mask_threshold 1"):
        read(tmp_path)
    assert read(tmp_path, mask_threshold=1).targets.names == ["0", "255"]


def test_a_band_for_each_class_is_not_taken_for_transparency(tmp_path):
    with pytest.raises(UserError, match="a band for each class"):
        read(folders(tmp_path, stored=lambda classes: np.eye(4, dtype=np.uint8)[classes]))


def test_an_ignored_value_has_no_label_even_if_a_model_has_that_class(tmp_path):
    masks = read(folders(tmp_path), ignore_value=2).targets.with_names(["0", "1", "2"])
    assert np.array_equal(whole(masks.open(0))[:, :, 0], np.uint8([0, 1, 255])[scene(0)[1]])
    with pytest.raises(UserError, match=r"No pixel .* has a label"):
        read(folders(tmp_path, stored=np.zeros_like), ignore_value=0)


def test_255_among_class_numbers_is_asked_about(tmp_path):
    folders(tmp_path, stored=lambda classes: np.uint8([0, 1, 255])[classes])
    with pytest.raises(UserError, match=r"--ignore_value=255.*--ignore_value nothing"):
        read(tmp_path)
    assert read(tmp_path, ignore_value="nothing").targets.names == ["0", "1", "255"]
    source = read(tmp_path, ignore_value=255)
    assert source.targets.names == ["0", "1"]
    assert np.array_equal(whole(source.open_mask(0))[:, :, 0] == 255, scene(0)[1] == 2)


@pytest.mark.parametrize("given", ["#c88000", "200,128,0", (200, 128, 0)])
@pytest.mark.parametrize("form", ["palette", "colours"])
def test_a_colour_can_be_ignored(form, given, tmp_path):
    for number in range(6):
        FORMS[form][0](folders(tmp_path, 1, first=number) / f"masks/{number}.png", scene(number)[1])
    assert read(tmp_path, ignore_value=given).targets.names == FORMS[form][1][:2]


@pytest.mark.parametrize("fault", ["jpeg", "blur", "was jpeg"])
def test_soft_masks_are_refused_and_cured(fault, tmp_path):
    def stored(classes):
        image = Image.fromarray(np.uint8(classes > 0) * 255)
        image.save(file := io.BytesIO(), "JPEG")
        return np.asarray(
            {"blur": image.filter(ImageFilter.GaussianBlur(0.6)), "jpeg": image}.get(fault) or Image.open(file)
        )

    folders(tmp_path, mask="masks/{}." + ("jpg" if fault == "jpeg" else "png"), stored=stored)
    with pytest.raises(UserError, match=r"different values.*JPEG.*--mask_threshold 128"):
        read(tmp_path)
    source = read(tmp_path, mask_threshold=128)
    assert source.targets.names == ["0", "255"]
    assert (whole(source.open_mask(1))[:, :, 0] == (scene(1)[1] > 0)).mean() > 0.99


@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_and_mask_are_each_made_upright(orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    for number in range(6):
        pixels, classes = scene(number)
        save(tmp_path / f"images/{number}.jpg", pixels, exif=exif, quality=100, subsampling=0)
        save(tmp_path / f"masks/{number}.png", classes, exif=exif)
    assert_are_scenes(read(tmp_path))


def test_a_mask_of_another_size_is_refused(tmp_path):
    folders(tmp_path)
    read(tmp_path)  # which fills the cache
    save(tmp_path / "masks/2.png", scene(2)[1][::2, ::2])
    with pytest.raises(UserError, match=r"2.png is 28 x 20 px, and its image is 56 x 40. Resize"):
        read(tmp_path)
    save(tmp_path / "masks/2.png", scene(2)[1].T)
    with pytest.raises(UserError, match="EXIF"):
        read(tmp_path)


def test_other_commands_name_the_target_that_takes_masks(tmp_path):
    data = folders(tmp_path / "data")
    with pytest.raises(UserError, match="--target mask"):
        maskwork.finetune(data_path=data)


def test_the_real_leaves(real_data):
    source = read(real_data / "leaves")
    assert len(source) == 40 and source.targets.names == ["0", "#00b000", "#ff0000"]
    stored = np.asarray(Image.open(source.targets.files.name(source.targets.rows[7])))
    assert source.targets.files.name(source.targets.rows[7]).endswith(source.name(7).split("/")[-1][:-4] + "_mask.png")
    assert np.array_equal(whole(source.open_mask(7))[:, :, 0] == 2, stored[:, :, 0] == 255)
