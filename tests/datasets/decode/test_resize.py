import numpy as np
import pytest
from PIL import Image

from maskwork.datasets.decode.resize import resize
from tests.datasets.sample_files import noise

pytestmark = pytest.mark.usefixtures("either_way")


@pytest.mark.parametrize("size", [(16, 16), (90, 70), (40, 9), (1, 1)])
def test_resize_matches_pillow(size):
    image = noise(40, 50)
    resized = resize(np.asarray(image), size)  # read-only input
    assert resized.dtype == np.uint8 and resized.flags.c_contiguous and resized.flags.writeable
    assert np.abs(resized.astype(int) - np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))).max() <= 2


def test_leading_axes_and_strided_views_are_resized_frame_by_frame():
    frames = np.asarray(noise(120, 30)).reshape(2, 3, 20, 30, 3)[:, :, ::-1, 4:]
    resized = resize(frames, (8, 12))
    assert resized.shape == (2, 3, 8, 12, 3)
    assert np.array_equal(resized[1, 2], resize(frames[1, 2].copy(), (8, 12)))


def test_the_same_size_gives_a_copy():
    pixels = np.array(noise(5, 6))
    resized = resize(pixels, (5, 6))
    assert np.array_equal(resized, pixels) and not np.shares_memory(resized, pixels)
