"""A column of raw cells, as any container lists it, and the usual ways in which people write cells."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Iterable, Literal, Sequence

import numpy as np

from maskwork.errors import UserError
from maskwork.wording import abbreviate

# Headings in order of preference, as `plain_heading` gives them.
PATH_HEADINGS = ["path", "filepath", "imagepath", "imgpath", "videopath", "filename", "file", "imagefile"]
PATH_HEADINGS += ["image", "img", "imagename", "video", "scene"]
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "cls")
SPLIT_HEADINGS = ("split", "subset", "set", "partition")
ANSWERS = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "f", ""], False),
}
_NO_GROUP = ("", "na", "n/a", "nan", "null", "none")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?")


@dataclass(frozen=True, eq=False)
class Column:
    heading: str  # empty if it has none
    values: list[str]  # the different cells
    codes: np.ndarray  # int32: for each row, its cell's position in `values`, or -1 where it has no such cell
    number: int = 0  # in its table, from 1
    # A table's own cells; those of a table that names files in them; a member beside a picture; a key in such a
    # member's JSON or in a Dataset's item; or the name of a folder or an archive.
    origin: Literal["table", "paths", "member", "key", "place"] = "table"
    class_names: tuple[str, ...] = ()  # what the numbers in the cells stand for, where the data says
    separator: str = ""  # between the cells of its table, if that was text

    @classmethod
    def of(cls, heading: str, cells: Iterable[str | None], **more: Any) -> Column:
        values: dict[str, int] = {}
        codes = np.fromiter((-1 if cell is None else values.setdefault(cell, len(values)) for cell in cells), np.int32)
        return cls(heading, list(values), codes, **more)

    @classmethod
    def of_names(cls, heading: str, names: Sequence[str], codes: np.ndarray, **more: Any) -> Column:
        """Of classes that the data has named itself, and that are therefore taken as they are."""
        return cls(heading, list(map(str, range(len(names)))), codes, class_names=tuple(names), **more)

    @classmethod
    def join(cls, parts: Sequence[Column | int]) -> Column:
        """One below the other. A number stands for so many rows that lack the column."""
        columns = [part for part in parts if isinstance(part, Column)]
        names = {name: at for at, name in enumerate(dict.fromkeys(n for part in columns for n in part.class_names))}
        values: dict[str, int] = {}
        codes = []
        for part in parts:
            if isinstance(part, Column):
                own = [values.setdefault(value, len(values)) for value in part._renumbered(names)]
                codes.append(part.per_row(own, -1))
            else:
                codes.append(np.full(part, -1))
        joined = np.concatenate(codes).astype(np.int32)
        return replace(columns[0], values=list(values), codes=joined, class_names=tuple(names))

    @staticmethod
    def named(given: str, columns: Sequence[Column]) -> Column | None:
        """By its heading, or else by its number."""
        by_heading = (c for same in (str, str.casefold) for c in columns if same(c.heading) == same(given))
        return next(by_heading, None) or next((c for c in columns if c.number and str(c.number) == given), None)

    def _renumbered(self, numbers: dict[str, int]) -> list[str]:
        new = {str(old): str(numbers[name]) for old, name in enumerate(self.class_names) if numbers[name] != old}
        return [re.sub(r"-?\d+", lambda n: new.get(n[0], n[0]), cell) for cell in self.values] if new else self.values

    @property
    def title(self) -> str:
        if self.origin in ("member", "key"):
            return f"each sample's .{self.heading}" if self.origin == "member" else f"the key {self.heading!r}"
        return f"the {self.heading} names" if self.origin == "place" else f"the column {self.name}"

    @property
    def name(self) -> str:
        return repr(self.heading) if self.heading else f"number {self.number}"

    def take(self, rows: np.ndarray) -> Column:
        used, codes = np.unique(np.append(-1, self.codes[rows]), return_inverse=True)
        return replace(self, values=[self.values[code] for code in used[1:]], codes=(codes[1:] - 1).astype(np.int32))

    def per_row(self, per_value: Sequence[Any], absent: Any) -> np.ndarray:
        return np.array([*per_value, absent])[self.codes]

    def counts(self) -> np.ndarray:
        """Of each of `values`."""
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def first_row(self, value: int) -> int:
        return int((self.codes == value).argmax())

    def stands_for(self, cell: str) -> str:
        """The class name of a number, if the data gives one; otherwise the cell."""
        is_number = cell.isascii() and cell.isdecimal() and len(cell) < 10
        return self.class_names[int(cell)] if is_number and int(cell) < len(self.class_names) else cell


def cell_text(value: Any) -> str:
    """A value from JSON, Parquet or Python, as a list would have it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple, set, dict)):
        return json.dumps(value if isinstance(value, dict) else list(value), ensure_ascii=False, default=cell_text)
    return "" if value is None else str(value).strip()


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def column_number(flag: str, given: str, header: Sequence[str], width: int, origin: str) -> int:
    """From 0, of the column that `given` names by its heading or by its number from 1."""
    for same in (str, str.casefold):
        if same(given) in (headings := [same(cell) for cell in header]):
            return headings.index(same(given))
    if given.isdecimal() and len(given) < 9 and 1 <= int(given) <= width:
        return int(given) - 1
    has = (
        f"has the columns {abbreviate(list(header))}"
        if header
        else f"has no headings, so give a number from 1 to {width}"
    )
    raise UserError(f"--{flag} is {given!r}, but {origin} {has}.")


def class_name(cell: str) -> str:
    """Spreadsheets and pandas write the label 3 as 3.0, and macOS decomposes accents."""
    if cell.endswith("0") and (number := re.fullmatch(r"(-?[0-9]+)[.,]00?", cell)):
        cell = number[1]
    return unicodedata.normalize("NFC", cell)


def group_name(cell: str) -> str | None:
    """`P07`, `p 7` and `p_007` are one."""
    words = re.findall(r"\d+|[^\W\d_]+", name := class_name(cell).casefold())
    plain = "-".join(word.lstrip("0") or "0" for word in words) or name
    return None if name.strip() in _NO_GROUP else plain


def as_number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def in_class_order(names: Iterable[str], stated: Sequence[str] = ()) -> list[str]:
    """The data's own order, where it has `stated` one or numbers its classes. Otherwise they are sorted."""
    rest = set(names) - {"", *stated}
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in rest)
    return [
        *dict.fromkeys(filter(None, stated)),
        *sorted(rest, key=lambda name: (int(name) if are_numbers else 0, name)),
    ]
