"""Small images and folders for the tests of sources."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from maskwork.datasets.decode.base import Box
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.reading.read_catalog import read_catalog
from maskwork.datasets.sources.splitting.division import divide


def open_splits(data, how=None, **options):
    return divide(data, how or Reading(), **options).splits()


def open_all(data, how=None):
    return read_catalog(data, how or Reading(), labelled=False).source()


def scene(height=48, width=64, seed=0):
    """A smooth RGB image with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def npy(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def dicom(values, padding=None, **tags):
    pydicom = pytest.importorskip("pydicom")
    file, buffer = pydicom.Dataset(), io.BytesIO()
    file.preamble, file.file_meta = bytes(128), pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    file.update({"Rows": values.shape[-2], "Columns": values.shape[-1], "SamplesPerPixel": 1, "BitsAllocated": 16})
    file.update({"BitsStored": 12, "HighBit": 11, "PixelRepresentation": int(values.dtype.kind == "i")})
    file.update({"NumberOfFrames": values[..., 0, 0].size, "PhotometricInterpretation": "MONOCHROME2", **tags})
    file.add_new("PixelData", "OW", values.tobytes())
    if padding is not None:
        file.add_new("PixelPaddingValue", "US", padding)
    if pydicom.__version__ < "3":
        file.is_little_endian, file.is_implicit_VR = True, False
    file.save_as(buffer)
    return buffer.getvalue()


def make_files(root, names, images=False):
    """Empty files, or with `images` a different picture in each."""
    for seed, name in enumerate(names):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(scene(seed=seed), "PNG" if name.endswith(".png") else "JPEG") if images else b"")
    return root


def whole(picture, exact=True):
    size = (picture.height, picture.width)
    return picture.crop(Box(0, 0, *size), size, exact)


def random_box(rng, height, width):
    rows, columns = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (height, width))
    return Box(rows[0], columns[0], rows[1] - rows[0], columns[1] - columns[0])


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a).astype(int) - np.asarray(b)).mean()


def listed(source, root):
    """Each sample's path below `root`, with its class."""
    names = [source.name(i)[len(str(root)) + 1 :] for i in range(len(source))]
    return [
        (name, source.targets.names[label] if label >= 0 else None)
        for name, label in zip(names, source.targets.numbers)
    ]
