"""A place on the map that is not in geo tags: world files, `.prj` files, GDAL's `.aux.xml`, and GML.

A place is a matrix `[3, 3]` that takes a column, a row and 1, measured from the image's corner, to the map.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np

from maskwork.errors import UserError
from maskwork.files import atomic_path, read_text

_TO_CENTRE = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # a world file and GML count from a pixel's centre
_MOST_BYTES = 2**26
_GML_GRID = re.compile(rb"RectifiedGrid\b.*?EPSG\D+(?:[\d.]+[:/])?(\d{4,5})\b.*?RectifiedGrid>", re.DOTALL)
_GML_PAIRS = re.compile(rb"<(?:\w+:)?(?:pos|coordinates|offsetVector)\b[^>]*>\s*([^\s,<]+)[\s,]+([^\s,<]+)")


def read_beside(image: str, own: np.ndarray | None) -> tuple[np.ndarray | None, str]:
    """Its place, and any text of its coordinate system. As in GDAL, `.aux.xml` goes before the image's `own` place,
    and that before a world file.
    """
    (stem, suffix), to_map, system = os.path.splitext(image), own, ""
    if path := _first_of(image, ".aux.xml"):
        try:
            stated = ElementTree.fromstring(read_text(path, _MOST_BYTES))
        except ElementTree.ParseError as error:
            raise UserError(f"{path} is damaged ({error}). Correct it, or remove it.") from None
        system = stated.findtext("SRS", "").strip()
        if numbers := stated.findtext("GeoTransform"):
            to_map = _matrix(numbers.split(","), [1, 2, 0, 4, 5, 3], path)
    if to_map is None and (path := _first_of(stem, _world_suffix(suffix), f"{suffix}w", ".wld")):
        numbers = read_text(path, _MOST_BYTES).replace(",", ".")
        to_map = _matrix(numbers.split()[:6], [0, 2, 4, 1, 3, 5], path) @ np.linalg.inv(_TO_CENTRE)
    if to_map is not own and not system and (path := _first_of(stem, ".prj")):
        system = read_text(path, _MOST_BYTES).strip()
    return to_map, system


def _world_suffix(suffix: str) -> str:
    return f"{suffix[:2]}{suffix[-1:]}w"


def _first_of(stem: str, *suffixes: str) -> Path | None:
    paths = (stem + own for suffix in suffixes for own in (suffix.lower(), suffix.upper()))
    return next((Path(path) for path in paths if os.path.isfile(path)), None)


def _matrix(numbers: list[str], order: list[int], path: Path) -> np.ndarray:
    try:
        matrix = np.append(np.array(numbers, float)[order], (0, 0, 1)).reshape(3, 3)
    except (ValueError, IndexError):
        matrix = np.zeros((3, 3))
    if not (np.isfinite(matrix).all() and np.linalg.det(matrix)):
        raise UserError(f"{path} does not hold the six numbers of a place on the map. Correct it, or remove it.")
    return matrix


def grid_in_gml(text: bytes) -> tuple[np.ndarray, int] | None:
    """The place and the EPSG code. In some systems, north comes first."""
    if not (grid := _GML_GRID.search(text)) or len(pairs := _GML_PAIRS.findall(grid[0])) != 3:
        return None
    rows = np.array(pairs, float)[[1, 2, 0]].T
    rows = rows[::-1] if abs(rows[1, 0]) > abs(rows[0, 0]) else rows
    return np.vstack([rows, (0, 0, 1)]) @ np.linalg.inv(_TO_CENTRE), int(grid[1])


def write_beside(mask: Path, to_map: np.ndarray | None, system: str) -> None:
    """GDAL finds a coordinate system in `.aux.xml`, and other programs in `.prj`."""
    texts = {}
    if to_map is not None:
        numbers = (to_map @ _TO_CENTRE)[:2].T.ravel().tolist()
        texts[mask.with_suffix(_world_suffix(mask.suffix.lower()))] = "".join(f"{number!r}\n" for number in numbers)
    if system:
        texts[Path(f"{mask}.aux.xml")] = f"<PAMDataset>\n  <SRS>{escape(system)}</SRS>\n</PAMDataset>\n"
    if to_map is not None and "[" in system and not os.path.lexists(mask.with_suffix(".prj")):
        texts[mask.with_suffix(".prj")] = system
    for path, text in texts.items():
        if os.path.lexists(path) and path.read_bytes() != text.encode():
            raise UserError(f"{path} exists already, and would be overwritten. Give another folder as --output.")
        with atomic_path(path) as partial:
            partial.write_bytes(text.encode())
