"""The masks of some samples, and which classes they have."""

from __future__ import annotations

import logging
import shlex
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Mapping, Sequence, cast

import numpy as np

from maskwork.datasets.decode.base import Box, Picture
from maskwork.datasets.sources.containers.annotations.shapes import NO_LABEL
from maskwork.datasets.targets.base import Targets
from maskwork.datasets.targets.cells import LabelCells, NoLabels
from maskwork.datasets.targets.masks.codes import NOT_A_NUMBER, TRANSPARENT, Coding, are_values, code_of, name_of
from maskwork.datasets.targets.masks.layers import Layer, Layers
from maskwork.datasets.targets.masks.objects import numbers_objects
from maskwork.datasets.targets.masks.scan import MAX_CLASSES, Scan, scan_masks
from maskwork.errors import UserError
from maskwork.geometry import IGNORED, Size
from maskwork.wording import abbreviate, pluralise

if TYPE_CHECKING:
    from maskwork.datasets.sources.generated import GeneratedImages
    from maskwork.datasets.sources.reading.masks.files import MaskFiles

log = logging.getLogger(__name__)

_NOTHING = "nothing"  # as --ignore_value or --mask_threshold
_USUALLY_IGNORED = (255, 65535, -1, -100, -9999)
_USUALLY_THE_SAME = ((255, 65535), (0, TRANSPARENT))


class Mask:
    """An image of one band, whose values are class numbers, or IGNORED."""

    def __init__(self, layers: Layers, coding: Coding, numbers: dict[int, int]) -> None:
        """`numbers` has the class of each code."""
        self._layers = layers
        self.height, self.width, self.is_by_region = layers.height, layers.width, layers.is_by_region
        self._numbers = numbers
        if coding.threshold is None:  # an ignored value may be one of a model's classes
            self._numbers.update(dict.fromkeys(coding.ignored, IGNORED))

    def crop(self, box: Box, size: Size, exact: bool = False) -> np.ndarray:
        codes = self._layers.codes(box, size).ravel()
        starts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))
        values, which = np.unique(codes[starts], return_inverse=True)
        numbers = np.array([self._numbers.get(code, IGNORED) for code in values.tolist()], np.uint8)
        return numbers[which].repeat(np.diff(starts, append=len(codes))).reshape(*size, 1)

    def held(self) -> Picture:
        return self


