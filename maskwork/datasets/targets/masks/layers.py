"""The labels of one image: its masks, laid on its pixels and merged, less the pixels that have no data."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from maskwork.datasets.decode.base import BadFile, Box
from maskwork.datasets.decode.mask_images import MaskImage, nearest
from maskwork.datasets.targets.masks.codes import NOT_A_NUMBER, TRANSPARENT, Coding, name_of
from maskwork.datasets.targets.masks.footprints import Footprint, Gaps
from maskwork.errors import UserError
from maskwork.geometry import Size

if TYPE_CHECKING:
    from maskwork.datasets.sources.reading.masks.files import MaskFiles

_NEAR = 0.501  # pixels. Programs disagree on whether a place is that of a pixel's corner or of its centre
_FINEST = 8  # of a mask's pixels along one of its image


class Layer(NamedTuple):
    name: str
    mask: MaskImage
    under: tuple[np.ndarray, ...] = ()  # the mask's row under each of the image, and the same for columns; or -1

    def codes(self, box: Box, size: Size, coding: Coding) -> np.ndarray:
        if not self.under:
            stored = self.mask.stored(box)
            return coding.codes(stored if box[2:] == size else nearest(stored, size), self.mask.palette, self.name)
        rows, columns = (
            nearest(own[at : at + n, None], (new, 1))[:, 0]
            for own, at, n, new in zip(self.under, box[:2], box[2:], size)
        )
        codes, inside = np.full(size, NOT_A_NUMBER), np.ix_(rows >= 0, columns >= 0)
        rows, columns = rows[rows >= 0], columns[columns >= 0]
        if len(rows) and len(columns):
            top, left = int(rows.min()), int(columns.min())
            stored = self.mask.stored(Box(top, left, int(rows.max()) + 1 - top, int(columns.max()) + 1 - left))
            codes[inside] = coding.codes(stored[np.ix_(rows - top, columns - left)], self.mask.palette, self.name)
        return codes


class Layers:
    def __init__(
        self, layers: list[Layer], coding: Coding, gaps: Gaps | None = None, no_data: float | None = None
    ) -> None:
        self._layers, self._coding, self._gaps, self.no_data = layers, coding, gaps, no_data
        first = layers[0]
        self.height, self.width = map(len, first.under) if first.under else first.mask[:2]
        self.palette, self.is_lossy = first.mask.palette, any(layer.mask.is_lossy for layer in layers)
        self.is_by_region = all(layer.mask.is_by_region for layer in layers)
        self.is_one_file = len(layers) == 1 and not first.under  # whether that alone gives all codes so far

    @classmethod
    def of(cls, files: MaskFiles, row: int, coding: Coding, as_written: bool = False) -> Layers:
        """Raises UserError for a mask that does not fit its image."""
        layers = [Layer(name, mask) for name, mask in files.all_masks(row)]
        if not all(np.array_equal(layer.mask.palette, layers[0].mask.palette) for layer in layers):  # type: ignore[arg-type]
            layers = [layer._replace(mask=layer.mask.in_colours()) for layer in layers]
        own = [Footprint(layer.name) for layer in layers]
        image, gaps, size = own[0], None, None
        with contextlib.suppress(BadFile):  # which is reported when the image is used
            opened = files.image(row)
            size = opened.height, opened.width
            if not as_written:
                image, *own = files.footprints(row)
                gaps = image.gaps(lambda: opened)
        if size:
            layers = [_laid_on(image, opened, layer, place) for layer, place in zip(layers, own)]
        found = cls(layers, coding, gaps, own[0].no_data)
        found.is_by_region &= not gaps or hasattr(opened, "region")
        return found

    def codes(self, box: Box, size: Size) -> np.ndarray:
        """int64 `[*size]`."""
        codes = self._layers[0].codes(box, size, self._coding)
        for layer in self._layers[1:]:
            other = layer.codes(box, size, self._coding)
            ranks = self._ranks(codes), self._ranks(other)
            if (clash := (ranks[0] == 4) & (ranks[1] == 4) & (codes != other)).any():
                raise UserError(
                    f"The mask {layer.name} has {name_of(other[clash][0])} where another mask of its image has "
                    f"{name_of(codes[clash][0])}. Correct one of them or, for an object and its background, give "
                    "--mask_threshold 1."
                )
            codes = np.where(ranks[1] > ranks[0], other, codes)
        if self._gaps and (gaps := nearest(self._gaps(box), size)).any():
            codes, self.is_one_file = np.where(gaps, NOT_A_NUMBER, codes), False
        return codes

    def _ranks(self, codes: np.ndarray) -> np.ndarray:
        """In merging, a value covers those of a lower rank."""
        is_blank = (codes == 0) | (codes == TRANSPARENT)
        return np.select(
            [codes == NOT_A_NUMBER, codes == self._background, is_blank, np.isin(codes, self._coding.ignored)],
            [0, 1, 2, 3],
            4,
        )

    @functools.cached_property
    def _background(self) -> int:
        """The value in all corners of all masks, which may be white around black objects."""
        corners = [Box(top, left, 1, 1) for top in (0, self.height - 1) for left in (0, self.width - 1)]
        found = {layer.codes(box, (1, 1), self._coding).item() for layer in self._layers for box in corners}
        return found.pop() if len(found) == 1 else 0


def _laid_on(image: Footprint, opened: Any, layer: Layer, own: Footprint) -> Layer:
    """By their places on the map, if both have one, and otherwise pixel for pixel, at any level of a pyramid."""
    mask, size = layer.mask, (opened.height, opened.width)
    if image.to_map is None or own.to_map is None:
        if size != mask[:2]:
            if any((level.height, level.width) == mask[:2] for level in getattr(opened, "levels", ())):
                spans = (nearest(np.arange(old)[:, None], (new, 1))[:, 0] for old, new in zip(mask[:2], size))
                return layer._replace(under=tuple(spans))
            cure = "Resize it to that, by nearest neighbour, or give the right mask."
            if size == (mask.width, mask.height):
                cure = "An EXIF tag may turn only one of them. Turn the mask as the image is shown, or remove the tag."
            raise UserError(
                f"The mask {layer.name} is {mask.width} x {mask.height} px, and its image is {size[1]} x {size[0]}. "
                + cure
            )
        return layer

    def refused(cause: str) -> UserError:
        return UserError(
            f"By their geo tags, the mask {layer.name} {cause} {image.name}. Warp the mask to the image's grid, as "
            "gdalwarp does. If they match pixel for pixel, save the mask without geo tags or a world file."
        )

    if image.system and own.system and image.system != own.system:
        raise refused(f"is in the coordinate system EPSG:{own.system}, and not in the EPSG:{image.system} of")
    to_mask = np.linalg.solve(own.to_map, image.to_map)
    corners = np.array([(column, row, 1) for row in (0, size[0]) for column in (0, size[1])]).T
    if size == mask[:2] and np.abs(to_mask @ corners - corners).max() < _NEAR:
        return layer
    if max(abs(to_mask[0, 1]) * size[0], abs(to_mask[1, 0]) * size[1]) > _NEAR:
        raise refused("is rotated against")
    if np.abs(to_mask.diagonal()).max() > _FINEST:
        raise refused(f"is more than {_FINEST} times as fine as")
    under = []
    for axis, length, end in zip((1, 0), size, mask[:2]):
        places = np.floor((np.arange(length) + 0.5) * to_mask[axis, axis] + to_mask[axis, 2] + 1e-6)
        under.append(np.where((places >= 0) & (places < end), places, -1).astype(np.int64))
    if min(places.max() for places in under) < 0:
        raise refused("lies outside")
    return layer._replace(under=tuple(under))
