"""A look at every mask before training: its size and its values. That takes a while, so it is cached."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import time
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from maskwork.datasets.decode.base import Box
from maskwork.datasets.feature_store import key_of
from maskwork.datasets.targets.masks.codes import NOT_A_NUMBER, Coding, colour_codes, name_of
from maskwork.datasets.targets.masks.layers import Layers
from maskwork.errors import UserError
from maskwork.files import cache_folder, write_text
from maskwork.geometry import IGNORED

if TYPE_CHECKING:
    from maskwork.datasets.sources.reading.masks.files import MaskFiles

log = logging.getLogger(__name__)

MAX_CLASSES = IGNORED
_VERSION = "3"
_PIXELS_AT_ONCE = 2**22
_THIN, _THIN_VALUES, _MOST_THIN = 0.1, 6, 0.4  # see _has_soft_edges
_PHOTOGRAPH_VALUES = 64
_SECONDS_BETWEEN_LINES = 10


class Scan(NamedTuple):
    codes: list[int]
    counts: list[int]
    colours: list[int] | None  # of those codes, if they are a palette's indices
    checksum: int
    is_one_file: bool  # as in Layers
    no_data: float | None  # by the mask's own tag


def scan_masks(
    files: MaskFiles, rows: list[int], coding: Coding, cache_dir: str | Path | None, as_written: bool
) -> dict[int, Scan]:
    """By row. Raises UserError for the first mask that cannot be used."""
    cache = cache_folder(cache_dir) / f"masks-{key_of(files.images.origin, files.masks.origin)}.json"
    known: dict[str, list] = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    scans, kept, said = {}, {}, time.monotonic()
    for done, row in enumerate(rows):
        key = (identity := files.identity(row)) and key_of(_VERSION, identity, repr((coding, as_written)))
        scans[row] = Scan(*known[key]) if key and key in known else _scan(files, row, coding, as_written)
        if key:
            kept[key] = scans[row]
        if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            log.info("Checking the masks: %s of %s.", f"{done:,}", f"{len(rows):,}")
            said = time.monotonic()
    if kept.keys() != known.keys():
        with contextlib.suppress(OSError):  # it then only costs another scan
            write_text(cache, json.dumps(kept))
    return scans


def _scan(files: MaskFiles, row: int, coding: Coding, as_written: bool) -> Scan:
    mask, name = Layers.of(files, row, coding, as_written), files.name(row)
    counts: collections.Counter[int] = collections.Counter()
    inner: collections.Counter[int] = collections.Counter()
    checksum, step = 0, max(2, _PIXELS_AT_ONCE // mask.width)
    for top in range(0, mask.height, step):
        size = min(step, mask.height - top), mask.width
        codes = mask.codes(Box(top, 0, *size), size)
        checksum = zlib.crc32(np.ascontiguousarray(codes).data, checksum)
        counts.update(_counted(codes.ravel()))
        if len(counts) >= _THIN_VALUES and not files.drawings:  # what was drawn may be as thin as it likes
            corner = codes[:-1, :-1]
            is_inner = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
            inner.update(_counted(corner[is_inner]))
        else:
            inner = counts.copy()
        if len(counts) > MAX_CLASSES + 1:
            break
    if coding.threshold is None and _is_photograph(counts, inner):
        raise UserError(
            f"The mask {name} looks like a photograph: its values change from pixel to pixel. Name the right masks "
            "with --mask_root or --mask_column. If it is a map of probabilities, give --mask_threshold."
        )
    is_blurred = mask.is_lossy and coding.threshold is None and len(counts) > 2
    if is_blurred or len(counts) > MAX_CLASSES + 1 or _has_soft_edges(counts, inner):
        raise _too_many(name, counts, mask.is_lossy)
    found = sorted(counts.keys() - {NOT_A_NUMBER})
    is_indexed = mask.palette is not None and coding.threshold is None
    colours = colour_codes(mask.palette).take(found, mode="clip").tolist() if is_indexed else None  # type: ignore[arg-type]
    return Scan(found, [counts[code] for code in found], colours, checksum, mask.is_one_file, mask.no_data)


def _counted(codes: np.ndarray) -> dict[int, int]:
    """Through the runs of one value, which in a mask are far fewer than the pixels."""
    starts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))[: len(codes)]
    values, which = np.unique(codes[starts], return_inverse=True)
    return dict(zip(values.tolist(), np.bincount(which, np.diff(starts, append=len(codes))).astype(int).tolist()))


def _thin(counts: collections.Counter[int], inner: collections.Counter[int]) -> list[int]:
    """The pixels of each value that has no areas."""
    return [count for code, count in counts.items() if inner[code] < _THIN * count]


def _is_photograph(counts: collections.Counter[int], inner: collections.Counter[int]) -> bool:
    thin = _thin(counts, inner)
    return len(thin) >= _PHOTOGRAPH_VALUES and sum(thin) >= _MOST_THIN * sum(counts.values())


def _has_soft_edges(counts: collections.Counter[int], inner: collections.Counter[int]) -> bool:
    """Whether most values occur only in thin lines, between large areas of others."""
    thin = _thin(counts, inner)
    return len(thin) >= max(_THIN_VALUES, len(counts) / 2) and sum(thin) < _MOST_THIN * sum(counts.values())


def _too_many(name: str, counts: collections.Counter[int], is_lossy: bool) -> UserError:
    commonest = " and ".join(name_of(code) for code, _ in counts.most_common(2))
    count = f"more than {MAX_CLASSES}" if len(counts) > MAX_CLASSES else len(counts)
    cause = "It is a JPEG file, which blurs them" if is_lossy else "It may have soft edges, or have been a JPEG file"
    return UserError(
        f"The mask {name} has {count} different values, mostly {commonest}. {cause}. For an object and its "
        "background, give --mask_threshold 128, or 1 if each object has its own number. Otherwise save the masks as "
        "PNG with one value for each class, and resize them only by nearest neighbour."
    )
