"""Slides in the layouts of several scanners."""

import io
import re
import struct

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tests.tasks.masks.shapes import scene

TISSUE = np.s_[130:250, 200:330]
TILES = {"tile": (64, 64), "photometric": "rgb", "metadata": None}
APERIO = "Aperio Image Library v12\n"


def slide(glass=238, seed=0):
    """512 x 640 pixels of noisy glass with one piece of tissue, and the class of each."""
    pixels = (glass + np.random.default_rng(seed).normal(0, 2, (512, 640, 3))).clip(0, 255).astype(np.uint8)
    classes = np.zeros((512, 640), np.uint8)
    pixels[TISSUE], classes[TISSUE] = scene(seed, 120, 130)
    return pixels, classes


def levels_of(pixels, steps=(1, 4, 8)):
    return [np.asarray(Image.fromarray(pixels).reduce(step)) for step in steps]


def _beside(levels):
    """A label or macro image. It has the slide's proportions, and could pass for a level."""
    return np.full_like(levels[0][::2, ::2], 7)


def aperio(path, levels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        for number, level in enumerate(levels):
            file.write(level, description=f"{APERIO}{level.shape}|AppMag = 20", **TILES, **options)
            if not number:
                file.write(_beside(levels), description=f"{APERIO}thumbnail", metadata=None)
        for name, kind in (("label", 1), ("macro", 9)):
            file.write(_beside(levels), description=f"{APERIO}{name} 320x256", subfiletype=kind, metadata=None)
    return path


def aperio_ycbcr(path, levels):
    """Compression 33003: JPEG 2000 of YCbCr, in a file whose tags say RGB."""
    levels = [np.asarray(Image.fromarray(level).convert("YCbCr")) for level in levels]
    with tifffile.TiffWriter(path) as file:
        for level in levels:
            padded = np.pad(level, [(0, -side % 64) for side in level.shape[:2]] + [(0, 0)])
            tiles = (
                padded[y : y + 64, x : x + 64] for y in range(0, len(padded), 64) for x in range(0, padded.shape[1], 64)
            )
            coded = (imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False) for tile in tiles)
            file.write(coded, shape=level.shape, dtype="u1", compression=33003, description=APERIO, **TILES)


def ome(path, levels):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(_beside(levels), metadata={"Name": "label image"})
        file.write(levels[0], subifds=len(levels) - 1, tile=(64, 64), metadata={"Name": "20x"})
        for level in levels[1:]:
            file.write(level, subfiletype=1, tile=(64, 64))


def ome_channels(path, levels):
    with tifffile.TiffWriter(path, ome=True) as file:
        for number, level in enumerate(levels):
            more = {"subfiletype": 1} if number else {"subifds": len(levels) - 1, "metadata": {"axes": "CYX"}}
            file.write(level.transpose(2, 0, 1), tile=(64, 64), photometric="minisblack", **more)


def leica(path, levels):
    def image(size, pages):
        listed = "".join(
            f'<dimension r="{r}" ifd="{n}" sizeX="{w}" sizeY="{h}"/>' for r, (n, (h, w, _)) in enumerate(pages)
        )
        return f'<image><pixels>{listed}</pixels><view sizeX="{size}" sizeY="{size}"/></image>'

    images = image(900, [(0, (600, 700, 3))]) + image(20, enumerate((level.shape for level in levels), 1))
    text = f'<scn xmlns="urn:scn"><collection sizeX="900" sizeY="900">{images}</collection></scn>'
    with tifffile.TiffWriter(path) as file:
        file.write(np.full((600, 700, 3), 7, np.uint8), description=text, **TILES)
        for level in levels:
            file.write(level, **TILES)


def ventana(path, levels):
    with tifffile.TiffWriter(path) as file:
        file.write(_beside(levels), description="Label_Image", extratags=[(700, "B", 8, b"<iScan/>")], **TILES)
        for number, level in enumerate(levels):
            file.write(level, description=f"level={number} mag=20 quality=90", **TILES)


def hamamatsu(path, levels):
    """A level is one JPEG, and a tag lists where its restart intervals begin."""
    with tifffile.TiffWriter(path) as file:
        for level, magnification in (*((one, 20.0) for one in levels), (_beside(levels), -1.0)):
            Image.fromarray(level).save(
                coded := io.BytesIO(), "JPEG", quality=98, subsampling=0, restart_marker_blocks=10
            )
            data = coded.getvalue()
            scan = data.index(b"\xff\xda") + 2
            starts = [scan + struct.unpack_from(">H", data, scan)[0]]
            starts += [marker.end() for marker in re.compile(rb"\xff[\xd0-\xd7]").finditer(data, starts[0])]
            tags = [(271, "s", 0, "Hamamatsu"), (65420, "I", 1, 1), (65421, "f", 1, magnification)]
            tags += [(65426, "I", len(starts), starts)] * (level.shape[1] > 100)
            options = {"compression": "jpeg", "subsampling": (1, 1), "rowsperstrip": len(level), "metadata": None}
            file.write(iter([data]), shape=level.shape, dtype="u1", photometric="ycbcr", extratags=tags, **options)


def overviews(path, levels, tags=()):
    """As a cloud-optimised GeoTIFF, in which a mask follows each level."""
    with tifffile.TiffWriter(path) as file:
        for number, level in enumerate(levels):
            file.write(level, subfiletype=int(number > 0), extratags=() if number else tags, **TILES)
            file.write(
                level[:, :, 0] > 0, subfiletype=4 + (number > 0), photometric="mask", tile=(64, 64), metadata=None
            )
    return path
