"""Files beside the masks that name their values: those of Roboflow, CVAT and CamVid."""

from __future__ import annotations

import csv
import os
import re
from pathlib import Path
from typing import Iterable, Iterator

from maskwork.datasets.sources.containers.annotations.files import Files, is_within
from maskwork.datasets.sources.containers.annotations.shapes import label_of
from maskwork.datasets.sources.containers.listing import Listing
from maskwork.datasets.sources.containers.options import Reading
from maskwork.datasets.sources.containers.own_output import AREAS
from maskwork.datasets.targets.masks.codes import code_of, name_of
from maskwork.errors import UserError
from maskwork.spreadsheets import as_text

_COLOUR = r"(?P<value>\d{1,3}[, ]+\d{1,3}[, ]+\d{1,3})"
_LINES = {  # by the file's name. Other lines are headings or comments
    "_classes.csv": r'"?(?P<value>\d{1,9}|#[0-9a-f]{6})"? *[,;] *(?P<name>[^\s"].*|".*\w.*")',
    "class_dict.csv": rf"(?P<name>.+?), *{_COLOUR}",
    "label_colors.txt": rf"{_COLOUR}\s+(?P<name>\S.*)",
    "labelmap.txt": rf"(?P<name>[^#:][^:]*):{_COLOUR}(:.*)?",
}


def read_legend(masks: Listing, how: Reading) -> dict[int, str]:
    """By code. They lie in a mask's folder or above it, as far as the data reaches."""
    root = os.path.abspath(masks.store.root)
    if how.as_written or not masks.store.root or not (files := Files.around(masks, how)):
        return {}
    own = {Path(root, folder) for folder in {name.rpartition("/")[0] for name in masks.names}}
    top = os.path.dirname(root) if how.layout.mask_root else root
    folders = {str(one) for folder in own for one in (folder, *folder.parents) if is_within(str(one), top)}
    if not how.layout.mask_root:  # what `predict` wrote there is about its own masks
        folders = {folder for folder in folders if not files.exists(os.path.join(folder, AREAS))}
    found: dict[int, tuple[str, str]] = {}
    for path in filter(files.exists, (os.path.join(folder, name) for folder in sorted(folders) for name in _LINES)):
        for code, name in _entries(_LINES[os.path.basename(path)], files.text(path).split("\n")):
            if (first := found.setdefault(code, (name, path)))[0] != name:
                raise UserError(
                    f"The value {name_of(code)} is {first[0]!r} in {first[1]}, and {name!r} in {path}. Export all "
                    "masks together, so that a value has one meaning."
                )
    return {code: name for code, (name, _) in found.items()}


def _entries(pattern: str, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for match in filter(None, (re.fullmatch(pattern, line.strip()) for line in lines)):
        name = ",".join(next(csv.reader([match["name"]])))
        yield (
            code_of(match["value"]),
            label_of(name[1:] if as_text(name[1:]) == name else name),
        )  # as `predict` wrote it
