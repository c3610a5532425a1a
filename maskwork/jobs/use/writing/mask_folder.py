"""The folder that predicted masks go to. Until all are there, a journal lists them, so that a killed job can go on."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch

from maskwork.core.models.spec import ModelSpec
from maskwork.datasets.sources.base import Source, Subset
from maskwork.datasets.sources.containers.own_output import AREAS
from maskwork.datasets.sources.names import predicted_mask_name
from maskwork.errors import UserError
from maskwork.files import atomic_path
from maskwork.jobs.use.predictions import Answer
from maskwork.spreadsheets import write_csv
from maskwork.wording import pluralise

log = logging.getLogger(__name__)

_CLASSES, _JOURNAL = "_classes.csv", ".unfinished.jsonl"


class MaskFolder:
    """Of the images in `source`, the `rest` still need a mask. A file is replaced only if the journal has its bytes."""

    def __init__(self, folder: Path, source: Source, model: str, spec: ModelSpec) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(
                f"output {folder} is a file. Name a folder for the masks, or a .csv file for the areas alone."
            )
        self._folder, self._model, written = folder, model, _written_in(folder)
        is_image = [os.path.abspath(source.name(index)) not in written for index in range(len(source))]
        self.source = source = Subset(source, np.flatnonzero(is_image)) if any(is_image) else source
        self._paths = paths_in(folder, source, predicted_mask_name)
        entries = [written.get(os.path.abspath(path)) if any(is_image) else None for path in self._paths]
        self._legend = list(zip(spec.target_facts.get("values", ()), spec.outputs))
        tables = [folder / AREAS, *[folder / _CLASSES] * bool(self._legend)]
        for path, entry in itertools.zip_longest([*self._paths, *tables], entries):
            if not entry and os.path.lexists(path):
                raise UserError(f"{path} exists already, and would be overwritten. Give another folder as --output.")
        # The last is always predicted, so that there is something to run.
        self._done = {
            index: Answer(source.name(index), torch.tensor(entry["areas"]), entry.get("unfamiliar"))
            for index, entry in enumerate(entries[:-1])
            if entry and entry["origin"] and entry["origin"] == self._origin(index)
        }
        self._rest = np.setdiff1d(np.arange(len(source)), list(self._done))
        self.rest = Subset(source, self._rest)
        if self._done:
            log.info("Going on after %s that an earlier job wrote.", pluralise(len(self._done), "mask"))

    def _origin(self, index: int) -> str | None:
        return (image := self.source.identity(index)) and f"{self._model} {image}"

    def path(self, number: int) -> Path:
        return self._paths[self._rest[number]]

    def is_png(self, number: int) -> bool:
        return self.path(number).suffix == ".png"

    @contextlib.contextmanager
    def writing(self, number: int, answer: Callable[[], Answer]) -> Iterator[Path]:
        """Where to write the mask of that one of the `rest`. Its `answer` is asked for afterwards."""
        index = int(self._rest[number])
        path = self._paths[index]
        with atomic_path(path) as partial:
            yield partial
            _, areas, unfamiliar = answer()
            assert areas is not None
            entry = {"mask": str(path.relative_to(self._folder)), "bytes": _digest(partial), "unfamiliar": unfamiliar}
            with open(self._folder / _JOURNAL, "a") as journal:  # a line begins afresh after one that was cut short
                journal.write("\n" + json.dumps({**entry, "origin": self._origin(index), "areas": areas.tolist()}))

    @contextlib.contextmanager
    def finishing(self, new: Iterator[Answer]) -> Iterator[tuple[Path, Iterator[Answer]]]:
        """Where to write the table, and each image's answer. `new` has those of the `rest`."""

        def every() -> Iterator[Answer]:
            for index in range(len(self.source)):
                yield self._done.get(index) or next(new)
            yield from new  # nothing, but its own end is reached

        yield self._folder / AREAS, every()
        if self._legend:
            is_ascii = all(name.isascii() for _, name in self._legend)
            write_csv(self._folder / _CLASSES, ["Pixel Value", "Class"], self._legend, is_ascii)
        (self._folder / _JOURNAL).unlink(missing_ok=True)


def _written_in(folder: Path) -> dict[str, dict[str, Any]]:
    """By path, the journal's entries for the masks that nobody has changed since."""
    written = {}
    with contextlib.suppress(FileNotFoundError), open(folder / _JOURNAL, "rb") as journal:
        for line in journal:
            with contextlib.suppress(OSError, ValueError):
                entry = json.loads(line)
                if _digest(path := folder / entry["mask"]) == entry["bytes"]:
                    written[os.path.abspath(path)] = entry
    return written


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def paths_in(folder: Path, source: Source, name_for: Callable[[str], str]) -> list[Path]:
    """Each has its image's stem. Where two would be the same, all keep their folders, and those their suffixes."""
    images = [Path(os.path.abspath(source.name(index))) for index in range(len(source))]
    base, distinct = os.path.commonpath([image.parent for image in images]), set(images)

    def plain(image: Path, keeps_folders: bool) -> Path:
        return folder / (image.parent.relative_to(base) if keeps_folders else "") / name_for(image.name)

    def counts(keeps_folders: bool) -> collections.Counter[str]:
        return collections.Counter(str(plain(image, keeps_folders)).casefold() for image in distinct)

    keeps_folders = len(counts(False)) < len(distinct)
    taken, paths = counts(keeps_folders), [plain(image, keeps_folders) for image in images]
    return [
        path.with_name(image.name + path.name[len(image.stem) :]) if taken[str(path).casefold()] > 1 else path
        for path, image in zip(paths, images)
    ]
