"""WebDataset's convention: the files that share a key are the fields of one sample, as `7.jpg` and `7.cls` are."""

from __future__ import annotations

import collections
import contextlib
import json
import re
from typing import Callable, Collection, Iterator, NamedTuple, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.sources.mask_names import has_mask_word
from maskwork.datasets.targets.columns import LABEL_HEADINGS, PATH_HEADINGS, Column, cell_text
from maskwork.errors import UserError
from maskwork.wording import abbreviate

_MOST_TEXT = 2**24
_LONGEST_CELL = 256  # that is kept under a key which nothing names
_MOST_KEYS = 256  # of that kind
_MOST_DOTS = 4  # in a field's name
_GLANCED_AT = 16  # samples whose JSON tells whether a usual key is there at all


class Samples(NamedTuple):
    pictures: list[int]  # the file of each sample
    others: list[dict[str, int]]  # its files that are no pictures, by field
    note: str


def group_fields(names: Sequence[str], is_picture: np.ndarray, layout: LayoutSettings, origin: str) -> Samples:
    """Where masks are the target, they stay among the pictures, to be paired as in a folder."""
    wanted = layout.path_column
    keys = _keys(names, is_picture)
    counts = collections.Counter(names)
    repeated = {key for key, name in zip(keys, names) if counts[name] > 1}
    groups: list[dict[str, int]] = []
    latest: dict[str, dict[str, int]] = {}
    for file, (name, key) in enumerate(zip(names, keys)):
        field = name[len(key) + 1 :]
        # A key that is used again begins another sample, whose files follow one another.
        if key not in latest or (key in repeated and (field in latest[key] or key != keys[file - 1])):
            groups.append({})
            latest[key] = groups[-1]
        latest[key][field] = file
    pictures = [[field for field, file in group.items() if is_picture[file]] for group in groups]
    fields = list(dict.fromkeys(field for own in pictures for field in own))
    if wanted and fields and wanted.lstrip(".") not in fields:
        raise UserError(f"The samples of {origin} have the images {abbreviate(fields)}. Name one with --path_column.")
    samples, note = [], ""
    is_usual = 2 * sum(len(own) > 1 for own in pictures) >= sum(map(bool, pictures)) > 1
    for group, own in zip(groups, pictures):
        others = {field: file for field, file in group.items() if not is_picture[file]}
        if wanted and layout.has_masks:
            own = own if wanted.lstrip(".") in own else []
        elif wanted:
            own = [field for field in own if field == wanted.lstrip(".")]
        elif (
            len(own) > 1
            and not layout.has_masks
            and (others or (is_usual and ("." in "".join(own) or "/" not in names[group[own[0]]])))
        ):
            own = [_main_picture(own, origin)]
            note = f"Of a sample's images, {own[0]} is used, which is a guess; --path_column names another."
        samples += [(group[field], others) for field in own]
    samples.sort(key=lambda sample: sample[0])
    return Samples([file for file, _ in samples], [others for _, others in samples], note)


def _keys(names: Sequence[str], is_picture: np.ndarray) -> list[str]:
    """A name may have dots of its own, as `scan_1.5T.png` has. So a key is the longest stem that has a file of cells,
    or else the longest that another picture has, or that a word such as `mask` follows.
    """
    stems = [name.rpartition(".")[0] if "." in name.rpartition("/")[2] else name for name in names]
    of_pictures = {stem for stem, picture in zip(stems, is_picture) if picture}
    led = {stem for own in of_pictures for stem in (own, *_shorter_stems(own))}
    for file in np.flatnonzero(~is_picture).tolist():  # a field of cells may have dots too, as `age.txt` has
        stems[file] = next((stem for stem in (stems[file], *_shorter_stems(stems[file])) if stem in led), stems[file])
    of_cells = {stem for stem, picture in zip(stems, is_picture) if not picture}

    def key(stem: str, picture: bool) -> str:
        for shorter in _shorter_stems(stem) if picture and stem not in of_cells else ():
            word = stem[len(shorter) + 1 :].partition(".")[0]
            if shorter in of_cells or shorter in of_pictures or word in PATH_HEADINGS or has_mask_word(word):
                return shorter
        return stem

    return list(map(key, stems, is_picture))


def _shorter_stems(stem: str) -> Iterator[str]:
    """Without one more of its dotted words each time."""
    for _ in range(_MOST_DOTS):
        stem, dot, word = stem.rpartition(".")
        if not dot or "/" in word or not re.match(r"[A-Za-z]", word):
            return
        yield stem


def _main_picture(fields: list[str], origin: str) -> str:
    headed = [field for field in fields if field.partition(".")[0] in PATH_HEADINGS]
    chosen = headed or [f for f in fields if re.fullmatch("(?i)jpe?g", f)] or [f for f in fields if "." not in f]
    if len(chosen) != 1:
        raise UserError(f"The samples of {origin} have the images {abbreviate(fields)}. Name one with --path_column.")
    return chosen[0]


def read_fields(
    samples: Samples, read: Callable[[int, int], bytes], named: Collection[str], every_key: bool
) -> tuple[list[Column], list[int]]:
    """The columns, and the files that they come from. `read` takes a file and the most bytes that are wanted.

    Members and JSON keys are read if they are `named` or have a usual name; with `every_key`, all JSON keys are.
    """

    def text(file: int) -> str:
        return read(file, _MOST_TEXT).decode("utf-8-sig", "replace").strip()

    def record(others: dict[str, int]) -> dict[str, object]:
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            if isinstance(found := json.loads(text(others["json"])), dict):
                return found
        return {}

    wanted = {*named, *LABEL_HEADINGS, "split"}
    present = dict.fromkeys(field for others in samples.others for field in others)
    endings = [field for field in present if field in wanted and field != "json"]
    columns = [
        Column.of(field, (text(own[field]) if field in own else None for own in samples.others), origin="member")
        for field in endings
    ]
    if every_key or named or any(wanted & record(others).keys() for others in samples.others[:_GLANCED_AT]):
        endings.append("json")
        cells: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for row, others in enumerate(samples.others):
            for key, value in record(others).items():
                has_room = every_key and (key in cells or len(cells) < _MOST_KEYS)
                if key in wanted or (has_room and len(cell_text(value)) <= _LONGEST_CELL):
                    cells[key][row] = cell_text(value)
        columns += [
            Column.of(key, map(own.get, range(len(samples.others))), origin="key") for key, own in cells.items()
        ]
    return columns, [others[field] for others in samples.others for field in endings if field in others]