@dataclass
class Masks(Targets):
    names: list[str]
    files: MaskFiles | GeneratedImages
    rows: np.ndarray  # among the files
    pixels: np.ndarray  # float32 `[samples, names]`: how many each class has
    checksums: np.ndarray
    coding: Coding = Coding()  # noqa: RUF009 - it cannot be changed
    palette: Mapping[str, int] | None = None  # by class, the code of its colour, if the masks are a palette's indices
    is_one_file: np.ndarray | None = None  # for each row among the files, as in Layers. By default all are
    legend: Mapping[int, str] | None = None  # the class of each code, if classes are not called by their codes

    @classmethod
    def read(cls, cells: LabelCells) -> Masks:
        if (files := cells.masks) is None:
            raise NoLabels("Its masks were not asked for.")
        layout, given = cells.layout, cells.layout.ignore_value
        threshold = None if isinstance(layout.mask_threshold, str) else layout.mask_threshold
        # A model whose classes are values keeps them. The numbers that annotations get mean nothing outside them.
        legend = {} if cells.known and are_values(cells.known) and not files.drawings else files.legend
        known = {code_of(name) for name in cells.known} if are_values(cells.known) else set(legend)
        coding = Coding((*_ignored(given, legend, cells), *[IGNORED] * bool(files.drawings)), threshold)
        rows, count = files.labelled_rows(cells.splits, layout.missing_masks), len(files.rows)
        scans = scan_masks(
            files, rows, coding if coding.threshold is not None else Coding(), cells.cache_dir, cells.as_written
        )
        if _goes_by_colour(list(scans.values()), known):
            coding = coding._replace(by_colour=True)
            scans = {row: scan._replace(codes=scan.colours or scan.codes, colours=None) for row, scan in scans.items()}
        colours = {code: colour for scan in scans.values() for code, colour in zip(scan.codes, scan.colours or ())}
        found = {code for scan in scans.values() for code in scan.codes}
        if coding.threshold is not None:
            legend = {}
        elif not files.drawings:
            legend = _fitting(legend, found, colours)
        if cells.known and not (legend or are_values(cells.known)):
            raise UserError(
                f"The model's classes have names ({abbreviate(cells.known)}), and the values in the masks of "
                f"{cells.origin} have none. Put a file _classes.csv beside the masks, with the heading `Pixel Value, "
                "Class` and a row for each value."
            )
        known = set(legend) or known
        if coding.threshold is None:
            ignored = {code for code in found if code in coding.ignored or colours.get(code) in coding.ignored}
            if given not in (None, _NOTHING) and not ignored:
                log.info("No mask has the value %s that --ignore_value names.", given)
            if given is None and not cells.as_written:
                ignored = _tagged_as_no_data(found, scans, files, known) | ignored
            found, coding = found - ignored - {NOT_A_NUMBER}, coding._replace(ignored=tuple(sorted(ignored)))
        if 0 in found and 0 not in known and (files.rows[_rows_with(0, scans)] < 0).all():
            raise UserError(
                "--missing_masks empty gives an image the class 0, but no mask has that value. Add masks that have "
                "the value of the background, or give --missing_masks skip."
            )
        if layout.mask_threshold is None and not (known or cells.as_written):
            _ask_about_objects(found, scans, files, coding)
        if given is None:
            _ask_about_twins(found - known, scans, files)
            _ask_about_ignoring(found, scans, files, known)
        if not (codes := sorted(found)):
            raise UserError(f"No pixel in the masks of {cells.origin} has a label. Check them, and --ignore_value.")
        if len(codes) > MAX_CLASSES:
            raise UserError(
                f"The masks of {cells.origin} have {len(codes):,} different values, and the limit is {MAX_CLASSES} "
                "classes. If each object has its own number, give --mask_threshold 1."
            )
        called = {code: legend.get(code, name_of(code)) for code in codes}
        names = list(dict.fromkeys(called.values()))
        pixels, checksums = np.zeros((count, len(names) + 1), np.float32), np.zeros(count, np.uint32)
        column = {code: names.index(name) for code, name in called.items()}
        is_one_file = np.ones(count, bool)
        for row, scan in scans.items():
            np.add.at(pixels[row], [column.get(code, -1) for code in scan.codes], scan.counts)
            checksums[row], is_one_file[row] = scan.checksum, scan.is_one_file
        palette = {called[code]: colour for code, colour in colours.items() if code in found} or None
        own = {**legend, **called} if legend else None
        return cls(names, files, np.arange(count), pixels[:, :-1], checksums, coding, palette, is_one_file, own)

    def values(self) -> list[str]:
        """What a mask file holds for each of the `names`."""
        if not self.legend or are_values(self.names):
            return self.names
        codes = {name: code for code, name in sorted(self.legend.items(), reverse=True)}
        return [name_of(codes[name]) for name in self.names]

    def _numbers(self) -> dict[int, int]:
        if not self.legend:
            return {code_of(name): number for number, name in enumerate(self.names)}
        return {code: self.names.index(name) for code, name in self.legend.items() if name in self.names}

    def open(self, index: int) -> Mask:
        row = int(self.rows[index])
        if self.is_one_file is None or self.is_one_file[row]:
            layers = Layers([Layer(self.files.name(row), self.files.mask(row))], self.coding)
        else:
            layers = Layers.of(cast("MaskFiles", self.files), row, self.coding)
        return Mask(layers, self.coding, self._numbers())

    def file_identity(self, index: int) -> str | None:
        """Changes whenever what `open` gives does."""
        file = self.files.identity(int(self.rows[index]))
        return file and f"{file} {self.coding} {self.names} {self.checksums[index]}{self.legend or ''}"

    def labelled(self) -> np.ndarray:
        return self.pixels.sum(1) > 0

    def take(self, rows: np.ndarray) -> Masks:
        return replace(self, rows=self.rows[rows], pixels=self.pixels[rows], checksums=self.checksums[rows])

    def batch(self, indices: np.ndarray) -> dict[str, Any]:
        """Nothing, since a mask depends on the view."""
        return {}

    def text(self, index: int) -> str:
        return ", ".join(self.names[at] for at in np.flatnonzero(self.pixels[index]))

    def identity(self) -> np.ndarray:
        return self.checksums

    def strata(self, share: float) -> np.ndarray:
        """Each sample's rarest class, among those of enough samples to hold one out."""
        is_present = self.pixels > 0
        counts = is_present.sum(0)
        return np.where(is_present & (counts * share >= 0.5), counts, len(is_present) + 1).argmin(1)

    def describe(self) -> str:
        shares = self.pixels.sum(0, np.float64) / max(1, self.pixels.sum(dtype=np.float64))
        listed = [f"{name} ({100 * share:.3g}%)" for name, share in zip(self.names, shares)]
        left_out = ((self.legend or {}).get(code, name_of(code)) for code in self.coding.ignored)
        ignored = "".join(f" Pixels of {name} have no label." for name in left_out if name not in self.names)
        return f"Classes, with their shares of the pixels: {abbreviate(listed)}.{ignored}"

    def names_in_use(self) -> list[str]:
        return [name for name, is_used in zip(self.names, self.pixels.sum(0)) if is_used]

    def with_names(self, names: Sequence[str]) -> Masks:
        columns = [self.names.index(name) if name in self.names else -1 for name in names]
        return replace(self, names=list(names), pixels=np.pad(self.pixels, ((0, 0), (0, 1)))[:, columns])

    def how_to_ignore(self, names: Sequence[str]) -> str:
        """The flag replaces one that was given before."""
        before = ((self.legend or {}).get(code, name_of(code)) for code in self.coding.ignored)
        names = [*names, *(name for name in before if name != NO_LABEL)]
        if len(names) > 1 and not set(names) <= set((self.legend or {}).values()):
            return ""
        return f" To leave out those pixels, give --ignore_value={shlex.quote(','.join(names))}."

    def check_learnable(self, origin: str) -> None:
        if len(names := self.names_in_use()) < 2:
            raise UserError(
                f"The training masks of {origin} have only the value {names[0]}, so there is nothing to tell apart. "
                "Check the masks, --ignore_value and --mask_threshold."
            )


