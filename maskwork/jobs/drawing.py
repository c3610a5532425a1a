"""Pictures of samples and their masks."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from maskwork.files import atomic_path
from maskwork.geometry import IGNORED
from maskwork.wording import abbreviate

_GAP = 4
_LINE = 20
_MIN_TILE = 128
_MASK_GREY = 128


BANDS_AS_COLOURS = "Red, green and blue are the means of the last, middle and first third of the bands."


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """`[..., C]` levels of any type as uint8 `[..., 3]`."""
    count, levels = pixels.shape[-1], pixels.astype(np.float32)
    if count > 3:
        levels = np.stack([third.mean(-1) for third in reversed(np.array_split(levels, 3, -1))], -1)
    elif count < 3:
        levels = np.stack([levels[..., 0], levels.mean(-1), levels[..., -1]], -1)
    return levels.round().clip(0, 255).astype(np.uint8)


def patch_map(flags: np.ndarray, patch_size: int) -> np.ndarray:
    """Flags `[rows, columns]` for patches, as flags `[H, W, 1]` for pixels."""
    return flags.astype(bool).repeat(patch_size, 0).repeat(patch_size, 1)[:, :, None]


def showing_only(pixels: np.ndarray, shown: np.ndarray) -> np.ndarray:
    return np.where(shown, pixels, np.uint8(_MASK_GREY))


def class_colour(number: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsv({(180 + 137.5 * (number - 1)) % 360:.0f},90%,100%)")


def outlined(pixels: np.ndarray, classes: np.ndarray, tint: float = 0.0) -> np.ndarray:
    """RGB pixels with a line inside the edge of every class but the first. Pixels that have no label are hatched."""
    padded, (height, width) = np.pad(classes, 1, "edge"), classes.shape
    is_edge = np.any([padded[y : y + height, x : x + width] != classes for y in range(3) for x in range(3)], axis=0)
    colours = np.array([*map(class_colour, range(IGNORED)), (_MASK_GREY,) * 3])[classes]
    cover = np.where(classes == IGNORED, np.add(*np.indices(classes.shape)) % 4 == 0, np.where(is_edge, 1, tint))
    cover = (cover * (classes > 0))[:, :, None]
    return (pixels * (1 - cover) + colours * cover).round().astype(np.uint8)


def heated(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """RGB pixels in grey, tinted from nothing at a `heat` of 0, through yellow, to red at 1."""
    heat = heat.clip(0, 1)[:, :, None]
    drawn = np.empty_like(pixels)
    for row, (own, level) in enumerate(zip(pixels, heat)):  # all at once would take a hundred bytes a pixel
        colours, cover = np.array([255, 230, 0]) - level * [0, 230, 0], 0.6 * level**0.7
        drawn[row] = (own.mean(1, keepdims=True) * (1 - cover) + colours * cover).round()
    return drawn


def legend(names: Sequence[str]) -> str:
    """For a page that has no colours of its own."""
    hues = ["red", "orange", "yellow", "green", "green", "green", "cyan", "blue", "blue", "violet", "magenta", "pink"]
    shown = [f"{name} is {hues[round((180 + 137.5 * at) / 30) % 12]}" for at, name in enumerate(names[1:])]
    return f"The class {abbreviate(shown)}; {names[0]} is not drawn."


def sheet(rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str], columns: int = 1, note: str = "") -> Image.Image:
    """Rows of `[H, W, 3]` tiles under their titles, in so many columns, with small tiles enlarged unblurred."""
    height, width = (max(tile.shape[axis] for row in rows for tile in row) for axis in (0, 1))
    zoom = max(1, math.ceil(_MIN_TILE / max(height, width)))
    step_x, step_y, per_row = width * zoom + _GAP, height * zoom + _GAP, max(map(len, rows))
    columns = min(columns, len(rows))
    font, column_width = ImageFont.load_default(13), per_row * step_x + 2 * _GAP
    note_lines = note.splitlines()
    page_width = max([columns * column_width - _GAP, *(int(font.getlength(line)) + 2 * _GAP for line in note_lines)])
    bottom = _LINE + math.ceil(len(rows) / columns) * step_y
    page = Image.new("RGB", (page_width, bottom + _LINE * len(note_lines)), "white")
    draw = ImageDraw.Draw(page)
    for number, row in enumerate(rows):
        left, top = _GAP + number % columns * column_width, _LINE + number // columns * step_y
        for place, tile in enumerate(row):
            page.paste(Image.fromarray(tile.repeat(zoom, 0).repeat(zoom, 1)), (left + place * step_x, top))
        for place, title in enumerate(titles if number < columns else ()):
            draw.text((left + place * step_x, 2), title, "black", font)
    for number, line in enumerate(note_lines):
        draw.text((_GAP, bottom + number * _LINE), line, "dimgray", font)
    return page


def save_picture(picture: Image.Image, path: Path) -> None:
    with atomic_path(path) as partial:
        picture.save(partial, Image.registered_extensions()[path.suffix.lower()], quality=90)
