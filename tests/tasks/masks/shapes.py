"""Images of coloured boxes, with their masks."""

import numpy as np
import tifffile
from PIL import Image

import maskwork
from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.splitting.division import divide_labelled
from maskwork.jobs.prepare.settings import reading_of
from tests import runs

TINTS = np.array([(40, 40, 60), (220, 60, 40), (50, 200, 90)])


def scene(seed, height=40, width=56):
    """RGB pixels, and the class of each."""
    generator, classes = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for number in (1, 2) * max(1, height * width // 4000):
        top, left = generator.integers(height - 14), generator.integers(width - 14)
        classes[top : top + generator.integers(10, 20), left : left + generator.integers(10, 20)] = number
    return (TINTS[classes] + generator.normal(0, 8, (height, width, 3))).clip(0, 255).astype(np.uint8), classes


def save(path, values, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(values)
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    image.save(path, **options)
    return path


def geotiff(path, values, east=0, south=0, step=1, system=32633, no_data=None, **options):
    """A pixel has `step` metres."""
    tags = [(33550, "d", 3, (step, step, 0)), (33922, "d", 6, (0, 0, 0, 5e5 + east, 4e6 - south, 0))]
    tags += [(34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, system))]
    tags += [] if no_data is None else [(42113, "s", 0, str(no_data))]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, extratags=tags, metadata=None, **options)
    return path


def folders(root, count=6, image="images/{}.png", mask="masks/{}.png", stored=lambda classes: classes, first=0, **size):
    for number in range(first, first + count):
        pixels, classes = scene(number, **size)
        save(root / image.format(number), pixels)
        save(root / mask.format(number), stored(classes))
    return root


def with_splits(root, **options):
    folders(root, 9, "images/train/{}.png", "masks/train/{}_mask.png", **options)
    return folders(root, 4, "images/test/{}.png", "masks/test/{}_mask.png", first=9, **options)


def read(data, **settings):
    """The training split, as a run would open it."""
    how = reading_of(LayoutSettings(target="mask", **settings), False)
    catalog = read_catalog(data, how)
    return divide_labelled(catalog, how, np.zeros(0, int), None).splits().train


def whole(picture):
    return picture.crop(Box(0, 0, picture.height, picture.width), (picture.height, picture.width), True)


def assert_are_scenes(source, count=6):
    """Each mask has the classes of its own image."""
    assert len(source) == count
    for index in range(count):
        pixels, classes = whole(source.open(index)), whole(source.open_mask(index))[:, :, 0]
        assert np.abs(pixels - TINTS[classes]).mean() < 12, source.name(index)


def fit(data, output, **settings):
    return maskwork.fit(runs.TEACHER, data, target="mask", output=output, num_workers=0, **settings)
