"""Slides and other pyramids: which page of a TIFF is the image, and which pages are smaller copies of it."""

from __future__ import annotations

import re
from typing import Any, Iterator
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from maskwork.datasets.decode.jpeg.jpeg2000 import decode_aperio_tile
from maskwork.datasets.decode.tiff.limits import check_planes
from maskwork.datasets.sources.names import SLIDE_SUFFIXES

_BESIDE = "(?:label|macro|overview|thumbnail|probability)"  # the images that a scanner stores beside the slide
_DESCRIBED = re.compile(rf"(?:Aperio [^\n|]*\s)?{_BESIDE}", re.IGNORECASE)
_NAMED_IN_OME = re.compile(rf"""Image\s[^<>]*Name=["']{_BESIDE}""", re.IGNORECASE)
_NDPI_MAGNIFICATION = 65421  # negative for the macro image and the map
_MASK_OR_MACRO = 0b1100  # bits of a page's NewSubfileType


def is_from_a_scanner(file: Any) -> bool:
    page = file.pages.first
    marks = page.is_svs, page.is_ndpi, page.is_scn, page.is_bif, page.is_philips, page.is_qpi
    return any(marks) or file.filename.rpartition(".")[2].lower() in SLIDE_SUFFIXES


def main_page(file: Any) -> Any:
    """The first, unless that is a label or the like. Then it is the largest tiled page that is none."""
    page = file.pages.first
    if file.pages.is_multipage:
        listed = set(_listed_as_beside(file))
        if 0 in listed or ((page.is_reduced or _is_beside(page)) and (not page.is_tiled or is_from_a_scanner(file))):
            page = max(_scanned(file, listed), key=lambda one: one.size, default=page)
    return prepared(page)


def has_other_scans(file: Any, is_stack: bool) -> bool:
    """Beside the main image and its levels."""
    page = main_page(file)
    own = {one.offset for one in (series_of(file, page) if is_stack else [page])}
    own |= {one.offset for _, level in smaller_levels(file, page, is_stack) for one in level}
    others = _scanned(file, set(_listed_as_beside(file)))
    return not file.pages.first.is_philips and any(one.offset not in own for one in others)


def _scanned(file: Any, listed: set[int]) -> Iterator[Any]:
    return (one for one in _pages(file.pages) if one.is_tiled and not (one.index in listed or _is_beside(one)))


def _pages(pages: Any) -> Iterator[Any]:
    return map(pages.get, range(len(pages)))


def _is_beside(page: Any) -> bool:
    is_marked = page.subfiletype & _MASK_OR_MACRO or (page.is_ndpi and page.tags.valueof(_NDPI_MAGNIFICATION, 1) < 0)
    return bool(is_marked or _DESCRIBED.match(page.description))


def _listed_as_beside(file: Any) -> Iterator[int]:
    """The pages that the file's XML gives away. Leica's macro image is the one that shows the whole glass."""
    first = file.pages.first
    for whole in ElementTree.fromstring(first.description).iterfind("{*}collection") if first.is_scn else ():
        for image in whole.iterfind("{*}image"):
            if all(view.get(n) == whole.get(n) for view in image.iterfind("{*}view") for n in ("sizeX", "sizeY")):
                yield from (int(level.attrib["ifd"]) for level in image.iterfind("{*}pixels/{*}dimension"))
    if first.is_ome and _NAMED_IN_OME.search(first.description):
        check_planes(first)
        yield from (page.index for one in file.series if _DESCRIBED.match(one.name) for page in one if page)


def prepared(page: Any) -> Any:
    """Set to decode as a scanner's own viewer does: Aperio's YCbCr becomes RGB, and tiles left out are white."""
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.samplesperpixel == 3:
        page.photometric, page.subsampling = PHOTOMETRIC.RGB, None
        place_of = page.decode

        def decode(data: bytes | None, index: int, **options: Any) -> tuple[Any, ...]:
            return None if data is None else decode_aperio_tile(data)[None], *place_of(None, index, **options)[1:]

        page.decode = decode
    if page.samplesperpixel == 3 and page.dtype == np.uint8 and is_from_a_scanner(page.parent):
        page.nodata = 255
    return page


def series_of(file: Any, page: Any) -> Any:
    return next((one for one in file.series if one.keyframe.offset == page.offset), file.series[0])


def smaller_levels(file: Any, page: Any, is_stack: bool) -> Iterator[tuple[Any, list[Any]]]:
    """From the largest to the smallest: the page that describes it, and its pages, as for TiffRegions.

    tifffile's own levels need even steps, and the thumbnail of an Aperio file, so they serve only where XML lists them.
    """
    if is_stack or file.pages.first.is_scn:
        yield from ((prepared(level.keyframe), list(level)) for level in series_of(file, page).levels[1:])
        return
    width = page.imagewidth
    for other in sorted(_pages(page.pages or file.pages), key=lambda one: -one.imagewidth):
        skew = abs(other.imagelength * page.imagewidth - other.imagewidth * page.imagelength)
        if (
            other.imagewidth < width
            and skew <= 2 * max(page.imagelength, page.imagewidth)
            and (other.dtype, other.samplesperpixel) == (page.dtype, page.samplesperpixel)
            and (other.is_tiled or other.is_reduced or other.is_ndpi)
            and not _is_beside(other)
        ):
            width = other.imagewidth
            yield prepared(other), [other]
