"""File names: which kind of file each stands for, and how to keep millions of them."""

from __future__ import annotations

import functools
import itertools
import os
import re
import zlib
from dataclasses import dataclass
from typing import Iterable, Iterator, Sequence

import numpy as np

from maskwork.datasets.sources.mask_names import has_mask_word

OTHER, IMAGE, VIDEO, UNSUPPORTED_IMAGE, ARRAY, PARQUET, TAR, ZIP, LABEL_TABLE, LABEL_FILE, LIST, LITTER = range(12)
OWN_OUTPUT = 255  # which no name tells
HEAT_MAP = ".heat-map.jpg"  # how the name of one ends
ARCHIVES = (PARQUET, TAR, ZIP)
LIST_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list")
ANNOTATION_SUFFIXES = (".json", ".yaml", ".yml")
_LABEL_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv")  # Hugging Face's and Roboflow's
SLIDE_SUFFIXES, _JPEG_2000 = ("svs", "ndpi", "scn", "bif", "qptiff"), ("jp2", "j2k", "j2c", "jpx", "jpf")
_SUFFIXES = {
    IMAGE: " ".join(["avif bmp gif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp", *SLIDE_SUFFIXES, *_JPEG_2000]),
    VIDEO: "3gp avi flv m4v mkv mov mp4 mpeg mpg mts ogv webm wmv",
    UNSUPPORTED_IMAGE: "arw cr2 cr3 dng heic heif jxl nef",
    ARRAY: "dcm dicom ima npy",
    PARQUET: "parquet",
    TAR: "tar tgz",
    ZIP: "zip",
}
KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
NAME_ARRAYS = {"text": "uint8", "lengths": "int32", "keys": "uint32"}
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found", "system volume information"}
_LITTER |= {"thumbs.db", "desktop.ini"}


def kind_of(name: str) -> int:
    stem, dot, suffix = name.rpartition(".")
    if suffix in ("gz", "bz2", "xz") and stem.endswith(".tar"):
        return TAR
    return KIND_OF_SUFFIX.get(suffix.lower(), OTHER) if dot else OTHER


def kind_in_a_tree(name: str) -> int:
    """`kind_of` a file's own name, which also tells the files that hold labels."""
    if name in _LABEL_TABLES:
        return LABEL_TABLE
    return kind_of(name) or (LABEL_FILE if name.endswith(".cls") else LIST if name.endswith(".csv") else OTHER)


def predicted_mask_name(image: str) -> str:
    """An image that may be huge, or have geo tags, gets a TIFF."""
    stem, suffix = os.path.splitext(image)
    if (kind := suffix[1:].lower()) in ("tif", "tiff"):
        return image
    return f"{stem}.tif" if kind in (*SLIDE_SUFFIXES, *_JPEG_2000) else f"{stem}.png"


def kinds_of_paths(paths: Sequence[str]) -> np.ndarray:
    parts = (path.split("/") for path in paths)
    return np.array([LITTER if any(map(is_litter, own)) else kind_in_a_tree(own[-1]) for own in parts], np.uint8)


def is_litter(name: str) -> bool:
    """Hidden files, and what operating systems, archivers and network drives leave behind."""
    return name.startswith(".") or name.lower() in _LITTER


def are_pictures(kinds: np.ndarray) -> np.ndarray:
    """Arrays and DICOM files often lie beside pictures as masks or originals, so they count only if they are more."""
    images, arrays = kinds == IMAGE, kinds == ARRAY
    return images | arrays if arrays.sum() > images.sum() else images


def are_pictures_or_masks(kinds: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """Both kinds count if the names say that one holds the masks of the other."""
    images, arrays = kinds == IMAGE, kinds == ARRAY
    if images.any() and arrays.any():
        named = np.fromiter(map(has_mask_word, names), bool, len(kinds))
        if any(named[one].all() and not named[other].any() for one, other in ((images, arrays), (arrays, images))):
            return images | arrays
    return are_pictures(kinds)


def pictures_among(paths: Sequence[str]) -> list[str]:
    return list(itertools.compress(paths, are_pictures(kinds_of_paths(paths))))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts frame2 before frame10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", name))], name


@dataclass(frozen=True)
class Names:
    """Paths as spans of one byte array. Reading a list of strings would copy its pages into every forked worker."""

    text: np.ndarray  # uint8
    starts: np.ndarray  # int64
    lengths: np.ndarray  # int32
    keys: np.ndarray  # uint32: a hash of each name, for fingerprints and seeded splits

    @classmethod
    def of(cls, names: Iterable[str]) -> Names:
        encoded = [os.fsencode(name) for name in names]
        return cls.from_arrays(
            text=np.frombuffer(b"".join(encoded), np.uint8),
            lengths=np.fromiter(map(len, encoded), np.int32, len(encoded)),
            keys=np.fromiter(map(zlib.crc32, encoded), np.uint32, len(encoded)),
        )

    @classmethod
    def from_arrays(cls, text: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> Names:
        """Names that lie end to end in `text`."""
        if len(keys) != len(lengths) or lengths.sum(dtype=np.int64) != len(text) or (lengths < 0).any():
            raise ValueError("the names do not match their lengths")
        return cls(text, np.cumsum(lengths, dtype=np.int64) - lengths, lengths, keys)

    @classmethod
    def join(cls, runs: Sequence[Names]) -> Names:
        """Concatenate runs of names, each of which lies end to end."""
        texts = [run.text[run.starts[0] :][: run.lengths.sum()] if len(run) else run.text[:0] for run in runs]
        return cls.from_arrays(
            text=np.concatenate(texts),
            lengths=np.concatenate([run.lengths for run in runs]),
            keys=np.concatenate([run.keys for run in runs]),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The inverse of `from_arrays`. The names must lie in the order of their text."""
        text = self.text
        if len(text) != self.lengths.sum(dtype=np.int64):
            gaps = np.diff(np.stack([self.starts, self.starts + self.lengths], 1).ravel(), prepend=0, append=len(text))
            text = text[np.resize([False, True], len(gaps)).repeat(gaps)]
        return {"text": text, "lengths": self.lengths, "keys": self.keys}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> str:
        start = self.starts[index]
        return os.fsdecode(self.text[start : start + self.lengths[index]].tobytes())

    def __iter__(self) -> Iterator[str]:
        text, spans = self.text.tobytes(), zip(self.starts.tolist(), self.lengths.tolist())
        return (os.fsdecode(text[start : start + length]) for start, length in spans)

    def take(self, rows: np.ndarray | slice) -> Names:
        """Some of the names, sharing the text."""
        return Names(self.text, self.starts[rows], self.lengths[rows], self.keys[rows])

    def real_paths(self, root: str) -> Iterator[str]:
        """Through links to folders, but not those to files."""
        real = functools.lru_cache(maxsize=None)(os.path.realpath)
        return (f"{real(folder)}/{file}" for folder, file in (os.path.split(os.path.join(root, name)) for name in self))
