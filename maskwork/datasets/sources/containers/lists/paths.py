"""From a list's cells to files. A cell is a path, or else a bare name or an id, which is looked for in a folder."""

from __future__ import annotations

import contextlib
import os
import re
import unicodedata
from pathlib import Path

import numpy as np

from maskwork.datasets.sources.containers.folders import without_own_output
from maskwork.datasets.sources.containers.index import index_files
from maskwork.datasets.sources.names import ARRAY, IMAGE, OTHER, VIDEO, kind_of
from maskwork.datasets.sources.split_names import named_split
from maskwork.errors import UserError


class Paths:
    """Cells that are paths, absolute or relative to `root`."""

    def __init__(self, root: str, video: bool) -> None:
        self.root, self.video = root, video

    def name(self, cell: str) -> str:
        """Windows writes backslashes, and macOS decomposes accents. The spelling that exists wins."""
        if cell.isascii() and "\\" not in cell:
            return cell
        slashed = cell.replace("\\", "/")
        spellings = [slashed, cell, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
        spellings = [os.fsdecode(name.encode()) for name in spellings]  # file names are UTF-8 whatever the locale
        return next((name for name in spellings if self.exists(name)), spellings[0])

    def exists(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.root, name))

    def rate(self, cell: str) -> int:
        """2 for a sample that exists, 1 for what is only named like one."""
        path = os.path.join(self.root, self.name(cell))
        if kind_of(path) != OTHER or (cell and not self.video and os.path.isfile(path)):
            return 1 + os.path.isfile(path)
        if self.video and cell:
            with contextlib.suppress(OSError, ValueError), os.scandir(path) as entries:
                return 2 * any(kind_of(entry.name) in (IMAGE, ARRAY) for entry in entries)
        return 0


class Ids(Paths):
    """Cells that are the names of files in some `folders` of `root`, with or without their endings."""

    def __init__(self, root: str, video: bool, folders: list[str] | None, cache_dir: str | Path | None) -> None:
        """Without `folders`, all of `root` is searched."""
        super().__init__(root, video)
        kinds, names = (VIDEO,) if video else (IMAGE, ARRAY), []
        if folders is not None:
            names += sorted(name for name in os.listdir(root) if kind_of(name) in kinds)
        for folder in [""] if folders is None else folders:
            index = without_own_output(Path(root, folder), index_files(Path(root, folder), cache_dir))
            names += [os.path.join(folder, name) for name in index.names.take(np.isin(index.kinds, kinds))]
        self._files: dict[str, list[str]] = {}
        for name in names:
            path = unicodedata.normalize("NFC", name)
            for key in {one for whole in (path, path.rpartition("/")[2]) for one in (whole, whole.rpartition(".")[0])}:
                self._files.setdefault(key, []).append(name)

    def _matches(self, cell: str) -> list[str]:
        return self._files.get(unicodedata.normalize("NFC", cell.replace("\\", "/")), [])

    def rate(self, cell: str) -> int:
        return 2 if self._matches(cell) else int(kind_of(cell) != OTHER)

    def name(self, cell: str) -> str:
        first, *others = self._matches(cell) or [cell]
        if others:
            raise UserError(
                f"{cell!r} could be {first} or {others[0]}. Name the folder of the right files with --image_root, or "
                "write their paths in the list."
            )
        return first


def usual_folders(listed: Path) -> list[str]:
    """Those beside a list in which Kaggle keeps its files: for `train.csv`, `train_images`.

    A list without such a folder may be of any split, so an id that two splits have is not taken from either.
    """
    folders = sorted(entry.name for entry in os.scandir(listed.parent) if entry.is_dir())
    word = re.split(r"[\W_]+", listed.stem.lower())[0]
    own = [
        name for name in folders if re.fullmatch(rf"{re.escape(word)}([\W_]*(images?|imgs?|videos?))?", name.lower())
    ]
    splits = {name: found.split for name in folders if (found := named_split(name)) and found.is_plain}
    if not own and (named := named_split(listed.stem)):
        own = [name for name, split in splits.items() if split == named.split]
    return own or [name for name in folders if name in splits or re.fullmatch("images?|imgs?|videos?", name.lower())]
