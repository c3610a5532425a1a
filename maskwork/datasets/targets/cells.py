"""The columns that could hold the labels. A flag wins over a heading, that over folders, and those over a guess."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Collection, Sequence

import numpy as np

from maskwork.config.schema.training import LayoutSettings
from maskwork.datasets.targets.columns import ANSWERS, Column, as_number, class_name
from maskwork.errors import UserError
from maskwork.wording import abbreviate, pluralise

if TYPE_CHECKING:
    from maskwork.datasets.sources.reading.masks.files import MaskFiles

log = logging.getLogger(__name__)

HOW_TO_LABEL = (
    "Put the files in one folder per class, or give a CSV list of paths and labels. To learn masks, also from "
    "COCO, LabelMe or YOLO, give --target mask."
)
NO, YES, UNSURE, BLANK, ABSENT, STRAY = range(6)  # what a cell of a column of 0 and 1 says
_USUALLY_MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "NAN", "null", "NULL", "#N/A", "<NA>", "?", "-1"}
_USUALLY_MISSING |= {"#VALUE!", "#REF!", "#DIV/0!", "#NAME?"}
_MOST_STRAYS = 0.1  # of its rows, in a column that is still taken to be meant as 0 and 1


class NoLabels(UserError):
    """The data has no labels of the wanted kind. The message says how to give it some."""


@dataclass
class LabelCells:
    origin: str
    layout: LayoutSettings
    known: Sequence[str]  # the classes of the model that the labels are for, if it is trained already
    splits: np.ndarray
    where: Callable[[int], str]  # a row's line or file, for messages
    named: list[Column]  # by --label_column
    headed: Column | None  # under a usual heading for labels
    folders: Column | None
    others: list[Column]
    used: list[Column] = field(default_factory=list)
    masks: MaskFiles | None = None  # where masks are the target
    cache_dir: str | Path | None = None  # for what is found in them
    as_written: bool = False  # as in Reading
    had_answers: bool = False  # whether cells were emptied, because `predict` wrote them
    table: Sequence[Column] = ()  # all columns, whatever they are for

    def beside(self, column: Column) -> list[Column]:
        """The other columns of its table."""
        return [other for other in self.table if other is not column and other.origin == "table"]

    def one_column(self) -> Column:
        column = next(iter(self.named), None) or self.headed or self.folders
        if len(self.named) > 1:
            raise UserError(f"--label_column names {len(self.named)} columns, and this target takes one.")
        others = self.plain_others() or self.others
        if column is None and len(others) != 1:
            if not others:
                raise NoLabels(HOW_TO_LABEL)
            several = ", as in A,B for one column a class. If each is one label of several, give --target labels"
            listed, several = abbreviate([column.name for column in others]), several * (len(self.flag_columns()) > 1)
            raise NoLabels(f"Any of the columns {listed} could hold them. Give --label_column{several}.")
        self.used = [column or others[0]]
        if column is None:
            log.info("Labels: %s, which is a guess; --label_column names another.", self.used[0].title)
        elif column is not self.folders:
            has_folders = self.folders and len(self.folders.class_names) > 1
            log.info("Labels: %s.%s", column.title, " --label_column folder takes the folders." if has_folders else "")
        return self.used[0]

    def plain_others(self) -> list[Column]:
        """Without those of records or, where a sample has one class, of lists, such as boxes."""
        marks = ('{"', "[") if self.layout.target_name == "class" else ('{"',)
        return [c for c in self.others if not all(cell.startswith(marks) for cell in c.values if cell)]

    def use(self, columns: list[Column]) -> None:
        self.used, listed = columns, abbreviate([column.name for column in columns])
        log.info("Labels: the %d columns %s. --label_column A,B names others.", len(columns), listed)

    def missing(self, names: Collection[str]) -> set[str]:
        """Those of a column's `names` that stand for no label. Beside 1 alone, or beside -2, -1 is a class."""
        if self.layout.missing_values is not None:
            return {"", *map(class_name, self.layout.missing_values)}
        others = set(names) - _USUALLY_MISSING - {""}
        has_sign = others == {"1"} or any((as_number(name) or 0) < 0 for name in others)
        return {""} | _USUALLY_MISSING - {*self.known, *(["-1"] if has_sign else [])}

    def warn_of_missing(self, words: Collection[str], count: int) -> None:
        if words:
            log.warning(
                "%s with %s: taken to have no label. If that is a class, give --missing_values empty.",
                pluralise(count, "sample"),
                " or ".join(map(repr, sorted(words))),
            )

    def answers(self, cells: Sequence[str]) -> list[int]:
        unsure = self.missing([]) | {"-1"}

        def answer(cell: str) -> int:
            word = class_name(cell.rstrip("."))
            return BLANK if not cell else int(ANSWERS.get(word.lower(), UNSURE if word in unsure else STRAY))

        return list(map(answer, cells))

    def flag_columns(self) -> list[Column]:
        """Those that --label_column names, or else those of 0 and 1. A label column of names rules them out."""

        def is_flag(column: Column) -> bool:
            counts = np.bincount(self.answers(column.values), column.counts(), STRAY + 1)
            is_plain = column.heading and column.origin == "table" and len(column.class_names) in (0, 2)
            most_strays = _MOST_STRAYS * counts.sum() if counts[YES] else 0  # in a column of F and M, F is not "false"
            return bool(is_plain and counts[:BLANK].any() and counts[STRAY] <= most_strays)

        if self.named:
            return self.named if len(self.named) > 1 else list(filter(is_flag, self.named))
        if self.headed and not is_flag(self.headed):
            return []
        flags = filter(is_flag, [*([self.headed] if self.headed else []), *self.others])
        return sorted(flags, key=lambda column: column.number)

    def flags(self, columns: Sequence[Column]) -> np.ndarray:
        """`[rows, columns]` of what each cell says."""
        return np.stack([c.per_row(self.answers(c.values), ABSENT).astype(np.int8) for c in columns], axis=1)

    def first_cell(self, columns: Sequence[Column], chosen: np.ndarray) -> str:
        """For a message about the first of the `chosen` cells of `flags`."""
        row, at = map(int, np.unravel_index(chosen.argmax(), chosen.shape))
        column = columns[at]
        return f"{self.where(row)}: {column.title} has {column.values[column.codes[row]]!r}"

    def in_labelled_splits(self, has_cell: np.ndarray) -> np.ndarray:
        """A split in which every cell is empty, as a test split may be, has no labels."""
        return np.isin(self.splits, np.flatnonzero(np.bincount(self.splits[has_cell])))
