import pickle
import shutil

import numpy as np
import pytest

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.sources.discover import open_all
from maskwork.datasets.sources.memory import MemoryCached
from tests.datasets.sample_files import make_files, whole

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


def test_an_exact_crop_is_exact_whatever_is_cached(source):
    assert np.array_equal(whole(MemoryCached(source).open(0), exact=True), whole(source.open(0), exact=True))


def test_what_does_not_fit_is_read_from_its_file(source, tmp_path, caplog):
    cached = MemoryCached(source, max_bytes=2 * 48 * 64 * 3)
    assert "cache is full" in caplog.text
    assert np.array_equal(whole(cached.open(3)), whole(source.open(3)))
    shutil.rmtree(tmp_path)
    assert cached.open(2).width == 64
    with pytest.raises(BadFile):
        cached.open(3)
