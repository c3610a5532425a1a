"""One number for whatever a pixel of a mask can hold, and the name of its class.

A grey colour has the code of its level, so that a mask means the same whether it was saved as grey or as RGB.
"""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

import numpy as np

from maskwork.datasets.decode.base import BadFile
from maskwork.errors import UserError

COLOUR = 2**40  # plus the transparency, red, green and blue as four bytes
TRANSPARENT = COLOUR + (255 << 24)
NOT_A_NUMBER = -COLOUR  # which always means that a pixel has no label
_OBJECT = 255  # the code at the threshold and above


class Coding(NamedTuple):
    ignored: tuple[int, ...] = ()
    threshold: float | None = None
    by_colour: bool = False  # whether a palette's colours are the classes, and not its indices

    def codes(self, stored: np.ndarray, palette: np.ndarray | None, name: str) -> np.ndarray:
        """int64 `[H, W]` of `[H, W, bands]`."""
        if palette is not None and self.by_colour and self.threshold is None:
            return colour_codes(palette).take(stored[:, :, 0], mode="clip")
        stored = stored.astype(bool) * np.uint8(255) if stored.dtype == bool else stored
        if self.threshold is None:
            return _plain_codes(stored, name)
        shown = stored if palette is None else palette.take(stored[:, :, 0], 0, mode="clip")
        levels = _levels(shown, name)
        codes = np.where(np.isnan(levels), NOT_A_NUMBER, (levels >= self.threshold) * _OBJECT)
        for code in self.ignored:
            numbers = levels if palette is None or not np.diff(palette).any() else stored[:, :, 0]
            codes[(numbers if code < COLOUR else _plain_codes(shown, name)) == code] = NOT_A_NUMBER
        return codes


def _in_bytes(stored: np.ndarray, name: str) -> np.ndarray:
    """Of a mask of several bands."""
    if stored.shape[2] > 4:
        raise BadFile(f"The mask {name} has {stored.shape[2]} bands. Save it as one band of class numbers.")
    if stored.shape[2] == 4 and stored.max() == 1 and (stored.sum(2) == 1).all():
        raise BadFile(f"The mask {name} has a band for each class. Save it as one band of class numbers.")
    if stored.dtype != np.uint8 and not np.array_equal(stored, np.nan_to_num(stored).clip(0, 255).round()):
        raise BadFile(f"The mask {name} has colours that are not of 8 bits. Save it as one band of class numbers.")
    return stored.astype(np.uint8, copy=False)


def _is_grey(stored: np.ndarray) -> bool:
    return stored.shape[2] == 1 or (stored.shape[2] == 3 and stored.dtype != np.uint8 and not np.diff(stored).any())


def _levels(stored: np.ndarray, name: str) -> np.ndarray:
    """The brightest band, less what is transparent."""
    if _is_grey(stored):
        return stored[:, :, 0].astype(np.float64)
    stored, has_alpha = _in_bytes(stored, name), stored.shape[2] in (2, 4)
    levels = stored[:, :, : stored.shape[2] - has_alpha].max(2).astype(np.float64)
    return levels * stored[:, :, -1] / 255 if has_alpha else levels


def _plain_codes(stored: np.ndarray, name: str) -> np.ndarray:
    if not _is_grey(stored):
        return colour_codes(_in_bytes(stored, name))
    values = stored[:, :, 0]
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < 2.0**32, values.astype(np.float64), NOT_A_NUMBER)
        if (values % 1).any():
            raise BadFile(
                f"The mask {name} has values such as {values[values % 1 > 0][0]:.4g}, which are no class numbers. Save "
                "whole numbers or, for an object and its background, give --mask_threshold 0.5."
            )
    return values.astype(np.int64)


def colour_codes(colours: np.ndarray) -> np.ndarray:
    """Of uint8 `[..., bands]`: grey with alpha, RGB or RGBA."""
    count = colours.shape[-1]
    red, green, blue = (colours[..., band if count > 2 else 0] for band in range(3))
    packed = (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue).astype(np.int64) + COLOUR
    codes = np.where((red == green) & (red == blue), red, packed)
    if count == 3 or (alpha := colours[..., -1]).min() == 255:
        return codes
    return np.where(alpha == 255, codes, np.where(alpha == 0, TRANSPARENT, packed + ((~alpha).astype(np.int64) << 24)))


def name_of(code: int) -> str:
    if code < COLOUR or code == TRANSPARENT:
        return "transparent" if code == TRANSPARENT else str(code)
    clear, colour = divmod(code - COLOUR, 2**24)
    return f"#{colour:06x}" + (f"{255 - clear:02x}" if clear else "")


def code_of(name: str) -> int:
    """Also of a colour that is written as `255,0,0`."""
    text = name.strip().lower()
    if text == "transparent" or re.fullmatch(r"-?[0-9]{1,10}", text):
        return TRANSPARENT if text == "transparent" else int(text)
    parts = [int(part) for part in re.findall("[0-9]{1,4}", text)]
    if re.fullmatch(r"#([0-9a-f]{2}){3,4}", text):
        parts = list(bytes.fromhex(text[1:]))
    elif not re.fullmatch(r"[(\[]?[0-9]+([, ]+[0-9]+){2,3}[)\]]?", text) or max(parts) > 255:
        raise UserError(f"{name!r} is not a value of a mask. Give a number such as 255, or a colour such as '#e0e0c0'.")
    return int(colour_codes(np.array([parts], np.uint8))[0])


def are_values(names: Sequence[str]) -> bool:
    """Whether `name_of` gives all these, as it does for classes that have no names of their own."""
    return all(re.fullmatch(r"transparent|0|-?[1-9][0-9]{0,9}|#([0-9a-f]{2}){3,4}", name) for name in names)


def with_no_data(values: np.ndarray) -> np.ndarray:
    """`stored_values` and one more, for pixels without data: the highest number that is in no band of any class."""
    top = int(np.iinfo(values.dtype).max)
    used = set(values.ravel().tolist())
    if values.ndim > 1 and len(used) > top:  # then it only has to differ from the grey classes
        used = set(values[(values == values[:, :1]).all(1), 0].tolist())
    free = next(value for value in range(top, -1, -1) if value not in used)
    return np.concatenate([values, np.full_like(values[:1], free)])


def stored_values(names: Sequence[str]) -> np.ndarray:
    """What a mask file holds for each class: `[classes]` of numbers, or `[classes, 3 or 4]` of colours."""
    codes = np.array(list(map(code_of, names)))
    if codes.max() < COLOUR:
        return codes.astype(
            next(t for t in (np.uint8, np.uint16, np.int32, np.int64) if (codes.astype(t) == codes).all())
        )
    packed = np.where(codes < COLOUR, codes * 0x010101, codes - COLOUR)
    colours = np.stack([packed >> 16, packed >> 8, packed, ~(packed >> 24)], 1).astype(np.uint8)
    return colours[:, :3] if colours[:, 3].min() == 255 else colours
