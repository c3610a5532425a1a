"""Images and masks with geo tags, and pixels without data."""

import shutil

import numpy as np
import pytest

from maskwork.datasets.decode.base import Box
from maskwork.datasets.decode.mask_images import nearest
from maskwork.errors import UserError
from tests.tasks.masks.shapes import geotiff, read, save, scene, whole

PIXELS, CLASSES = scene(0)


def labels_in(data, **settings):
    return whole(read(data, **settings).open_mask(0))[:, :, 0]


def holed(values, stand_in):
    """The first columns have no data. The last has that value in one band only."""
    values = values.copy()
    values[:, :10] = stand_in
    values[:, -1, 0] = np.ravel(stand_in)[0]
    return values


IMAGES = {
    "0": (holed(PIXELS, 0), {"no_data": 0}),
    "255 in tiles": (holed(PIXELS, 255), {"no_data": 255, "tile": (16, 16)}),
    "16 bits": (holed(PIXELS.astype(np.uint16), 65535), {"no_data": 65535}),
    "NaN": (holed(PIXELS.astype(np.float32), np.nan), {}),
    "-9999 without a tag": (holed(PIXELS.astype(np.int16), -9999), {}),
    "transparent": (holed(np.dstack([PIXELS, np.full_like(CLASSES, 255)]), 0), {}),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_pixels_without_data_have_no_label(kind, tmp_path):
    geotiff(tmp_path / "data/images/0.tif", IMAGES[kind][0], photometric="rgb", **IMAGES[kind][1])
    save(tmp_path / "data/masks/0.png", CLASSES)
    for data in (tmp_path / "data", shutil.make_archive(tmp_path / "all", "zip", tmp_path / "data")):
        assert np.array_equal(labels_in(data), np.where(np.arange(56) < 10, 255, CLASSES))
        assert read(data).targets.pixels.sum() == 40 * 46


def test_a_masks_own_tag_counts_where_it_leaves_two_classes(tmp_path):
    def write(values, no_data):
        geotiff(tmp_path / "masks/0.tif", np.uint8(values)[CLASSES], no_data=no_data)
        return tmp_path

    geotiff(tmp_path / "images/0.tif", PIXELS)
    masks = read(write([0, 1, 9], 9)).targets
    assert masks.names == ["0", "1"] and "Pixels of 9 have no label" in masks.describe()
    assert read(write([0, 1, 1], 0)).targets.names == ["0", "1"]
    with pytest.raises(UserError, match=r"marks 0 as no data.*--ignore_value=0.*--ignore_value nothing"):
        read(write([0, 1, 2], 0))
    assert [len(read(tmp_path, ignore_value=given).targets.names) for given in (0, "nothing")] == [2, 3]


@pytest.mark.parametrize(
    ("mask", "place", "covered"),
    [
        (np.pad(CLASSES[5:, 8:], ((0, 5), (0, 8))), {"east": 8, "south": 5}, np.s_[5:, 8:]),
        (np.pad(CLASSES, 7), {"east": -7, "south": -7, "tile": (16, 16)}, np.s_[:]),
        (CLASSES.repeat(2, 0).repeat(2, 1), {"step": 0.5}, np.s_[:]),
        (CLASSES, {"east": 0.5, "south": -0.5}, np.s_[:]),
    ],
)
def test_a_mask_is_laid_on_its_image_by_their_tags(mask, place, covered, tmp_path):
    geotiff(tmp_path / "images/0.tif", PIXELS)
    geotiff(tmp_path / "masks/0.tif", mask, **place)
    wanted = np.full_like(CLASSES, 255)
    wanted[covered] = CLASSES[covered]
    assert np.array_equal(labels_in(tmp_path), wanted)
    for box in (Box(2, 3, 30, 31), Box(0, 0, 3, 3)):
        assert np.array_equal(read(tmp_path).open_mask(0).crop(box, (9, 40))[:, :, 0], nearest(box.of(wanted), (9, 40)))


@pytest.mark.parametrize(("place", "cause"), [({"east": 900}, "lies outside"), ({"system": 32634}, "EPSG:32634")])
def test_a_mask_that_cannot_be_aligned_stops(place, cause, tmp_path):
    geotiff(tmp_path / "images/0.tif", PIXELS)
    path = geotiff(tmp_path / "masks/0.tif", CLASSES, **place)
    with pytest.raises(UserError, match=rf"masks/0.tif .*{cause}.* without geo tags"):
        read(tmp_path)
    save(path, CLASSES)
    assert np.array_equal(labels_in(tmp_path), CLASSES)