def _ignored(given: str | None, legend: Mapping[int, str], cells: LabelCells) -> list[int]:
    """The codes of a value, or of names with commas between them. Other data than a model's own may lack those."""
    if given is None or given == _NOTHING:
        return []
    wanted = {given} if given in legend.values() else {name.strip() for name in given.split(",")}
    named = [code for code, name in legend.items() if name in wanted]
    if wanted.issubset(legend.values()):
        return named
    try:
        return [code_of(given)]
    except UserError:
        if not legend:
            raise
    if not cells.known:
        raise UserError(f"--ignore_value is {given!r}, but the classes are {abbreviate(list(legend.values()))}.")
    return named


def _fitting(legend: Mapping[int, str], found: set[int], colours: Mapping[int, int]) -> Mapping[int, str]:
    """It may name the colours of a palette's indices. One that lacks half of what is `found` is of other masks."""
    by_colour = {code: legend[colour] for code, colour in colours.items() if colour in legend}
    best = max(legend, by_colour, key=lambda one: len(found.intersection(one)))
    return best if 2 * len(found.intersection(best)) > len(found) else {}


def _rows_with(code: int, scans: Mapping[int, Scan]) -> list[int]:
    return [row for row, scan in scans.items() if code in scan.codes]


def _goes_by_colour(scans: Sequence[Scan], known: set[int]) -> bool:
    """A palette's indices are the classes if they mean the same in all files. Programs that make files smaller
    choose a palette for each, and then only the colours do.
    """
    pairs = {pair for scan in scans for pair in zip(scan.codes, scan.colours or ())}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    if len(pairs) > len(indices):
        return True
    if others := known or {code for scan in scans if scan.colours is None for code in scan.codes}:
        return len(colours - others) < len(indices - others)
    return False


