import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.memory import MemoryCached
from tests.datasets.sample_files import make_files, noise, open_all, random_box, whole

BOX = Box(5, 7, 30, 40)


@pytest.fixture
def source(tmp_path):
    make_files(tmp_path, ["a/1.jpg", "a/3.png", "b/4.jpg"], images=True)
    return open_all(make_files(tmp_path, ["a/2.jpg"]))


def test_cached_crops_equal_uncached_ones_and_need_no_files(source, tmp_path):
    expected = {i: source.open(i).crop(BOX, (24, 24)) for i in (0, 2, 3)}
    cached = pickle.loads(pickle.dumps(MemoryCached(source)))
    shutil.rmtree(tmp_path)
    assert all(np.array_equal(cached.open(i).crop(BOX, (24, 24)), crop) for i, crop in expected.items())
    assert (cached.fingerprint, cached.name(3)) == (source.fingerprint, source.name(3))
    with pytest.raises(BadFile, match=r"2\.jpg"):
        cached.open(1)


@pytest.mark.parametrize("orientation", [1, 6])
def test_crops_at_a_reduced_scale_equal_uncached_ones(orientation, tmp_path):
    exif, generator = Image.Exif(), np.random.default_rng(0)
    exif[274] = orientation
    noise(403, 517).save(tmp_path / "large.jpg", exif=exif)
    source = open_all(tmp_path)
    plain, held = source.open(0), MemoryCached(source).open(0)
    for side in [8, 16, 32, 64] * 10:
        box = random_box(generator, plain.height, plain.width)
        assert np.array_equal(held.crop(box, (side, side)), plain.crop(box, (side, side)))


def test_an_exact_crop_is_exact_whatever_is_cached(source):
    assert np.array_equal(whole(MemoryCached(source).open(0), exact=True), whole(source.open(0), exact=True))


def test_what_does_not_fit_is_read_from_its_file(source, tmp_path, caplog):
    cached = MemoryCached(source, max_bytes=25_000)
    assert "cache is full" in caplog.text
    assert np.array_equal(whole(cached.open(3)), whole(source.open(3)))
    shutil.rmtree(tmp_path)
    assert cached.open(2).width == 64
    with pytest.raises(BadFile):
        cached.open(3)
