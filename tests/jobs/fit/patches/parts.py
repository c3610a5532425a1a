"""Grey parts, some of which have a small coloured spot."""

import numpy as np
from PIL import Image

SPOTS = {"red": (230, 30, 30), "blue": (30, 30, 230)}


def part(path, seed, spot=None, size=(48, 48), side=6, spread=12):
    """Gives the spot's row and column."""
    generator = np.random.default_rng(seed)
    coarse = generator.normal(128, spread, (6, 6, 3)).clip(0, 255).astype(np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize(size[::-1], Image.BICUBIC))
    top, left = (int(generator.integers(length - side)) for length in size)
    if spot:
        pixels[top : top + side, left : left + side] = SPOTS[spot]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return top + side // 2, left + side // 2


def inspected(root, good=24, test=8, **options):
    """As MVTec lays them out. Gives the place of each spot."""
    for number in range(good):
        part(root / f"train/good/{number}.png", number, **options)
    for number in range(test):
        part(root / f"test/good/g{number}.png", 1000 + number, **options)
    return {f"s{n}": part(root / f"test/spot/s{n}.png", 2000 + n, "red", **options) for n in range(test)}


def hottest(heat_map, size):
    """The row and column, in an image of that size, of the middle of what is drawn reddest."""
    pixels = np.asarray(Image.open(heat_map), float)
    redness = pixels[..., 0] - pixels[..., 1:].mean(2)
    return np.argwhere(redness > 0.8 * redness.max()).mean(0) * size[0] / len(pixels)