def _tagged_as_no_data(found: set[int], scans: Mapping[int, Scan], files: MaskFiles, known: set[int]) -> set[int]:
    """Masks often inherit the tag from their images, so it counts only where it leaves two classes."""
    marks = {scan.no_data for scan in scans.values()}
    tagged = {code for code in found if code in marks} - known
    if len(found - tagged) < 2:
        return set()
    if 0 in tagged and not known:
        row = next(row for row, scan in scans.items() if scan.no_data == 0)
        raise UserError(
            f"A tag of the mask {files.name(row)} marks 0 as no data. If those pixels have no label, give "
            f"--ignore_value=0. If they are the background, give --ignore_value {_NOTHING}."
        )
    return tagged


def _ask_about_objects(found: set[int], scans: Mapping[int, Scan], files: MaskFiles, coding: Coding) -> None:
    void = found.intersection(_USUALLY_IGNORED) - {code + 1 for code in found}
    objects = found - void - {0, TRANSPARENT}
    values = {row: objects.intersection(scan.codes) for row, scan in scans.items()}
    if found & {0, TRANSPARENT} and numbers_objects(values, files, coding):
        row = max(values, key=lambda row: len(values[row]))
        flags = "--mask_threshold 1" + "".join(
            f" --ignore_value={code}" for code in sorted(void | {*coding.ignored} & {*_USUALLY_IGNORED})[:1]
        )
        raise UserError(
            f"The masks seem to give each object its own number: {files.name(row)} has {len(values[row])} values "
            f"beside the background. For objects and their background, give {flags}. If each value is a class, give "
            f"--mask_threshold {_NOTHING}."
        )


def _ask_about_twins(new: set[int], scans: Mapping[int, Scan], files: MaskFiles) -> None:
    """One class that was saved in two ways never has both its values in one mask."""
    for twins in filter(new.issuperset, _USUALLY_THE_SAME):
        rows = [set(_rows_with(code, scans)) for code in twins]
        if rows[0].isdisjoint(rows[1]):
            first, second = (f"{name_of(code)} (as in {files.name(min(own))})" for code, own in zip(twins, rows))
            raise UserError(
                f"Some masks have {first} and others {second}, which may be the same class. Save them all alike, or "
                "give --mask_threshold 1 for an object and its background. If they are two classes, give "
                f"--ignore_value {_NOTHING}."
            )


def _ask_about_ignoring(found: set[int], scans: Mapping[int, Scan], files: MaskFiles, known: set[int]) -> None:
    """Beside classes that are numbered from 0 or 1, such a value may be one more class, or none."""
    for code in found.intersection(_USUALLY_IGNORED) - known:
        others = found - {code}
        if len(others) > 1 and min(others) >= 0 and max(others) < min(250, 2 * len(others) + 10):
            rows = _rows_with(code, scans)
            is_alone = code == 255 and others == {0, 1} and not any(1 in scans[row].codes for row in rows)
            raise UserError(
                f"The masks have the values {abbreviate(list(map(str, sorted(others))))}, and also {code} (in "
                f"{pluralise(len(rows), 'mask')}, such as {files.name(rows[0])}). If {code} marks pixels without a "
                f"label, give --ignore_value={code}. If it is a class, give --ignore_value {_NOTHING}."
                + " If some masks have 1 and others 255 for the same thing, give --mask_threshold 1."
                * is_alone
            )
