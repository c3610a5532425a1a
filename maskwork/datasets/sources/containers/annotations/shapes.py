"""What is drawn on one image, whatever the format, and the limits on it."""

from __future__ import annotations

import contextlib
import unicodedata
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from maskwork.datasets.decode.pillow import MAX_PIXELS
from maskwork.errors import UserError
from maskwork.geometry import Size

BACKGROUND, NO_LABEL = "background", "__ignore__"  # labels that are no objects
BOX = "box"  # the kind of a shape that only says where an object lies
MAX_POINTS = 100_000  # of a shape
_LONGEST, _LONGEST_IN_ALL = 4_000_000, 64_000_000  # the outline of a shape, and those of an image, in pixels


class Shape(NamedTuple):
    label: str
    kind: str
    parts: tuple[bytes, ...]  # which only its format reads
    outline: float  # in pixels. The work of painting it follows this


class Drawing(NamedTuple):
    paint: Callable[[Sequence[Shape], Sequence[int], Size], np.ndarray]  # uint8, from a value for each shape
    shapes: list[Shape]
    size: Size | None = None  # of the image, if the annotations state it


class Entry(NamedTuple):
    """What an annotation file says of one image."""

    file: str
    where: str  # for messages
    image: str  # an absolute path or, unless it `is_found`, what the file says
    is_found: bool
    drawing: Drawing | None  # None if the image is only listed
    split: int | None = None
    numbers: dict[str, int] = {}  # noqa: RUF012 - never changed. The format's own number for each label


def label_of(name: object) -> str:
    if not isinstance(name, (str, int)) or not (label := unicodedata.normalize("NFC", str(name)).strip()):
        raise ValueError("its class has no name")
    return BACKGROUND if label.strip("_").lower() == BACKGROUND else label


@contextlib.contextmanager
def reading(where: str) -> Iterator[None]:
    """Whatever is wrong with an entry is reported with its place."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{where}: it has no {error}. Correct or remove it.") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UserError(f"{where}: {str(error).rstrip('.')}. Correct or remove it.") from None


def of_points(label: str, kind: str, parts: Iterable[Any], scale: int = 1) -> Shape:
    """Each part has x and y for one point after another. A unit of theirs is about `scale` pixels."""
    arrays = [np.array(part, np.float64).ravel() for part in parts]
    if any(len(one) % 2 for one in arrays):
        raise ValueError("it has an odd number of coordinates")
    if (count := sum(map(len, arrays)) // 2) > MAX_POINTS:
        raise ValueError(f"it has {count:,} points, and the limit is {MAX_POINTS:,}")
    if not all(np.abs(one).max() <= _LONGEST for one in arrays):
        raise ValueError(f"a coordinate is no number, or is beyond the limit of {_LONGEST:,}")
    outline = scale * sum(float(np.abs(one[2:] - one[:-2]).sum()) for one in arrays)
    if outline > _LONGEST:
        raise ValueError(f"its outline is longer than the limit of {_LONGEST:,} pixels")
    return Shape(label, kind, tuple(one.tobytes() for one in arrays), outline)


def points_in(part: bytes) -> np.ndarray:
    return np.frombuffer(part).reshape(-1, 2)


def corners(left: float, top: float, width: float, height: float) -> list[float]:
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def of_runs(label: str, edges: np.ndarray) -> Shape:
    """`edges` has the start and the end of each run, as places in the columns laid end to end."""
    area = float((edges[1::2] - edges[::2]).sum())
    return Shape(label, "runs", (edges.astype(np.int64).tobytes(),), len(edges) + area**0.5)


def paint_runs(objects: Sequence[np.ndarray], values: Sequence[int], size: Size) -> np.ndarray:
    """From each object's edges. The smaller of two lies on top, as a window does on its wall."""
    columns = np.zeros(size[0] * size[1], np.uint8)
    areas = [int((edges[1::2] - edges[::2]).sum()) for edges in objects]
    for at in sorted(range(len(objects)), key=lambda at: -areas[at]):
        for start, end in objects[at].reshape(-1, 2).tolist():
            columns[start:end] = values[at]
    return np.ascontiguousarray(columns.reshape(size[::-1]).T)


def stated_size(height: Any, width: Any) -> Size | None:
    return checked_size((int(height), int(width))) if height and width else None


def checked_size(size: Size) -> Size:
    if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        limit = f"{MAX_PIXELS // 10**6} million pixels"
        raise ValueError(f"its image is {size[1]:,} x {size[0]:,} px, and the limit for annotations is {limit}")
    return size


def check_outlines(drawing: Drawing) -> None:
    if sum(shape.outline for shape in drawing.shapes) > _LONGEST_IN_ALL:
        raise ValueError(f"the outlines of its objects are longer than the limit of {_LONGEST_IN_ALL:,} pixels")
